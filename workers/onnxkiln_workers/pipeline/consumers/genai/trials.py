"""The parity cases that the engine can be given, and the logits that it must return."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from onnxkiln_workers.contract.measurements import ParityCase
from onnxkiln_workers.exporters.bundle.agreement import compare, expect, judge
from onnxkiln_workers.exporters.bundle.cases import Case, Decoding, Reference
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.pipeline.runtime.runner import GraphRunner
from onnxkiln_workers.targets import Target

Place = tuple[int, int]  # a row, and the call after whose last token its logits come


@dataclass(frozen=True)
class Trial:
    name: str
    decoding: Decoding  # padded on the left, as the source took it
    wanted: dict[Place, np.ndarray]

    @property
    def width(self) -> int:
        """Of the logits, which may exceed the vocabulary in the config."""
        return len(next(iter(self.wanted.values())))

    def as_fed(self, pad: int) -> Decoding:
        """The prompts padded on the right, and later tokens after that padding."""
        width = self.decoding.ends[0]
        ids, mask = self.decoding.ids.copy(), self.decoding.mask.copy()
        ids[:, :width] = padded_right(ids[:, :width], mask[:, :width], pad)
        mask[:, :width] = mask[:, width - 1 :: -1]
        return Decoding(ids, mask, self.decoding.ends)

    def judge(self, logits: np.ndarray, bound: float) -> ParityCase:
        """`logits` are (rows, calls, vocabulary)."""
        found = np.stack([logits[place] for place in self.wanted])
        finding = compare(found, expect(np.stack(list(self.wanted.values()))))
        return judge(self.name, "logits", [finding], bound)


def padded_right(ids: np.ndarray, mask: np.ndarray, pad: int) -> np.ndarray:
    moved = np.full_like(ids, pad)
    moved[mask[:, ::-1] == 1] = ids[mask == 1]
    return moved


def trials_of(bundle: Bundle, context: int) -> Iterator[Trial]:
    """Those whose rows have no gap. One row takes several tokens on its cache, as in a chat."""
    for reference in map(bundle.reference, bundle.manifest.cases):
        whole = reference.case.decoding
        if whole is None or (np.diff(whole.mask) < 0).any() or whole.ends[-1] > context:
            continue
        if len(whole.ids) > 1:  # A batch takes one token at a time.
            decoding = replace(whole, ends=tuple(range(whole.ends[0], whole.ends[-1] + 1)))
        elif whole.mask.all():
            decoding = whole
        else:
            continue
        name = reference.case.name.replace("left padding", "padded")
        wanted = _wanted(reference, whole, decoding.ends, str(bundle.manifest.graphs[0].logits))
        yield Trial(name, decoding, wanted)


def _wanted(
    reference: Reference, whole: Decoding, ends: Sequence[int], output: str
) -> dict[Place, np.ndarray]:
    """Of a long call, the bundle keeps only some tokens' logits."""
    wanted = {}
    for (_, end), (_, outputs) in zip(whole.spans(), reference.calls, strict=True):
        expected = outputs[output].expected
        assert expected is not None
        count = expected.shape[1]
        for place, values in zip(expected.rows.tolist(), expected.values, strict=True):
            row, column = divmod(place, count)
            if (stop := end - count + column + 1) in ends:
                wanted[row, ends.index(stop)] = values.copy()
    return wanted


def in_onnxruntime(
    folder: Path, graph: Graph, target: Target, decodings: Sequence[Decoding]
) -> list[np.ndarray]:
    """For each, the last token's logits of every call."""
    runner, found = GraphRunner(folder, [graph], target), []
    for decoding in decodings:
        calls = runner.run(Case("", decoding=decoding))
        steps = [call.outputs[str(graph.logits)][:, -1].copy() for call in calls]
        found.append(np.stack(steps, axis=1))
    runner.close()
    return found
