"""Work outward from a Softmax to the block around it."""

import math
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import dims, layout, nodes
from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.passes.analysis.layout import Axis, Layout, Run, View
from onnxkiln_workers.passes.attention import products, scores, sinks
from onnxkiln_workers.passes.attention.block import (
    Appended,
    Block,
    Cache,
    Edit,
    Refusal,
    UnknownHeads,
)

_HAND_ON = nodes.RESHAPES | {"Cast", "Dropout", "Identity", "Slice", "Transpose", "Where"}


@dataclass(frozen=True)
class _Trail:
    """An operand at each step back to where it is computed, and the scale on the way."""

    views: tuple[View, ...]
    scale: float

    @property
    def source(self) -> View:
        return self.views[-1]

    @property
    def runs(self) -> set[Run]:
        return set(layout.order(self.source.layout))


def recognise(facts: Facts, softmax: ir.Node) -> Block:
    """The block, or a `Refusal`. The graph is not touched."""
    if nodes.kind(softmax) != "Softmax":
        raise Refusal(f"No fused operator can do what its {softmax.op_type} does.")
    if _is_returned(softmax.outputs[0]):
        raise Refusal(
            "Its probabilities were asked for as an output of the graph, and a fused operator "
            "does not keep them."
        )
    column = sinks.column_of(facts, softmax)
    finished = column.scores if column else nodes.operands(softmax)[0]
    shape = facts.shape(finished)
    if not shape or len(shape) < 2:
        raise Refusal(products.UNKNOWN_SHAPES)
    axes = layout.fresh(shape)
    axis = nodes.attribute(softmax, "axis", -1 if facts.opset >= 13 else 1) % len(shape)
    if axis != len(shape) - 1:
        raise Refusal(products.OTHER_AXIS)
    keys = axes[-1]

    gate = None if column else sinks.gate_of(facts, View(finished, axes))
    readers = [column.concat] if column else [softmax, gate.total] if gate else [softmax]
    traced = scores.trace(facts, View(finished, axes), readers)
    sink = gate.sink if gate else None
    if column:
        sink = sinks.as_operand(facts, column.sink, (*axes[:-1], ()))
    if sink and traced.is_shifted:
        raise Refusal("Its scores meet a sink after their maximum was subtracted.")
    edits = traced.edits
    probabilities = View(column.probabilities if column else softmax.outputs[0], axes)
    if zeroed := _zeroed_again(facts, softmax, edits):
        # Hiding with -inf and guarding against NaN says the same.
        edits = (*edits[:-1], replace(edits[-1], number=-math.inf))
        probabilities = View(zeroed, axes)
    weights, product, nan_guard = _to_values(facts, probabilities)
    query_view, key_view, channels = products.split_scores(facts, traced.product, keys)
    value_view, mixed, value_channels = products.weigh_values(facts, weights[-1], product, keys)
    query, key = _trail(facts, query_view, scaled=True), _trail(facts, key_view, scaled=True)
    value = _trail(facts, value_view, scaled=False)
    results = _onward(facts, mixed)
    if gate:
        results += _onward(facts, sinks.gated(facts, gate, results[-1]))

    dtype = _precision(facts, [view.value for view in (query_view, key_view, value_view)], traced)
    scale = traced.scale * query.scale * key.scale
    if not 0 < scale < math.inf:
        raise Refusal("Its scale is not a positive number.")

    shared = key.runs | value.runs
    tokens = _tokens(axes, shared)
    batch, heads = _batch_and_heads(axes, tokens, query, channels)
    if dims.static(sizes := layout.sizes((heads, channels, value_channels))) is None:
        raise UnknownHeads(sizes)
    kv_heads = tuple(run for run in heads if run in shared)
    key_axes = (batch, kv_heads, keys)
    cache = _cache(facts, key.source, value.source, key_axes, (channels, value_channels), tokens)
    views = (*weights, *results[:-1], *query.views[:-1], *key.views[:-1], *value.views[:-1])
    of_sink = column.values if column else [view.value for view in gate.views] if gate else ()
    return Block(
        batch=batch,
        kv_heads=kv_heads,
        group=tuple(run for run in heads if run not in shared),
        tokens=tokens,
        keys=keys,
        channels=channels,
        value_channels=value_channels,
        query=query.source,
        key=key.source,
        value=value.source,
        result=results[-1],
        dtype=dtype,
        scale=scale,
        query_factors=traced.query_factors,
        softcap=traced.softcap,
        edits=edits,
        sink=sink,
        nan_guard=nan_guard or zeroed is not None,
        cache=None if sink else cache,  # The operator would keep the sink's key in it.
        heads_first=bool(kv_heads) and _exists_as(value, (*key_axes, value_channels)),
        product=product,
        replaced=(*traced.values, *softmax.outputs, *of_sink, *(view.value for view in views)),
    )


