"""Make inner values outputs of the model, also from inside `If` branches, for calibration."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.editing.node_builder import NodeBuilder, building


def watch(
    model: ir.Model, values: Iterable[ir.Value], prefix: str, peaks: bool
) -> dict[str, ir.Value]:
    """The value behind each new output. A branch that is not taken gives an empty one.

    An output is the value's elements as a vector or, with `peaks`, its largest finite magnitude.
    Values in the body of a loop are left out.
    """
    owners = {g: node for node in model.graph.all_nodes() for _, g in nodes.subgraphs(node)}
    watched: dict[str, ir.Value] = {}
    with building(model, NodeBuilder, f"{prefix} ") as builders:
        of = {builder.graph: builder for builder in builders}
        for value in values:
            path, graph = [], value.graph
            while graph in owners:
                path.append((graph, owners[graph]))
                graph = owners[graph].graph
            if value.graph is None or any(nodes.kind(owner) != "If" for _, owner in path):
                continue
            builder = of[value.graph]
            result = builder.op("Reshape", value, builder.ints(-1))
            result = _peak(builder, result) if peaks else result
            for depth, (taken, owner) in enumerate(path):
                for _, branch in nodes.subgraphs(owner):
                    empty = of[branch].constant([], ir.DataType.FLOAT)
                    of[branch].add_output(result if branch is taken else empty)
                owner.resize_outputs(len(owner.outputs) + 1)
                result = owner.outputs[-1]
                result.name = f"{prefix} {len(watched)}.{depth}"
            watched[str(builders[0].add_output(result).name)] = value
    return watched


def _peak(builder: NodeBuilder, vector: ir.Value) -> ir.Value:
    zero, infinity = (builder.constant([number], ir.DataType.FLOAT) for number in (0, np.inf))
    size = builder.op("Abs", vector)
    finite = builder.op("Where", builder.op("Less", size, infinity), size, zero)
    return builder.op("ReduceMax", builder.op("Concat", finite, zero, axis=0))
