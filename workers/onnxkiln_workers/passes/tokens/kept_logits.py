"""Let a decoder's caller say from which token on it wants logits.

    before                     after
    Head(FeedForward(x))       Head(FeedForward(x[:, logits_from:]))

`logits_from` is an optional input whose default is 0, so a feed without it gets every token's.
Operators that work token by token commute with the cut, which goes as far back as they reach.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.analysis.facts import Facts, facts_of
from onnxkiln_workers.passes.editing.node_builder import NodeBuilder, building
from onnxkiln_workers.passes.editing.prune import prune
from onnxkiln_workers.passes.tokens import rows

INPUT = "logits_from"
_SLICE_TAKES_INPUTS = 10  # from this opset on
_END = np.iinfo(np.int64).max

# Nodes, the last first, with the token axis of each input that has one.
Region = dict[ir.Node, dict[int, int]]


def offer_logits_from(model: ir.Model, logits: str) -> int:
    """Returns how many nodes it reaches. The graph gains no input unless a head is among them."""
    graph = model.graph
    if _input_of(model) or model.opset_imports.get("", 1) < _SLICE_TAKES_INPUTS:
        return 0
    facts = facts_of(model).assuming_equal_dims()
    (output,) = (value for value in graph.outputs if value.name == logits)
    regions = {end.graph: _region(facts, end) for end in _in_each_branch(output)}
    if not all(any(nodes.kind(node) == "MatMul" for node in own) for own in regions.values()):
        return 0
    default = ir.tensor(np.zeros(1, np.int64), name=INPUT)
    start = ir.val(INPUT, ir.DataType.INT64, [1], const_value=default)
    graph.inputs.append(start)
    graph.register_initializer(start)
    with building(model, NodeBuilder) as builders:
        for builder in builders:
            _cut(builder, regions.get(builder.graph, {}), start)
    return sum(map(len, regions.values()))


def remove_logits_from(model: ir.Model) -> None:
    """Of an artifact that is now made for a consumer without optional inputs."""
    if (start := _input_of(model)) is None or not start.is_initializer():
        return
    if all(nodes.kind(node) == "Slice" and index == 1 for node, index in start.uses()):
        for cut in start.consumers():
            cut.outputs[0].replace_all_uses_with(nodes.operands(cut)[0])
        model.graph.inputs.remove(start)
        prune(model.graph)


def _input_of(model: ir.Model) -> ir.Value | None:
    return next((value for value in model.graph.inputs if value.name == INPUT), None)


def _in_each_branch(output: ir.Value) -> Iterator[ir.Value]:
    """A merged decoder has a head for the first call, and one for the others."""
    choice = nodes.made_by(output, "If")
    if choice is None or output.uses():
        yield output
        return
    for _, branch in nodes.subgraphs(choice):
        yield from _in_each_branch(branch.outputs[choice.outputs.index(output)])


def _region(facts: Facts, logits: ir.Value) -> Region:
    """What only the logits need, and only token by token."""
    region: Region = {}
    for node in reversed(logits.graph or ()):
        if len(node.outputs) != 1 or nodes.kind(node) in nodes.ATTENTION:
            continue
        (value,) = node.outputs
        is_needed = value is logits or (bool(value.uses()) and not value.is_graph_output())
        is_inside = all(
            region.get(reader, {}).get(at) == rows.TOKENS for reader, at in value.uses()
        )
        axes = rows.token_axes(facts, node) if is_needed and is_inside else None
        if axes and (facts.shape(value) or ())[rows.TOKENS] != 1:
            region[node] = axes
    return region


def _cut(builder: NodeBuilder, region: Region, start: ir.Value) -> None:
    for node, axes in reversed(region.items()):
        builder.anchor = node
        for index, axis in axes.items():
            if (value := node.inputs[index]) is not None and value.producer() not in region:
                kept = builder.op("Slice", value, start, builder.ints(_END), builder.ints(axis))
                node.replace_input_with(index, kept)
        # The logits keep their declared shape, from which Optimum's IO binding sizes its buffer.
        if not node.outputs[0].is_graph_output():
            node.outputs[0].shape = None
