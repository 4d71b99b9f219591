"""Keep onnxruntime from believing that axes of one name have one size.

    before          after
    Op(input)       Op(Reshape(input, Shape(input)))

A session gives a tensor the buffer of an earlier one whose axes have the same names, and raises an
error if that is too small. An export's own shape arithmetic hides those names from it, and clean-up
removes that arithmetic. The Reshape copies nothing, and the session cannot see through it.
"""

from collections.abc import Collection

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.analysis.dims import Dim
from onnxkiln_workers.passes.analysis.facts import facts_of
from onnxkiln_workers.passes.editing.node_builder import NodeBuilder, building


def hide_shared_names(model: ir.Model, caches: Collection[str]) -> None:
    """Of each input that may differ from an earlier one in an axis of the same name.

    Also of an output that other nodes read, where a broadcast may have outgrown the input's axis.
    """
    facts, first = facts_of(model), dict[str, Dim]()

    def may_differ(value: ir.Value, name: str, size: Dim) -> bool:
        if value.is_graph_input():
            return first.setdefault(name, size) != size
        return first.get(name, size) != size and first[name] in facts.symbols.members(size)

    public = dict.fromkeys((*model.graph.inputs, *model.graph.outputs))
    with building(model, NodeBuilder) as (builder, *_):
        for value in (value for value in public if value.name not in caches):
            axes = zip(value.shape or (), facts.shape(value) or (), strict=False)
            named = [(d.value, size) for d, size in axes if not isinstance(d, int) and d.value]
            differences = [may_differ(value, name, size) for name, size in named]
            uses = [use for use in value.uses() if not _reads_it_as_it_is(use.node)]
            if any(differences) and uses:
                builder.anchor = model.graph[0]
                hidden = _hidden(builder, value)
                for reader, index in uses:
                    reader.replace_input_with(index, hidden)


def hides_names(node: ir.Node) -> bool:
    shape = nodes.made_by(nodes.operand(node, 1), "Shape")
    if nodes.kind(node) != "Reshape" or shape is None or shape.attributes:
        return False
    source = nodes.operands(node)[0]
    return shape.inputs[0] is source and (source.is_graph_input() or source.is_graph_output())


def helps_to_hide(node: ir.Node) -> bool:
    """Whether it is such a Reshape, or the Shape of an output that one reads."""
    if nodes.kind(node) == "Shape" and nodes.operands(node)[0].is_graph_output():
        return any(map(hides_names, node.outputs[0].consumers()))
    return hides_names(node)


def _hidden(builder: NodeBuilder, value: ir.Value) -> ir.Value:
    readers = [node for node in value.consumers() if node.graph is builder.graph]
    if made := next(filter(hides_names, readers), None):
        return made.outputs[0]
    shapes = (node for node in readers if nodes.kind(node) == "Shape" and not node.attributes)
    shape = next((node.outputs[0] for node in shapes), None) or builder.op("Shape", value)
    return builder.op("Reshape", value, shape)


def _reads_it_as_it_is(node: ir.Node) -> bool:
    return nodes.kind(node) == "Shape" or hides_names(node)
