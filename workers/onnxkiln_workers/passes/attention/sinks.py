"""Attention sinks: a score that takes its share of the Softmax, and has no value.

    Softmax(Concat(scores, sink))[..., :-1] . value
    Softmax(scores) . value * Sigmoid(ReduceLogSumExp(scores) - sink)

Both are attention with one more key, whose key and value are zeros and whose bias is the sink.
"""

from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import layout, nodes, slicing
from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.passes.analysis.layout import Layout, View
from onnxkiln_workers.passes.attention.block import Operand, Refusal
from onnxkiln_workers.passes.attention.scores import is_float_cast, row_peak


@dataclass(frozen=True)
class Column:
    """A sink that joins the scores before the Softmax, and is cut off after it."""

    concat: ir.Node
    scores: ir.Value
    sink: ir.Value
    probabilities: ir.Value  # of the keys alone
    values: tuple[ir.Value, ...]  # those that hold the column


@dataclass(frozen=True)
class Gate:
    """The share of the Softmax that a sink leaves to the keys."""

    total: ir.Node  # the ReduceLogSumExp
    sink: Operand
    views: tuple[View, ...]  # from the total to the share


def column_of(facts: Facts, softmax: ir.Node) -> Column | None:
    before = [nodes.operands(softmax)[0]]
    readers = {softmax}
    while (node := before[-1].producer()) is not None and nodes.kind(node) != "Concat":
        peak = row_peak(facts, node) if nodes.kind(node) == "Sub" else None
        if peak is None and not _keeps(facts, node):
            return None
        readers |= {node, peak or node}
        before.append(nodes.operands(node)[0])
    last = facts.rank(before[-1]) - 1
    if node is None or len(node.inputs) != 2 or nodes.attribute(node, "axis") not in (-1, last):
        return None
    if any(value.is_graph_output() or not readers >= {*nodes.readers(value)} for value in before):
        raise Refusal("Its scores are also used outside the block.")

    after = [softmax.outputs[0]]
    while (cut := nodes.only_reader(after[-1])) is not None and _keeps(facts, cut):
        after.append(cut.outputs[0])
    if cut is None or nodes.kind(cut) != "Slice" or cut.graph is not softmax.graph:
        return None
    spans = slicing.spans(facts, cut) or {}
    for start, (scores, sink) in enumerate(nodes.either_order(node)):
        keys, width = ((facts.shape(each) or (0,))[-1] for each in (scores, sink))
        if width == 1 and spans == {last: slicing.Span(start, 1, keys)}:
            return Column(node, scores, sink, cut.outputs[0], (*before, *after))
    return None


def gate_of(facts: Facts, scores: View) -> Gate | None:
    """Follow a ReduceLogSumExp of the scores through `Sigmoid(total - sink)`."""
    totals = [node for node in nodes.readers(scores.value) if node.op_type == "ReduceLogSumExp"]
    if len(totals) != 1:
        return None
    total, rows = totals[0], scores.layout[:-1]
    if facts.argument(total, "axes", 1) not in ((-1,), (len(rows),)):
        return None
    axes = (*rows, ()) if nodes.attribute(total, "keepdims", 1) else rows
    views = _moved(facts, View(total.outputs[0], axes))
    sub, axes = nodes.only_reader(views[-1].value), views[-1].layout
    if sub is None or nodes.kind(sub) != "Sub" or sub.inputs[0] is not views[-1].value:
        return None
    sink = nodes.operands(sub)[1]
    if (own := layout.broadcast_from(axes, facts.shape(sink))) is None:
        return None
    views += _moved(facts, View(sub.outputs[0], axes))
    sigmoid = nodes.only_reader(views[-1].value)
    if sigmoid is None or nodes.kind(sigmoid) != "Sigmoid":
        return None
    views += _moved(facts, replace(views[-1], value=sigmoid.outputs[0]))
    return Gate(total, as_operand(facts, sink, own), tuple(views))


def gated(facts: Facts, gate: Gate, result: View) -> View:
    """The block's result once the gate has multiplied it."""
    share, times = gate.views[-1], nodes.only_reader(result.value)
    if times is not None and nodes.kind(times) == "Mul" and times is nodes.only_reader(share.value):
        expected = layout.broadcast_from(result.layout, facts.shape(share.value))
        if expected is not None and layout.same(expected, share.layout):
            return View(times.outputs[0], result.layout)
    raise Refusal("Its scores are also used outside the block.")


def as_operand(facts: Facts, sink: ir.Value, axes: Layout) -> Operand:
    """Without its copies for each row and query."""
    view = View(sink, axes)
    while once := layout.before(facts, view) or layout.before_repeating(facts, view):
        view = once
    return Operand(view.value, layout.sizes(axes), layout.order(axes), view.layout)


def _keeps(facts: Facts, node: ir.Node) -> bool:
    return facts.passes_through(node) or is_float_cast(facts, node)


def _moved(facts: Facts, view: View) -> list[View]:
    """The view, and each later one of the same numbers."""
    views = [view]
    while (node := nodes.only_reader(view.value)) is not None:
        is_cast = is_float_cast(facts, node)
        later = View(node.outputs[0], view.layout) if is_cast else layout.after(facts, view, node)
        if later is None:
            break
        views.append(view := later)
    return views