def _is_returned(value: ir.Value) -> bool:
    """Whether the graph gives these numbers out, in whatever type or layout."""
    later = (node.outputs[0] for node in value.consumers() if nodes.kind(node) in _HAND_ON)
    return value.is_graph_output() or any(map(_is_returned, later))


def _precision(facts: Facts, operands: list[ir.Value], traced: scores.Scores) -> ir.DataType:
    types = {dtype for value in operands if (dtype := facts.dtype(value))}
    if not types:  # behind an unknown operator: the type that the whole model works in
        graph = facts.model.graph
        declared = (value.dtype for value in (*graph.inputs, *graph.initializers.values()))
        types = {dtype for dtype in declared if dtype and dtype.is_floating_point()}
    if len(types) != 1:
        raise Refusal("Its queries, keys and values are not known to have one type.")
    (dtype,) = types
    if dtype not in nodes.FLOATS:
        raise Refusal("The fused operators compute in float32 and float16 only.")
    if dtype == ir.DataType.FLOAT and ir.DataType.FLOAT16 in map(facts.dtype, traced.values):
        raise Refusal("It rounds its scores to float16, which the fused operators would not.")
    return dtype


def _zeroed_again(facts: Facts, softmax: ir.Node, edits: tuple[Edit, ...]) -> ir.Value | None:
    """The result of `Where(hidden, 0, Softmax(Where(hidden, lowest, scores)))`."""
    before, after = nodes.made_by(softmax.inputs[0], "Where"), nodes.only_reader(softmax.outputs[0])
    if before is None or after is None or nodes.kind(after) != "Where" or edits[-1].kind != "hide":
        return None
    conditions = {facts.unchanged_from(node.inputs[0]) for node in (before, after)}
    is_zero = scores.uniform(facts, nodes.operands(after)[1]) == 0
    return after.outputs[0] if len(conditions) == 1 and is_zero else None


def _to_values(facts: Facts, view: View) -> tuple[list[View], ir.Node, bool]:
    """From the probabilities to their product with the values; also whether NaN is zeroed."""
    views, nan_guard = [view], False
    while True:
        view = views[-1]
        if (guard := _nan_guard(facts, view.value)) is not None:
            views.append(View(guard.outputs[0], view.layout))
            nan_guard = True
            continue
        node = nodes.only_reader(view.value)
        if node is None or node.graph is not view.value.graph:
            raise Refusal("Its probabilities are also used outside the block.")
        if nodes.kind(node) in products.PRODUCTS and node.inputs.count(view.value) == 1:
            return views, node, nan_guard
        if scores.is_float_cast(facts, node):
            views.append(View(node.outputs[0], view.layout))
        elif (moved := layout.after(facts, view, node)) is not None:
            views.append(moved)
        elif nodes.kind(node) in nodes.RESHAPES:
            raise Refusal(products.UNKNOWN_SHAPES)
        else:
            raise Refusal(
                f"Its probabilities pass through {node.op_type} after the Softmax, as with a head "
                "mask; no fused operator can do that."
            )


def _nan_guard(facts: Facts, value: ir.Value) -> ir.Node | None:
    """The Where in `Where(IsNaN(value), 0, value)`, if nothing else reads the value."""
    found = {nodes.kind(node): node for node in nodes.readers(value)}
    if len(nodes.readers(value)) != 2 or found.keys() != {"IsNaN", "Where"}:
        return None
    where, is_nan = found["Where"], found["IsNaN"].outputs[0]
    zeroes = facts.unchanged_from(where.inputs[0]) is is_nan and where.inputs[2] is value
    same_shape = facts.shape(where.outputs[0]) == facts.shape(value)
    is_private = nodes.only_reader(is_nan) is not None
    is_zero = scores.uniform(facts, nodes.operands(where)[1]) == 0
    return where if zeroes and same_shape and is_private and is_zero else None


