"""Make inner values outputs of the model, also from inside `If` branches, for calibration."""

from collections.abc import Iterable
from itertools import count

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes


def watch(
    model: ir.Model, values: Iterable[ir.Value], prefix: str, peaks: bool
) -> dict[str, ir.Value]:
    """The value behind each new output. A branch that is not taken gives an empty one.

    An output is the value's elements as a vector or, with `peaks`, its largest finite magnitude.
    Values in the body of a loop are left out.
    """
    owners = {g: node for node in model.graph.all_nodes() for _, g in nodes.subgraphs(node)}
    names = (f"{prefix} {number}" for number in count())

    def op(graph: ir.Graph, kind: str, *inputs: ir.Value, **attributes: object) -> ir.Value:
        node = ir.node(kind, inputs, attributes, name=next(names))  # type: ignore[arg-type]
        node.outputs[0].name = node.name
        graph.append(node)
        return node.outputs[0]

    def give(graph: ir.Graph, value: ir.Value) -> None:
        value.dtype = ir.DataType.FLOAT
        graph.outputs.append(value)

    watched = {}
    for value in values:
        path, graph = [], value.graph
        while graph in owners:
            path.append((graph, owners[graph]))
            graph = owners[graph].graph
        if value.graph is None or any(nodes.kind(owner) != "If" for _, owner in path):
            continue
        graph = value.graph
        flat = op(graph, "Constant", value=ir.tensor(np.array([-1])))
        result = op(graph, "Reshape", value, flat)
        if peaks:
            size, zero = op(graph, "Abs", result), op(graph, "Constant", value_floats=[0.0])
            finite = op(graph, "Less", size, op(graph, "Constant", value_floats=[np.inf]))
            known = op(graph, "Concat", op(graph, "Where", finite, size, zero), zero, axis=0)
            result = op(graph, "ReduceMax", known)
        for branch, owner in path:
            give(branch, result)
            for _, other in nodes.subgraphs(owner):
                if other is not branch:
                    give(other, op(other, "Constant", value=ir.tensor(np.empty(0, np.float32))))
            owner.resize_outputs(len(owner.outputs) + 1)
            result = owner.outputs[-1]
            result.name = next(names)
        give(model.graph, result)
        watched[str(result.name)] = value
    return watched
