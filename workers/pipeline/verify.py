"""The verify stage: the saved graphs, in a default session, against the PyTorch model."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from workers.contract.errors import KilnError
from workers.contract.graphs import Provider
from workers.contract.measurements import Parity, ParityCase
from workers.pipeline.exported_model import PRESENT, ExportedModel
from workers.pipeline.sessions import first_line
from workers.pipeline.verify_usage import UsageCheck
from workers.tasks.agreement import Expected, Finding, Tensors, compare, judge
from workers.tasks.case import Case
from workers.tasks.cases import Sampler, case_notes, parity_cases
from workers.tasks.reference import Reference, reference_of
from workers.tasks.subject import Subject


@dataclass(frozen=True)
class _Prepared:
    cases: list[tuple[Case, Reference]]
    # The largest magnitude of each output, over all cases.
    peaks: dict[str, float]
    required: tuple[str, ...]


class Verifier:
    """Checks any number of candidates for one model. PyTorch runs each case once."""

    def __init__(self, subject: Subject, provider: Provider = "cpu") -> None:
        self._subject = subject
        self._provider = provider
        self._prepared: dict[frozenset[str], _Prepared] = {}
        self._usage = UsageCheck(subject, provider)
        self._notes = case_notes(subject)

    @property
    def notes(self) -> list[str]:
        """What the checks left out, for the report."""
        return list(dict.fromkeys(self._notes + self._usage.notes))

    def verify(self, folder: Path) -> Parity:
        """Compare the graphs in `folder` with PyTorch. A bad graph fails; it does not raise."""
        try:
            model = ExportedModel(folder, self._provider)
        except (KilnError, MemoryError):
            raise
        except Exception as error:
            cause = first_line(error).replace(f"{folder}/", "")
            return Parity.of([judge("loading", "the graph", [Finding(None, cause)])])
        names = model.input_names
        if names not in self._prepared:
            self._prepared[names] = self._prepare(Sampler(self._subject, names))
        prepared = self._prepared[names]
        return Parity.of(
            line
            for case, reference in prepared.cases
            for line in _check(model, case, reference, prepared)
        )

    def verify_usage(self, folder: Path) -> Parity:
        """Use the packaged folder as its model card says, `generate` included."""
        return self._usage.run(folder)

    def _prepare(self, sampler: Sampler) -> _Prepared:
        cases = []
        peaks: dict[str, float] = defaultdict(float)
        for case in parity_cases(sampler):
            try:
                reference = reference_of(self._subject, sampler.form, case, sampler.names)
            except MemoryError:
                raise
            except Exception as error:
                self._notes.append(
                    f"The parity case '{case.name}' was left out, because the PyTorch model "
                    f"does not take it ({first_line(error)})."
                )
                continue
            cases.append((case, reference))
            for name, expected in (item for call in reference for item in call.items()):
                peaks[name] = max(peaks[name], expected.peak)
        return _Prepared(cases, peaks, sampler.form.outputs)


def _check(
    model: ExportedModel, case: Case, reference: Reference, prepared: _Prepared
) -> Iterator[ParityCase]:
    """A line for each output of each kind of call, with the worst error among them."""
    findings: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    calls = model.run(case)
    for label, expected in zip(_call_labels(case), reference, strict=True):
        try:
            outputs = next(calls).outputs
        except MemoryError:
            raise
        except Exception as error:
            findings[label, "the run"].append(Finding(None, first_line(error)))
            break
        for name in _compared(case, outputs, expected, prepared.required):
            if name not in outputs:
                finding = Finding(None, "the graph lacks this output")
            elif name not in expected:
                finding = Finding(None, "the PyTorch model has no such output")
            else:
                finding = compare(outputs[name], expected[name], prepared.peaks[name])
            key = (case.name, "present") if name.startswith(PRESENT) else (label, name)
            findings[key].append(finding)
    return (judge(label, output, found) for (label, output), found in findings.items())


def _compared(
    case: Case, outputs: Tensors, expected: dict[str, Expected], required: Iterable[str]
) -> Iterable[str]:
    if case.decoding is None:
        # PyTorch returns more than is exported, except on dummy inputs, where none is `required`.
        return dict.fromkeys([*(required or expected), *outputs])
    has_cache = any(name.startswith(PRESENT) for name in outputs)
    return [name for name in expected if has_cache or not name.startswith(PRESENT)]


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
