"""Find the convolutions' kernels, and say which of them gain from 8 bits."""

from collections import defaultdict
from dataclasses import dataclass
from math import prod

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.quantize.convolutions.regions import (
    channel_shapes,
    constant,
    regions_of,
)
from onnxkiln_workers.passes.quantize.weights import MIN_CHANNELS
from onnxkiln_workers.targets import Target

# A value that enters or leaves 8 bits costs about what this many integer products save. With 64,
# MobileNetV3 had 39 convolutions lowered and was no faster.
_LEAST_PRODUCTS_AN_EDGE = 256
# Of a graph's work. Below it there is little to gain, and yet every later layer reads the error.
_LEAST_SHARE = 0.1
# Its result must be rounded before its activation function has dropped the large negative values.
# wav2vec2's front end then ran 1.8 times as fast, but its features were off by half their size.
_LONE = "It stands alone between float operators, where a fixed range is too coarse."
_SCALE_FOR_EACH_OUTPUT = 13  # the first opset with it
_POSITIONS_POOLED = 49  # by a global pool, as a guess: it depends on the input's size


@dataclass(frozen=True)
class Kernel:
    node: ir.Node
    value: ir.Value
    positions: float  # at which it is applied, for each one of the graph's input
    work: float  # its products there
    obstacle: str | None  # why it has to stay as it is


def find_kernels(model: ir.Model, target: Target) -> list[Kernel]:
    """Those of the main graph."""
    graph = model.graph
    stored = {
        node: kernel
        for node in graph
        if nodes.kind(node) == "Conv" and _is_weight(kernel := nodes.operands(node)[1])
    }
    if not stored:
        return []
    positions = positions_of(graph)
    work = {node: _work(node, positions) for node in graph}
    obstacles = {node: _obstacle(node, model.opset_imports[""], target) for node in stored}
    regions = regions_of(graph, [node for node in stored if obstacles[node] is None])
    shapes = channel_shapes(graph)
    for values in regions.connected():
        own = [node for node in regions.convolutions if node.outputs[0] in values]
        edges = sum(shapes[v][0] * positions[v] for v in values if regions.is_edge(v))
        if sum(work[node] for node in own) < _LEAST_PRODUCTS_AN_EDGE * edges:
            obstacles |= dict.fromkeys(own, "Rounding its input and output costs what it saves.")
        elif len(own) == 1:
            obstacles[own[0]] = _LONE
    free = [node for node in stored if obstacles[node] is None]
    if sum(work[node] for node in free) < _LEAST_SHARE * sum(work.values()):
        obstacles |= dict.fromkeys(free, "Convolutions are too little of the work to gain from it.")
    return [
        Kernel(node, value, positions[node.outputs[0]], work[node], obstacles[node])
        for node, value in stored.items()
    ]


def positions_of(graph: ir.Graph) -> dict[ir.Value, float]:
    """Roughly, each value's pixels or frames for each one of the input's, told from the strides."""
    positions: dict[ir.Value, float] = defaultdict(lambda: 1.0)
    for node in graph:
        kind, known = nodes.kind(node), [positions[v] for v in node.inputs if v in positions]
        if kind == "Shape" or not (known or kind == "Conv"):
            continue
        stride = prod(nodes.attribute(node, "strides", ()))
        if _pools_all(node):
            stride = _POSITIONS_POOLED
        share = max(known, default=1.0) * (stride if kind == "ConvTranspose" else 1 / stride)
        positions |= dict.fromkeys(node.outputs, share)
    return positions


def _pools_all(node: ir.Node) -> bool:
    if nodes.kind(node) != "ReduceMean":
        return nodes.kind(node) == "GlobalAveragePool"
    return np.size(nodes.attribute(node, "axes", constant(nodes.operand(node, 1)))) > 1


def _work(node: ir.Node, positions: dict[ir.Value, float]) -> float:
    if nodes.kind(node) not in ("Conv", "ConvTranspose", "MatMul", "Gemm"):
        return 0
    tensor = nodes.operands(node)[1].const_value
    return 0 if tensor is None else tensor.size * positions[node.outputs[0]]


def _is_weight(value: ir.Value) -> bool:
    tensor = value.const_value
    return value.is_initializer() and tensor is not None and tensor.dtype == ir.DataType.FLOAT


def _obstacle(node: ir.Node, opset: int, target: Target) -> str | None:
    kernel = nodes.operands(node)[1]
    assert kernel.const_value is not None
    shape, bias = kernel.const_value.shape.numpy(), nodes.operand(node, 2)
    if not target.quantizes_convolutions:
        return f"{target.name} has no kernel for a quantized convolution."
    if opset < _SCALE_FOR_EACH_OUTPUT:
        return f"A scale for each output needs opset {_SCALE_FOR_EACH_OUTPUT}."
    if kernel.is_graph_input() or kernel.is_graph_output():
        return "It is an input or output of the graph."
    if len(kernel.uses()) > 1:
        return "Several nodes share it, each with inputs of another range."
    if bias is not None and constant(bias) is None:
        return "Its bias is not a constant."
    if shape[0] < MIN_CHANNELS or prod(shape[1:]) == 1:
        return "It is too small to gain from it."
    return None
