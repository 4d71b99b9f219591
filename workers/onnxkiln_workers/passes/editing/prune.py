"""Remove what no output depends on."""

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes


def prune(graph: ir.Graph) -> int:
    """Remove dead nodes and weights, in subgraphs too; the number of nodes removed.

    Unlike onnx-ir's pass, this never drops an unused output of a live node: an attention
    operator with past inputs is silently wrong without its present outputs.
    """
    removed = 0
    for node in reversed(graph):
        if any(value.uses() or value.is_graph_output() for value in node.outputs):
            removed += sum(prune(inner) for _, inner in nodes.subgraphs(node))
        else:
            discard(node)
            removed += 1
    for name, value in list(graph.initializers.items()):
        if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
            del graph.initializers[name]
    return removed


def discard(node: ir.Node) -> None:
    """Take out a node, and let go of the outer values that its subgraphs read."""
    for _, inner in nodes.subgraphs(node):
        for nested in inner.all_nodes():
            nested.resize_inputs(0)
    assert node.graph is not None
    node.graph.remove(node, safe=True)
