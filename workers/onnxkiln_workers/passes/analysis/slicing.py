"""Where a Slice starts on each axis, and how much it takes."""

from dataclasses import dataclass

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import dims
from onnxkiln_workers.passes.analysis.dims import Dim
from onnxkiln_workers.passes.analysis.table import FactTable

# Exporters write "to the end" as the largest int32 or int64.
_OPEN_END = 2**31 - 1


@dataclass(frozen=True)
class Span:
    start: Dim | None  # None where it depends on how the bounds are clamped
    step: int
    length: Dim


def spans(facts: FactTable, node: ir.Node) -> dict[int, Span] | None:
    """A span per sliced axis, or None if the axes or steps are not constant."""
    shape = facts.shape(node.inputs[0])
    starts, ends = facts.argument(node, "starts", 1), facts.argument(node, "ends", 2)
    axes = dims.static(facts.argument(node, "axes", 3))
    steps = dims.static(facts.argument(node, "steps", 4))
    if not shape or starts is None or ends is None or axes is None or steps is None:
        return None
    bounds = zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True)
    return {
        axis % len(shape): _span(facts, shape[axis], start, end, step)
        for axis, start, end, step in bounds
    }


def _span(facts: FactTable, size: Dim, start: Dim, end: Dim, step: int) -> Span:
    # Going backwards, onnxruntime clamps bounds outside the axis in a way of its own.
    if (fixed := dims.static((size, start, end))) and (
        step > 0 or (fixed[1] >= -fixed[0] and fixed[2] < _OPEN_END)
    ):
        taken = range(fixed[0])[fixed[1] : fixed[2] : step]
        return Span(taken.start, step, len(taken))
    first, last = _position(size, start), _position(size, end)
    if step == 1 and first is not None and last is not None:
        within = dims.never_negative(size - last) or last == size
        if within and (first == 0 or dims.never_negative(last - first)):
            return Span(first, 1, last - first)
    length = facts.symbols.size("slice", size, start, end, step)
    if step == 1 and isinstance(size, int) and size > 1 and first is not None and last is not None:
        facts.symbols.usually[length] = last - first  # unless the stored table is too short
    if step == 1 and last == size:
        facts.symbols.cuts["slice", size, 0, start, 1] = length, size
    if start == -1 or end - start == 1:
        facts.symbols.at_most_one.add(length)
    return Span(first if step > 0 else None, step, length)


def _position(size: Dim, bound: Dim) -> Dim | None:
    if isinstance(bound, int) and bound >= _OPEN_END:
        return size
    if bound == size or dims.never_negative(bound):
        return bound
    # A symbolic bound such as -n counts from the end, unless n is 0.
    if (isinstance(bound, int) and dims.never_negative(size + bound)) or size + bound == 0:
        return size + bound
    return None
