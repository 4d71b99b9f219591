"""Make one decoder of two, as Optimum does.

Optimum's own version serialises the model with its weights, which protobuf refuses past 2 GB.
This one leaves the weights where they are, and gives the same graph.
"""

import hashlib
from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.exporters.pytorch.weights import tensor_of, values_of


def merge_decoders(first: ir.Model, cached: ir.Model) -> ir.Model:
    """`If(use_cache_branch)` around the two, with their inputs and weights in common."""
    _match_outputs(first.graph, cached.graph)
    inputs: dict[Hashable, ir.Value] = {}
    weights: dict[Hashable, ir.Value] = {}
    for graph, name in ((first.graph, "no_past"), (cached.graph, "with_past")):
        graph.name = name
        for value in list(graph.inputs):
            graph.inputs.remove(value)
            _unify(value, inputs.setdefault(value.name, value))
        for value in list(graph.initializers.values()):
            # Shape inference does not look outside a branch for the values of sizes and axes.
            if tensor_of(value).size > 1 and tensor_of(value).dtype.is_floating_point():
                del graph.initializers[str(value.name)]
                value.name = f"{value.name}_{name}"  # Both traces draw on the same numbered names.
                _unify(value, weights.setdefault(_fingerprint(value), value))

    flag = ir.val("use_cache_branch", ir.DataType.BOOL, [1])
    outputs = [ir.Value(name=v.name, type=v.type, shape=v.shape) for v in first.graph.outputs]
    branches = {"then_branch": cached.graph, "else_branch": first.graph}
    merged = ir.Graph(
        [*inputs.values(), flag],
        outputs,
        nodes=[ir.node("If", [flag], branches, outputs=outputs, name="optimum::if")],
        initializers=list(weights.values()),
        opset_imports=cached.opset_imports | first.opset_imports,
        name="merged",
    )
    return ir.Model(merged, ir_version=first.ir_version, producer_name=first.producer_name)


def _match_outputs(first: ir.Graph, cached: ir.Graph) -> None:
    """A cached step computes no cross-attention keys and values, so it returns empty ones."""
    computed = {value.name: value for value in cached.outputs}
    cached.outputs.clear()
    for wanted in first.outputs:
        assert wanted.shape is not None and wanted.dtype is not None
        if (value := computed.get(wanted.name)) is None:
            sizes = [0, *(size if isinstance(size, int) else 1 for size in wanted.shape[1:])]
            empty = ir.tensor(np.empty(sizes, wanted.dtype.numpy()))
            constant = ir.node("Constant", [], {"value": empty}, name=f"{wanted.name}/empty")
            cached.append(constant)
            value = constant.outputs[0]
        value.name, value.type, value.shape = wanted.name, wanted.type, wanted.shape.copy()
        cached.outputs.append(value)


def _unify(value: ir.Value, kept: ir.Value) -> None:
    if value is not kept:
        value.replace_all_uses_with(kept)


def _fingerprint(weight: ir.Value) -> Hashable:
    array = np.ascontiguousarray(values_of(weight))
    return array.dtype, array.shape, hashlib.sha256(array.data).digest()
