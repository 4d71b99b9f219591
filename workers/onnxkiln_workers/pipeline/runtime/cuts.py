"""The part of a graph that one of its outputs needs."""

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes


def needed_for(output: ir.Value) -> set[ir.Value]:
    """It, and every value that it is computed from: also those that a branch reads from outside."""
    needed: set[ir.Value] = set()
    waiting = [output]
    while waiting:
        if (value := waiting.pop()) in needed:
            continue
        needed.add(value)
        if (node := value.producer()) is not None:
            waiting += nodes.operands(node)
            waiting += [last for _, body in nodes.subgraphs(node) for last in body.outputs]
    return needed


def keep_only(graph: ir.Graph, name: str) -> None:
    """Remove the other outputs, and the nodes, weights and inputs that only they need."""
    (output,) = (value for value in graph.outputs if value.name == name)
    needed = needed_for(output)
    graph.outputs[:] = [output]
    graph.remove([node for node in graph if needed.isdisjoint(node.outputs)])
    graph.inputs[:] = [value for value in graph.inputs if value in needed]
    for unused in [key for key, value in graph.initializers.items() if value not in needed]:
        del graph.initializers[unused]