def _trail(facts: Facts, view: View, scaled: bool) -> _Trail:
    """Walk back through what only moves, repeats or (if allowed) scales the operand."""
    views, scale = [view], 1.0
    while (node := view.value.producer()) is not None:
        if earlier := layout.before(facts, view):
            view = earlier
        elif scaled and (factor := scores.scalar_factor(facts, node)):
            view, scale = View(factor[0], view.layout), scale * factor[1]
        elif once := layout.before_repeating(facts, view):
            view = once
        else:
            break
        views.append(view)
    return _Trail(tuple(views), scale)


def _onward(facts: Facts, view: View) -> list[View]:
    views = [view]
    while (node := nodes.only_reader(view.value)) and node.graph is view.value.graph:
        if (moved := layout.after(facts, view, node)) is None:
            break
        views.append(view := moved)
    return views


def _tokens(axes: Layout, shared: set[Run]) -> Axis:
    """The queries' own axis. Any that keys lack would be right; this one needs no copy."""
    own = [a for a in axes[min(1, len(axes) - 2) : -1] if not shared & set(layout.leaves(a))]
    varying = [axis for axis in own if not isinstance(layout.size(axis), int)]
    return layout.leaves((varying or own or [()])[-1])


def _batch_and_heads(
    axes: Layout, tokens: Axis, query: _Trail, channels: Axis
) -> tuple[Axis, Axis]:
    """Part the remaining runs. Heads may be folded into the first axis, behind the batch."""
    runs = [run for run in layout.order(axes[:-1]) if run not in tokens]
    first = layout.leaves(axes[0])

    def is_head(run: Run) -> bool:
        if run not in first or (run is not first[0] and isinstance(run.size, int)):
            return True
        return len(axes) == 3 and any(_among_heads(run, v.layout, channels) for v in query.views)

    heads = tuple(filter(is_head, runs))
    if len(axes) > 4:  # windows or chunks, whose number varies, count as batch
        heads = tuple(run for run in heads if isinstance(run.size, int))
    return tuple(run for run in runs if run not in heads), heads


def _among_heads(run: Run, axes: Layout, channels: Axis) -> bool:
    with_channels = any({run, *layout.leaves(channels)} <= {*layout.leaves(a)} for a in axes)
    return with_channels or (len(axes) == 4 and not layout.leaves(axes[0]))


def _exists_as(trail: _Trail, wanted: Layout) -> bool:
    """Whether the operand is computed in this layout, or kept in it for another reader."""
    return any(
        layout.order(view.layout) == layout.order(wanted)
        and (view is trail.source or nodes.only_reader(view.value) is None)
        for view in trail.views
    )


def _cache(
    facts: Facts, key: View, value: View, key_axes: Layout, channels: Layout, tokens: Axis
) -> Cache | None:
    """The Concats that put new keys and values behind past ones, if there are such."""
    new_tokens, keys = (Run(layout.size(tokens)),), layout.leaves(key_axes[-1])
    past_tokens = (Run(layout.size(keys) - layout.size(tokens)),)
    parts = []
    for view, own in zip((key, value), channels, strict=True):
        concat = nodes.made_by(view.value, "Concat")
        if concat is None or layout.order(view.layout) != layout.order((*key_axes, own)):
            return None
        axis = nodes.attribute(concat, "axis") % len(view.layout)
        if len(concat.inputs) != 2 or layout.leaves(view.layout[axis]) != keys:
            return None
        past, new = (
            View(part, (*view.layout[:axis], length, *view.layout[axis + 1 :]))
            for part, length in zip(nodes.operands(concat), (past_tokens, new_tokens), strict=True)
        )
        if any(facts.shape(part.value) != layout.sizes(part.layout) for part in (past, new)):
            return None
        parts.append(Appended(past, layout.earliest(facts, new)))
    return (
        Cache(parts[0], parts[1], past_tokens, new_tokens) if key.value is not value.value else None
    )
