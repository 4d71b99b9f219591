"""The verify stage: the saved graphs, in a default session, against the PyTorch model."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from onnxkiln_workers.contract.errors import KilnError, one_line
from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.contract.measurements import Parity, ParityCase
from onnxkiln_workers.exporters.bundle.agreement import (
    Expected,
    Finding,
    Tensors,
    bound_for,
    compare,
    distance,
    is_near_miss,
    judge,
    widening_note,
)
from onnxkiln_workers.exporters.bundle.cases import Case
from onnxkiln_workers.exporters.inputs.cases import ONE_TOKEN, Sampler, case_notes, parity_cases
from onnxkiln_workers.exporters.inputs.source_model import Subject
from onnxkiln_workers.exporters.optimum.reference import (
    Reference,
    jittered_references,
    reference_of,
)
from onnxkiln_workers.exporters.optimum.usage import UsageCheck
from onnxkiln_workers.pipeline.runtime.runner import PAST, PRESENT, ExportedModel
from onnxkiln_workers.pipeline.verify.soundness import UNJUDGED, soundness

# A line of the report: the case with its kind of call, and the output.
Line = tuple[str, str]
TF32_NOTE = (
    "On CUDA, parity was checked with TF32 off. The model card's snippet and the benchmark leave "
    "it on, as a default session does."
)


@dataclass
class _Prepared:
    sampler: Sampler
    cases: list[tuple[Case, Reference]] = field(default_factory=list)
    # The largest magnitude of each output, over all cases.
    peaks: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    # By case: how far rounding alone moves PyTorch. Measured only after a near miss.
    noise: dict[str, dict[Line, list[Finding]]] = field(default_factory=dict)


class Verifier:
    """Checks any number of candidates for one model. PyTorch runs each case once."""

    def __init__(self, subject: Subject, provider: Provider = "cpu") -> None:
        self._subject = subject
        self._provider = provider
        self._prepared: dict[frozenset[str], _Prepared] = {}
        self._usage = UsageCheck(subject, provider)
        self._notes = case_notes(subject) + ([TF32_NOTE] if provider == "cuda" else [])
        self._widened: list[str] = []

    @property
    def notes(self) -> list[str]:
        """What the checks left out, for the report."""
        return list(dict.fromkeys(self._notes + self._widened + self._usage.notes))

    def verify(self, folder: Path) -> Parity:
        """Compare the graphs in `folder` with PyTorch. A bad graph fails; it does not raise."""
        parity = self._each_case(folder, _check)
        self._widened = widening_note(parity.cases)
        return parity

    def verify_usage(self, folder: Path) -> Parity:
        """Use the packaged folder as its model card says, `generate` included."""
        return self._usage.run(folder)

    def verify_runs(self, folder: Path) -> Parity:
        """For a packaged folder of lower precision, whose numbers the accuracy check judges.

        Every parity case, the snippet and `generate` must give PyTorch's shapes and finite values.
        """
        parity = self._each_case(folder, _check_runs)
        if not parity.passed:
            return parity
        return Parity.join(parity, self._usage.run(folder, exact=False))

    def _each_case(self, folder: Path, check: Callable[..., list[ParityCase]]) -> Parity:
        try:
            model = ExportedModel(folder, self._provider)
        except (KilnError, MemoryError):
            raise
        except Exception as error:
            cause = one_line(error).replace(f"{folder}/", "")
            return Parity.of([judge("loading", "the graph", [Finding(None, cause)])])
        names = model.input_names
        if names not in self._prepared:
            self._prepared[names] = self._prepare(Sampler(self._subject, names))
        prepared = self._prepared[names]
        if all(case.name == ONE_TOKEN for case, _ in prepared.cases):
            # Attention over one token returns that token, whatever its scale and mask.
            return Parity.of([])
        return Parity.of(line for item in prepared.cases for line in check(model, *item, prepared))

    def _prepare(self, sampler: Sampler) -> _Prepared:
        prepared = _Prepared(sampler)
        for case in parity_cases(sampler):
            try:
                reference = reference_of(self._subject, sampler.form, case, sampler.names)
            except MemoryError:
                raise
            except Exception as error:
                self._notes.append(
                    f"The parity case '{case.name}' was left out, because the PyTorch model "
                    f"does not take it ({one_line(error)})."
                )
                continue
            prepared.cases.append((case, reference))
            for name, expected in (item for call in reference for item in call.items()):
                prepared.peaks[name] = max(prepared.peaks[name], expected.peak)
        return prepared


def _findings(
    model: ExportedModel,
    case: Case,
    reference: Reference,
    sampler: Sampler,
    examine: Callable[[str, np.ndarray, Expected], Finding],
) -> dict[Line, list[Finding]]:
    findings: dict[Line, list[Finding]] = defaultdict(list)
    calls = model.run(case)
    for label, expected in zip(_call_labels(case), reference, strict=True):
        try:
            outputs = next(calls).outputs
        except MemoryError:
            raise
        except Exception as error:
            findings[label, "the run"].append(Finding(None, one_line(error)))
            break
        for name, own in _compared(case, outputs, expected, sampler).items():
            if own not in outputs:
                finding = Finding(None, "the graph lacks this output")
            elif name not in expected:
                finding = Finding(None, "the PyTorch model has no such output")
            else:
                finding = examine(name, outputs[own], expected[name])
            findings[_line(case, label, name)].append(finding)
    return findings


def _check_runs(
    model: ExportedModel, case: Case, reference: Reference, prepared: _Prepared
) -> list[ParityCase]:
    """One line for the case, or one for each output that is unsound."""

    def examine(name: str, actual: np.ndarray, expected: Expected) -> Finding:
        return soundness(actual, expected, may_be_half=name.startswith(PRESENT))

    findings = _findings(model, case, reference, prepared.sampler, examine)
    lines = [judge(*line, found) for line, found in findings.items()]
    return [line for line in lines if not line.passed] or [judge(case.name, "the run", [UNJUDGED])]


def _check(
    model: ExportedModel, case: Case, reference: Reference, prepared: _Prepared
) -> list[ParityCase]:
    """A line for each output of each kind of call, with the worst error among them."""

    def examine(name: str, actual: np.ndarray, expected: Expected) -> Finding:
        return compare(actual, expected, prepared.peaks[name])

    findings = _findings(model, case, reference, prepared.sampler, examine)
    cases = [judge(*line, found) for line, found in findings.items()]
    if not any(map(is_near_miss, cases)):
        return cases
    if case.name not in prepared.noise:
        prepared.noise[case.name] = _noise(case, reference, prepared)
    noise = prepared.noise[case.name]
    return [judge(*line, found, bound_for(noise[line])) for line, found in findings.items()]


def _noise(case: Case, reference: Reference, prepared: _Prepared) -> dict[Line, list[Finding]]:
    sampler = prepared.sampler
    noise = defaultdict(list)
    for other in jittered_references(sampler.subject, sampler.form, case, sampler.names):
        for label, moved, expected in zip(_call_labels(case), other, reference, strict=True):
            for name in expected:
                finding = distance(moved[name], expected[name], prepared.peaks[name])
                noise[_line(case, label, name)].append(finding)
    return noise


def _line(case: Case, label: str, output: str) -> Line:
    return (case.name, "present") if output.startswith(PRESENT) else (label, output)


def _compared(
    case: Case, outputs: Tensors, expected: dict[str, Expected], sampler: Sampler
) -> dict[str, str]:
    """The outputs to compare: the reference's name for each, and the graph's."""
    if case.decoding is None:
        # PyTorch returns more than is exported, except on dummy inputs, where the form lists none.
        return {name: name for name in (*(sampler.form.outputs or expected), *outputs)}
    names = {}
    for name in expected:
        # A graph returns the cache that it takes. A decoder borrowed from a decoder-only model
        # keeps that model's names, and caches no cross-attention.
        for own in (name, name.replace(".decoder.", ".")):
            if not own.startswith(PRESENT) or own.replace(PRESENT, PAST) in sampler.names:
                names[name] = own
    return names


def _call_labels(case: Case) -> Iterator[str]:
    if case.decoding is None:
        yield case.name
        return
    if case.inputs:
        yield f"{case.name}: encoder"
    for start, end in case.decoding.spans():
        if start == 0:
            yield f"{case.name}: prefill"
        elif end - start == 1:
            yield f"{case.name}: cached steps"
        else:
            yield f"{case.name}: {end - start} new tokens on the cache"
