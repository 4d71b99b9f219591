"""Put QuantizeLinear and DequantizeLinear around each node of a region.

    before                  after
    a = Relu(Conv(x, W))    a' = Q(Conv(DQ(Q(x / s)), DQ(W')))    W' is W * s / t, rounded
    b = Conv(a, V)          b' = Q(Conv(DQ(a'), DQ(V')))          V' is V * t / u
    y = Tanh(b)             y = Tanh(DQ(b') * u)

Q's lowest code is zero where a ReLU was. The graph is standard ONNX; onnxruntime's default session
fuses each DQ, node and Q into an integer kernel, and keeps the channels last between them.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.editing.node_builder import NodeBuilder, building
from onnxkiln_workers.passes.quantize.convolutions.grids import Grid, Grids
from onnxkiln_workers.passes.quantize.convolutions.regions import ceiling, data, regions_of
from onnxkiln_workers.passes.quantize.convolutions.rounding import EncodedKernel
from onnxkiln_workers.passes.quantize.rewrite import switched


def lower(model: ir.Model, kernels: Mapping[ir.Node, EncodedKernel], grids: Grids) -> None:
    regions = regions_of(model.graph, kernels)
    # A graph's output is renamed when it is replaced.
    grid_of = {value: grids[value.name] for value in regions.values}
    with building(model, NodeBuilder) as (builder, *_):
        codes: dict[ir.Value, ir.Value] = {}

        def read(value: ir.Value) -> ir.Value:
            grid = grid_of[value]
            if value not in codes:
                codes[value] = _quantized(builder, _divided(builder, value, grid), grid)
            return _dequantized(builder, codes[value], grid)

        for node in filter(regions.members.__contains__, builder.find()):
            operands, first = [read(value) for value in data(node)], data(node)[0]
            grid = grid_of[result := node.outputs[0]]
            if node in kernels:
                new = _convolved(builder, node, operands[0], kernels[node])
                codes[result] = _quantized(builder, new, grid)
            elif ceiling(node) and _is_rectified(grid_of[first], grid):
                codes[result] = codes[first]
            elif nodes.kind(node) == "Pad":  # The session has no fusion for it.
                zero = builder.constant(grid.zero)
                codes[result] = builder.op("Pad", codes[first], node.inputs[1], zero)
            else:
                codes[result] = _quantized(builder, _linked(builder, node, operands), grid)
        for value in (node.outputs[0] for node in (*regions.convolutions, *regions.links)):
            new = _multiplied(builder, read(value), grid_of[value])
            new.type, new.shape = value.type, value.shape
            builder.replace(value, new)


def lower_switched(
    model: ir.Model, kernels: Mapping[ir.Node, tuple[EncodedKernel, int]], grids: Grids
) -> None:
    """Each convolution is a region by itself, and only in the runs that give its number."""
    around = {node: (grids[data(node)[0].name], grids[node.outputs[0].name]) for node in kernels}

    def alone(node: ir.Node, builder: NodeBuilder) -> ir.Value:
        before, after = around[node]
        x = _quantized(builder, _divided(builder, data(node)[0], before), before)
        y = _convolved(builder, node, _dequantized(builder, x, before), kernels[node][0])
        y = _dequantized(builder, _quantized(builder, y, after), after)
        return _multiplied(builder, y, after)

    with building(model, NodeBuilder) as (builder, *_):
        for node in filter(kernels.__contains__, builder.find("Conv")):
            new = switched(builder, node, partial(alone, node), kernels[node][1])
            new.type, new.shape = node.outputs[0].type, node.outputs[0].shape
            builder.replace(node.outputs[0], new)


def _is_rectified(before: Grid, after: Grid) -> bool:
    return before is after and after.zero == np.iinfo(after.zero.dtype).min


def _linked(builder: NodeBuilder, node: ir.Node, operands: list[ir.Value]) -> ir.Value:
    if ceiling(node):  # Its grid ends at its ceiling.
        return builder.op("Relu", *operands)
    kind = "Add" if nodes.kind(node) == "Sum" else nodes.kind(node)
    return builder.op(kind, *operands, **node.attributes)


def _convolved(builder: NodeBuilder, node: ir.Node, x: ir.Value, kernel: EncodedKernel) -> ir.Value:
    operands = []
    for codes, scales in (kernel.codes, kernel.scales_O), (kernel.bias_O, kernel.bias_scales_O):
        arrays = codes, scales, np.zeros(len(codes), codes.dtype)
        stored = (builder.weight(ir.Tensor(array)) for array in arrays)
        operands.append(builder.op("DequantizeLinear", *stored, axis=0))
    return builder.op("Conv", x, *operands, **node.attributes)


def _divided(builder: NodeBuilder, x: ir.Value, grid: Grid) -> ir.Value:
    return builder.op("Mul", x, builder.constant(1 / grid.divisors))


def _multiplied(builder: NodeBuilder, x: ir.Value, grid: Grid) -> ir.Value:
    return builder.op("Mul", x, builder.constant(grid.divisors))


def _quantized(builder: NodeBuilder, x: ir.Value, grid: Grid) -> ir.Value:
    return builder.op("QuantizeLinear", x, *map(builder.constant, (grid.step, grid.zero)))


def _dequantized(builder: NodeBuilder, x: ir.Value, grid: Grid) -> ir.Value:
    return builder.op("DequantizeLinear", x, *map(builder.constant, (grid.step, grid.zero)))
