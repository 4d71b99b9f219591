"""The net effect of Reshapes and Transposes, as an arrangement of named runs of indices.

A `Layout` lists, for each axis of a tensor, the `Run`s that it is made of, outermost first:
(batch, tokens, heads * head size) is `((batch,), (tokens,), (heads, head_size))`. Following a
layout through the operators that only move data makes every spelling of one movement the same.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import dims, nodes
from onnxkiln_workers.passes.analysis.dims import Dim, Shape
from onnxkiln_workers.passes.analysis.facts import Facts


@dataclass(eq=False)
class Run:
    """An index that runs over `size` values. It splits, for every layout, when one needs it to."""

    size: Dim
    parts: tuple[Run, ...] = ()


Axis = tuple[Run, ...]
Layout = tuple[Axis, ...]


@dataclass(frozen=True)
class View:
    value: ir.Value
    layout: Layout


def fresh(shape: Shape) -> Layout:
    return tuple((Run(size),) for size in shape)


def leaves(runs: Iterable[Run]) -> Axis:
    """The runs, split as far as they have been, without those of size 1."""
    split = (leaves(run.parts) if run.parts else (run,) for run in runs if run.size != 1)
    return tuple(leaf for part in split for leaf in part)


def order(layout: Iterable[Axis]) -> Axis:
    """The runs in the order in which they lie in memory."""
    return leaves(run for axis in layout for run in axis)


def size(axis: Iterable[Run]) -> Dim:
    return dims.product(run.size for run in axis)


def sizes(layout: Iterable[Axis]) -> Shape:
    return tuple(map(size, layout))


def same(first: Sequence[Axis], second: Sequence[Axis]) -> bool:
    return [*map(leaves, first)] == [*map(leaves, second)]


def regroup(runs: Axis, shape: Shape | None) -> Layout | None:
    """The layout of a tensor of this shape whose runs lie in this order, if they line up."""
    if shape is None or size(runs) != dims.product(shape):
        return None
    pending, result = list(leaves(runs)), []
    for wanted in shape:
        axis = []
        while wanted != 1:
            if not pending:
                return None
            run = pending.pop(0)
            if (left := dims.exact_quotient(wanted, run.size)) is not None:
                axis.append(run)
                wanted = left
            elif (inner := dims.exact_quotient(run.size, wanted)) is not None:
                run.parts = Run(wanted), Run(inner)
                pending[:0] = run.parts
            else:
                return None
        result.append(tuple(axis))
    return tuple(result)


def before(facts: Facts, view: View) -> View | None:
    """The same elements one node earlier, if that node only moves them."""
    node = view.value.producer()
    if node is None or (source := nodes.operand(node, 0)) is None:
        return None
    layout: Layout | None = None
    if facts.passes_through(node):
        layout = view.layout
    elif nodes.kind(node) == "Transpose":
        perm = nodes.permutation(node, len(view.layout))
        layout = tuple(view.layout[perm.index(axis)] for axis in range(len(perm)))
    elif nodes.kind(node) in nodes.RESHAPES:
        layout = regroup(order(view.layout), facts.shape(source))
    return None if layout is None else View(source, layout)


def before_repeating(facts: Facts, view: View) -> View | None:
    """The input of a node that only repeats it: a view that lacks the runs of the copies."""
    node = view.value.producer()
    kind, shape = nodes.kind(node), node and facts.shape(nodes.operand(node, 0))
    if node is None or not shape:
        return None
    source = nodes.operands(node)[0]
    if kind == "Expand":
        axes = broadcast_from(view.layout, shape)
        return None if axes is None else View(source, axes)
    in_turns = kind == "Tile" or (kind == "Concat" and len(set(node.inputs)) == 1)
    if kind == "Gather" and (picks := facts.array(node.inputs[1])) is not None and picks.ndim == 1:
        count = shape[nodes.attribute(node, "axis", 0)]
        if not isinstance(count, int) or not 0 < count < len(picks) or len(picks) % count:
            return None
        in_turns = np.array_equal(picks, np.arange(len(picks)) % count)
        if not in_turns and not np.array_equal(picks, np.arange(count).repeat(len(picks) // count)):
            return None
    elif not in_turns:
        return None
    kept = []
    for axis, own in zip(view.layout, shape, strict=True):
        times = dims.exact_quotient(size(axis), own)
        parts = times and regroup(axis, (times, own) if in_turns else (own, times))
        if not parts:
            return None
        kept.append(parts[1 if in_turns else 0])
    return View(source, tuple(kept))


def after(facts: Facts, view: View, node: ir.Node) -> View | None:
    """The same elements after `node`, if it only moves them."""
    if node.inputs[0] is not view.value:
        return None
    layout: Layout | None = None
    if facts.passes_through(node):
        layout = view.layout
    elif nodes.kind(node) == "Transpose":
        layout = tuple(view.layout[axis] for axis in nodes.permutation(node, len(view.layout)))
    elif nodes.kind(node) in nodes.RESHAPES:
        layout = regroup(order(view.layout), facts.shape(node.outputs[0]))
    return None if layout is None else View(node.outputs[0], layout)


def broadcast_from(layout: Layout, shape: Shape | None) -> Layout | None:
    """The layout of an operand of this shape that is broadcast to `layout`."""
    if shape is None or len(shape) > len(layout):
        return None
    pairs = list(zip(layout[len(layout) - len(shape) :], shape, strict=True))
    if any(dim not in (1, size(axis)) for axis, dim in pairs):
        return None
    return tuple(() if dim == 1 else axis for axis, dim in pairs)


def earliest(facts: Facts, view: View) -> View:
    while (earlier := before(facts, view)) is not None:
        view = earlier
    return view
