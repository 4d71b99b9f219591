"""What happens between the product of queries and keys and the Softmax."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import layout, nodes
from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.passes.analysis.layout import Axis, Layout, Run, View
from onnxkiln_workers.passes.attention.block import Edit, Operand, Refusal
from onnxkiln_workers.passes.attention.products import PRODUCTS, UNKNOWN_SHAPES

# Adding any score to a number this low leaves it as it is, so adding it equals writing it.
ABSORBING = -1e30
# The mildest number that models write over a score to hide it.
HIDING = -1e4
_MAX_STEPS = 32


@dataclass(frozen=True)
class Scores:
    product: View
    scale: float
    query_factors: tuple[Edit, ...]
    softcap: float | None
    edits: tuple[Edit, ...]
    values: tuple[ir.Value, ...]
    is_shifted: bool  # each row's maximum is subtracted


@dataclass(frozen=True)
class _Place:
    value: ir.Value
    order: Axis
    layout: Layout | None


@dataclass(frozen=True)
class _Step:
    """The scores before a node, and what the node does to them."""

    place: _Place
    edit: Edit | None = None
    is_tanh: bool = False
    peak: ir.Node | None = None  # the ReduceMax whose result the node subtracts


def trace(facts: Facts, view: View, readers: Collection[ir.Node]) -> Scores:
    """Back from the finished scores, which these nodes of the block read."""
    axes = view.layout
    start = _Step(_Place(view.value, layout.order(axes), axes))
    path = _to_product(facts, [start])
    for step, later in zip(path, [None, *path], strict=False):
        value = step.place.value
        expected = {*([later.place.value.producer()] if later else readers), step.peak}
        if value.is_graph_output() or not expected >= {*nodes.readers(value)}:
            raise Refusal("Its scores are also used outside the block.")
    end = path[-1].place
    if end.layout is None:
        raise Refusal(UNKNOWN_SHAPES)
    factors, steps = _factors_on_the_query(path[::-1], set(layout.leaves(axes[-1])))
    scale, softcap, edits = _net_effect(steps)
    values = tuple(step.place.value for step in path)
    is_shifted = any(step.peak for step in path)
    return Scores(View(end.value, end.layout), scale, factors, softcap, edits, values, is_shifted)


def scalar_factor(facts: Facts, node: ir.Node) -> tuple[ir.Value, float] | None:
    """The operand and the constant that a Mul or Div scales it by."""
    kind = nodes.kind(node)
    if kind in ("Mul", "Div"):
        for value, other in nodes.either_order(node):
            number = facts.scalar(other)
            if number and facts.shape(value) == facts.shape(node.outputs[0]):
                return value, number if kind == "Mul" else 1 / number
    return None


def _to_product(facts: Facts, path: list[_Step]) -> list[_Step]:
    """Extend the path backwards. At a sum, either side may be the one with the product."""
    node = path[-1].place.value.producer()
    if nodes.kind(node) in PRODUCTS:
        return path
    if node is None or len(path) > _MAX_STEPS:
        raise _DeadEnd("Its scores do not come straight from a product of queries and keys.")
    failures = []
    for step in _steps_back(facts, node, path[-1].place):
        try:
            return _to_product(facts, [*path, step])
        except Refusal as refusal:
            failures.append(refusal)
    if not failures:
        raise _DeadEnd(f"Its scores pass through {node.op_type}, which no fused operator can do.")
    raise min(failures, key=lambda failure: isinstance(failure, _DeadEnd))


class _DeadEnd(Refusal):
    """This way leads to no product, so the other side of a sum may explain more."""


def _steps_back(facts: Facts, node: ir.Node, place: _Place) -> list[_Step]:
    kind, inputs = nodes.kind(node), nodes.operands(node)
    if not inputs:
        return []
    frame = facts.shape(place.value)
    if frame is None:
        raise Refusal(UNKNOWN_SHAPES)

    def to(value: ir.Value) -> _Place:
        return replace(place, value=value)

    def operand(value: ir.Value) -> Operand:
        own = place.layout and layout.broadcast_from(place.layout, facts.shape(value))
        return Operand(value, frame, place.order, own)

    def full(value: ir.Value) -> bool:
        return facts.shape(value) == frame

    is_idle_expand = kind == "Expand" and full(inputs[0])
    if facts.passes_through(node) or is_float_cast(facts, node) or is_idle_expand:
        return [_Step(to(inputs[0]))]
    if kind in nodes.RESHAPES:
        axes = layout.regroup(place.order, facts.shape(inputs[0]))
        return [_Step(_Place(inputs[0], place.order, axes))]
    if kind == "Transpose" and place.layout:
        view = layout.before(facts, View(place.value, place.layout))
        return [_Step(_Place(view.value, layout.order(view.layout), view.layout))] if view else []
    if kind == "Tanh":
        return [_Step(to(inputs[0]), is_tanh=True)]
    if factor := scalar_factor(facts, node):
        return [_Step(to(factor[0]), Edit("scale", factor[1]))]
    if kind in ("Mul", "Div"):
        orders, power = nodes.either_order(node), 1 if kind == "Mul" else -1
        return [_Step(to(a), Edit("scale", power, operand(b))) for a, b in orders if full(a)]
    if kind == "Sub" and place.layout and (peak := row_peak(facts, node)):
        return [_Step(to(inputs[0]), peak=peak)]
    if kind in ("Add", "Sub"):
        orders, sign = nodes.either_order(node), 1 if kind == "Add" else -1
        return [_Step(to(a), Edit("add", sign, operand(b))) for a, b in orders if full(a)]
    if kind == "Max" and len(inputs) == 2:
        floors = [(a, facts.scalar(b)) for a, b in nodes.either_order(node) if full(a)]
        return [_Step(to(a), Edit("floor", n)) for a, n in floors if n and n <= HIDING]
    if kind == "Where":
        condition, if_true, if_false = inputs
        if full(if_true) and (fill := uniform(facts, if_false)) is not None:
            return [_Step(to(if_true), Edit("keep", fill, operand(condition)))]
        if full(if_false) and (fill := uniform(facts, if_true)) is not None:
            return [_Step(to(if_false), Edit("hide", fill, operand(condition)))]
    return []


def is_float_cast(facts: Facts, node: ir.Node) -> bool:
    """A cast between fp16 and fp32, as around a Softmax; fused kernels sum in fp32 anyway."""
    types = {facts.dtype(nodes.operand(node, 0)), facts.dtype(node.outputs[0])}
    return nodes.kind(node) == "Cast" and types == {*nodes.FLOATS}


def uniform(facts: Facts, value: ir.Value) -> float | None:
    """The number in a tensor that holds no other."""
    if node := nodes.made_by(value, "Expand"):
        return facts.scalar(node.inputs[0])
    if node := nodes.made_by(value, "ConstantOfShape"):
        return float(nodes.fill(node))
    array = facts.array(value)
    is_uniform = array is not None and array.size and (array == array.flat[0]).all()
    return float(array.flat[0]) if array is not None and is_uniform else None


def row_peak(facts: Facts, sub: ir.Node) -> ir.Node | None:
    """The ReduceMax in `x - max(x)` over the keys, which a Softmax does not notice."""
    peak = nodes.made_by(sub.inputs[1], "ReduceMax")
    if peak is None or peak.inputs[0] is not sub.inputs[0]:
        return None
    over_last = facts.argument(peak, "axes", 1) in ((-1,), (facts.rank(sub.inputs[0]) - 1,))
    is_private = nodes.only_reader(peak.outputs[0]) is sub
    return peak if over_last and is_private and nodes.attribute(peak, "keepdims", 1) else None


def _factors_on_the_query(
    steps: list[_Step], keys: set[Run]
) -> tuple[tuple[Edit, ...], list[_Step]]:
    """A tensor that scales the bare product, alike for all keys, may scale the queries instead."""
    factors, rest = [], []
    for step in steps:
        edit = step.edit
        if edit is None or edit.kind != "scale" or edit.operand is None:
            rest.append(step)
            continue
        if any(s.is_tanh or (s.edit and s.edit.kind != "scale") for s in rest):
            raise Refusal("Its scores are multiplied by a tensor after they are masked or capped.")
        if edit.operand.layout is None or keys & set(layout.order(edit.operand.layout)):
            raise Refusal("Its scores are multiplied by a tensor that differs from key to key.")
        factors.append(edit)
    return tuple(factors), rest


def _net_effect(steps: list[_Step]) -> tuple[float, float | None, tuple[Edit, ...]]:
    """Gather the steps, in the order of the graph, into `cap(scale * product) + bias`."""
    factor, inner = 1.0, None
    edits: list[Edit] = []
    for index, step in enumerate(steps):
        later = [s for s in steps[index + 1 :] if s.edit or s.is_tanh]
        if step.peak and (later or step.place.layout != steps[-1].place.layout):
            raise Refusal("Its scores are changed after their maximum was subtracted.")
        if step.is_tanh:
            if edits or inner is not None:
                raise Refusal("It caps its scores after masking them; fused operators cap first.")
            factor, inner = 1.0, factor
        if (edit := step.edit) is None:
            continue
        if edit.kind == "scale":
            factor *= edit.number
        elif edit.kind != "add" and edit.number > ABSORBING:
            is_rescaled = any(s.edit is None or s.edit.kind == "scale" for s in later)
            if is_rescaled or edit.number > HIDING or (later and edit.kind == "floor"):
                raise Refusal(f"It writes {edit.number:g} over scores, which no bias can do.")
            # As the last step, a hard fill also matches where a query sees no key.
            if edit.kind != "floor" and not later:
                edit = replace(edit, number=ABSORBING)
        if edits or edit.kind in ("add", "keep", "hide"):
            edits.append(edit)
    if inner is not None and not 0 < factor < math.inf:
        raise Refusal("Its scores are capped by a number that is not positive.")
    return (factor, None, tuple(edits)) if inner is None else (inner * factor, factor, tuple(edits))
