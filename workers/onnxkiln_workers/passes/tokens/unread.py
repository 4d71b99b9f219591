"""Compute only the token that is read, as far back as the graph allows.

    before                                          after
    Gather(FeedForward(Attention(q, k, v)), 0)      FeedForward(Attention(Gather(q, 0), k, v))

A classifier reads the first token, and a decoder asked for its last logits the last. Operators that
work token by token commute with that choice, and so does attention, for its queries. A decoder's
classifier computes where each row's token is; that choice moves back as far as the last attention.
"""

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.analysis.facts import Facts, facts_of
from onnxkiln_workers.passes.editing.builder import Builder, editing
from onnxkiln_workers.passes.editing.node_builder import NodeBuilder, building
from onnxkiln_workers.passes.options import Outcome, PassOptions
from onnxkiln_workers.passes.tokens import rows
from onnxkiln_workers.passes.tokens.picks import Pick, pick_by


def skip_unread_tokens(model: ir.Model, options: PassOptions) -> Outcome:
    outcome = Outcome()
    facts = facts_of(model).assuming_equal_dims()
    with editing(facts) as builders:
        for builder in builders:
            for position in (0, -1):
                region = _read_only_at(facts, builder.graph, position)
                if not any(nodes.kind(node) == "MatMul" for node in region):
                    continue
                for node, axes in reversed(region.items()):
                    builder.anchor = node
                    for index, axis in axes.items():
                        value = node.inputs[index]
                        if value is not None and value.producer() not in region:
                            one = builder.op("Gather", value, builder.ints(position), axis=axis)
                            node.replace_input_with(index, one)
                    node.outputs[0].shape = None
                    outcome.changes["nodes run on one token"] += 1
            for node in builder.find():
                if node.inputs and (pick := pick_by(facts, node, 0)):
                    outcome.changes["nodes run on one token"] += _pick_earlier(builder, node, pick)
    return outcome


def keep_last_token(model: ir.Model, name: str) -> None:
    """Return an output for the last token alone. This changes its shape, so it is no pass.

    `skip_unread_tokens` then moves the choice back through the output head.
    """
    (output,) = (value for value in model.graph.outputs if value.name == name)
    with building(model, NodeBuilder) as (builder, *_):
        builder.anchor = output.producer()
        last = builder.op("Gather", output, builder.ints(-1), axis=rows.TOKENS)
        builder.replace_output(output, last)
    # Optimum's IO binding sizes its buffers from the declared shape.
    if last.shape is not None:
        last.shape = ir.Shape(
            [1 if axis == rows.TOKENS else size for axis, size in enumerate(last.shape)]
        )
    output.shape = None


def _pick_earlier(builder: Builder, reader: ir.Node, pick: Pick) -> int:
    """Run the nodes before it on the picked tokens alone; how many they are."""
    facts, source = builder.facts, nodes.operands(reader)[0]
    region: dict[ir.Node, dict[int, int]] = {}
    for node in reversed(builder.graph):
        uses = [use for value in node.outputs for use in value.uses()]
        if not uses or any(value.is_graph_output() for value in node.outputs):
            continue
        if not all(use == (reader, 0) or use.idx in region.get(use.node, ()) for use in uses):
            continue
        if (axes := rows.token_axes(facts, node)) and rows.can_run_on_any_tokens(facts, node, axes):
            region[node] = axes
    if not any(nodes.kind(node) == "MatMul" for node in region):
        return 0
    for node, axes in reversed(region.items()):
        for index in axes:
            if (value := node.inputs[index]) is not None and value.producer() not in region:
                node.replace_input_with(index, pick.of(builder, value))
        node.outputs[0].shape = None
    shape = builder.vector((-1, *(facts.shape(source) or ())[2:]))
    builder.replace(pick.node.outputs[0], builder.op("Reshape", source, shape))
    return len(region)


def _read_only_at(facts: Facts, graph: ir.Graph, position: int) -> dict[ir.Node, dict[int, int]]:
    """The nodes of whose outputs only this token is read, the last first, with their token axes."""
    region: dict[ir.Node, dict[int, int]] = {}

    def takes_one(reader: ir.Node, index: int) -> bool:
        if reader in region:
            return region[reader].get(index) == rows.TOKENS
        return rows.picked_token(facts, reader, index) == position

    for node in reversed(graph):
        uses = [use for value in node.outputs for use in value.uses()]
        if not uses or any(value.is_graph_output() for value in node.outputs):
            continue
        if not all(takes_one(*use) for use in uses) or rows.is_positional(node):
            continue
        if (axes := rows.token_axes(facts, node)) and (facts.shape(node.outputs[0]) or ())[1] != 1:
            region[node] = axes
    return region
