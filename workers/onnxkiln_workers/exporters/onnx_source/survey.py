"""What the producer needs to know of a graph, so that its weights need not stay in memory."""

from dataclasses import dataclass

import onnx_ir as ir

from onnxkiln_workers.exporters.bundle.manifest import Input
from onnxkiln_workers.exporters.onnx_source.input_roles import (
    all_nodes,
    extents_of,
    fixed_sizes_of,
    inputs_of,
)
from onnxkiln_workers.pipeline.runtime.random_operators import draws_random

_HALF = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16}
_QUANTIZING = {
    *("QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"),
    "QAttention",
}
_INT8_ACCURACY_LEVEL = 4


@dataclass(frozen=True)
class Survey:
    inputs: tuple[Input, ...]
    outputs: dict[str, tuple[int | None, ...]]  # with their fixed sizes
    # Sizes to try where an axis is declared free, though only some work.
    extents: list[int]  # of images and sounds
    fixed_sizes: list[int]  # of any axis
    operators: frozenset[str]
    parameters: int
    draws_random: bool
    is_half: bool
    # Whether it rounds what it computes to integers; quantized weights alone change no rounding.
    is_quantized: bool


def survey_of(model: ir.Model) -> Survey:
    inputs, nodes = inputs_of(model), all_nodes(model)
    weights = [value for graph in model.graphs() for value in graph.initializers.values()]
    return Survey(
        inputs,
        {
            str(value.name): tuple(n if isinstance(n, int) else None for n in value.shape or ())
            for value in model.graph.outputs
        },
        extents_of(model, inputs),
        fixed_sizes_of(model),
        frozenset(node.op_type for node in nodes),
        sum(weight.const_value.size for weight in weights if weight.const_value is not None),
        draws_random(model),
        any(v.dtype in _HALF for v in (*model.graph.inputs, *model.graph.outputs, *weights)),
        any(map(_quantizes, nodes)),
    )


def _quantizes(node: ir.Node) -> bool:
    if node.op_type == "MatMulNBits":
        return node.attributes.get_int("accuracy_level") == _INT8_ACCURACY_LEVEL
    return node.op_type in _QUANTIZING
