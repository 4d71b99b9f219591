"""The parity cases that transformers.js can be given, cut down to what it reads of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from pathlib import Path

import numpy as np

from onnxkiln_workers.exporters.bundle.agreement import Expected, Finding, Tensors, compare
from onnxkiln_workers.exporters.bundle.cases import Case, Reference
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.pipeline.consumers.transformers_js.model import Model
from onnxkiln_workers.pipeline.runtime.machine import release_free_memory
from onnxkiln_workers.pipeline.runtime.runner import GraphRunner
from onnxkiln_workers.targets import Target

# Length is onnxruntime's matter, and was checked in its release. These cases check the feeds.
_MOST_TOKENS, _MOST_OF_TEXT, _MOST_OF_MEDIA = 128, 6, 3
# The outputs of each call, or of each step of `generate`.
Answer = list[Tensors]


@dataclass(frozen=True)
class Probe:
    case: Case
    wanted: list[dict[str, Expected]]
    tower: Graph | None = None

    @property
    def name(self) -> str:
        return f"{self.case.name}, {Path(self.tower.file).stem}" if self.tower else self.case.name

    def findings(self, answer: Answer, peaks: dict[str, float]) -> dict[str, list[Finding]]:
        """By output."""
        found: dict[str, list[Finding]] = {}
        for call, wanted in enumerate(self.wanted):
            got = answer[call] if call < len(answer) else {}
            for name, expected in wanted.items():
                found.setdefault(name, []).append(
                    compare(got[name], expected, peaks.get(name, 0.0))
                    if name in got
                    else Finding(None, "it was not given")
                )
        return found


def probes_of(model: Model, bundle: Bundle) -> list[Probe]:
    cases = map(bundle.reference, model.manifest.cases)
    usable = filter(None, (_probe(model, reference) for reference in cases))
    probes = list(islice(usable, _MOST_OF_TEXT if model.reads == {"text"} else _MOST_OF_MEDIA))
    return probes + [
        Probe(probe.case, [{name: probe.wanted[0][name] for name in tower.outputs}], tower)
        for tower in model.manifest.towers
        for probe in probes[-1:]
    ]


def _probe(model: Model, reference: Reference) -> Probe | None:
    case, graph = reference.case, model.manifest.graphs[0]
    calls = [{n: o.expected for n, o in call.items() if o.expected} for _, call in reference.calls]
    ids = case.inputs.get("input_ids")
    if ids is not None and not 1 < ids.shape[-1] <= _MOST_TOKENS:
        return None  # One token shows no feed, and its large rounding would widen the bound.
    if not graph.logits:
        needed = model.fed_to(graph) & {each.name for each in graph.inputs}
        if not needed <= set(case.inputs) or _has_own_positions(case):
            return None
    if (decoding := case.decoding) is None:
        return None if model.generates else Probe(case, calls)

    # `generate` reads the prompt's last position, and adds one real token at a time.
    prompt, *later = decoding.spans()
    ends = (prompt[1], *(end for _, end in takewhile(lambda span: span[1] - span[0] == 1, later)))
    if ends[0] > _MOST_TOKENS or not decoding.mask[:, ends[0] - 1 : ends[-1]].all():
        return None
    steps = calls[bool(case.inputs) :][: len(ends)]
    wanted = [{"logits": _last_position(step["logits"])} for step in steps]
    return Probe(replace(case, decoding=replace(decoding, ends=ends)), wanted)


def _has_own_positions(case: Case) -> bool:
    if (positions := case.inputs.get("position_ids")) is None:
        return False
    is_real = case.inputs.get("attention_mask", 1)
    return bool(((positions != np.arange(positions.shape[-1])) * is_real).any())


def _last_position(logits: Expected) -> Expected:
    batch, length, width = logits.shape
    kept = logits.rows % length == length - 1
    rows, values = logits.rows[kept] // length, logits.values[kept]
    return replace(logits, shape=(batch, 1, width), rows=rows, values=values)


def with_int64_mask(probe: Probe) -> Probe:
    masks = {n: v.astype(np.int64) for n, v in probe.case.inputs.items() if n == "attention_mask"}
    return replace(probe, case=replace(probe.case, inputs=probe.case.inputs | masks))


def run_in_python(
    folder: Path, graphs: dict[str, Graph], probes: Sequence[Probe], target: Target
) -> Iterator[Answer]:
    """`graphs` are by their files in the bundle."""
    towers = {probe.tower.file for probe in probes if probe.tower}
    whole = [graph for file, graph in graphs.items() if file not in towers]
    runner = None
    for probe in probes:
        if runner is None or probe.tower:  # Towers come last.
            runner = None
            release_free_memory()
            own = [graphs[probe.tower.file]] if probe.tower else whole
            runner = GraphRunner(folder, own, target)
        calls = [call.outputs for call in runner.run(replace(probe.case, file=None))]
        if probe.case.decoding:
            steps = calls[bool(probe.case.inputs) :]
            calls = [{"logits": step["logits"][:, -1:].copy()} for step in steps]
        yield calls
