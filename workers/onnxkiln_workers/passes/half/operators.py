"""What the conversion knows of operators: which take fp16, and what each does to magnitudes."""

from collections.abc import Iterable, Sequence

import onnx
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.targets import Target

# Their outputs hold only elements of their inputs.
MOVING = nodes.RESHAPES | frozenset(
    (
        "Cast Concat Expand Gather GatherElements GatherND Identity If Pad ScatterElements "
        "ScatterND Slice Split Tile Transpose Trilu Where"
    ).split()
)
PRODUCTS = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"})
# They read a weight's codes, and compute in the type of its scales.
QUANTIZED = frozenset({"com.microsoft.GatherBlockQuantized", "com.microsoft.MatMulNBits"})
BIAS_OF = {kind: inputs.bias for kind, inputs in nodes.ATTENTION.items()}
# An attribute fixes the output's type, or a sequence or a body would have to change type too.
_FIXED = nodes.RANDOM | frozenset(
    (
        "Constant ConstantOfShape DequantizeLinear EyeLike If Loop Optional QuantizeLinear Scan "
        "SequenceConstruct SequenceInsert SplitToSequence"
    ).split()
)


def floats(facts: Facts, values: Iterable[ir.Value | None]) -> list[ir.Value]:
    return [v for v in values if v is not None and facts.dtype(v) == ir.DataType.FLOAT]


def sources(facts: Facts, node: ir.Node) -> list[ir.Value]:
    """The fp32 values that the node's results are made from."""
    if nodes.kind(node) == "If":
        return floats(facts, [v for _, branch in nodes.subgraphs(node) for v in branch.outputs])
    return [] if nodes.kind(node) in ("Shape", "Size") else floats(facts, nodes.operands(node))


def takes_half(facts: Facts, node: ir.Node, target: Target) -> bool:
    kind = nodes.kind(node)
    if any(facts.dtype(v) is None for v in (*nodes.operands(node), *node.outputs) if v.name):
        return False
    if kind in BIAS_OF or kind in QUANTIZED or kind == nodes.MOE:
        return True
    if node.domain or kind in _FIXED or not onnx.defs.has(kind, facts.opset):
        return False
    if kind in target.without_fp16:
        return False
    schema = onnx.defs.get_schema(kind, facts.opset)
    results = [i for i, value in enumerate(node.outputs) if floats(facts, [value])]
    return bool(half_inputs(facts, node)) and all(_may_be_half(schema.outputs, i) for i in results)


def half_inputs(facts: Facts, node: ir.Node) -> list[int]:
    """The inputs that are fp16 when the node is."""
    found = [i for i, value in enumerate(node.inputs) if floats(facts, [value])]
    if node.domain:  # onnxruntime's own, which ONNX has no schema for
        return found
    if node.op_type == "Resize":  # the others are coordinates
        return [index for index in found if index == 0]
    schema = onnx.defs.get_schema(node.op_type, facts.opset)
    return [index for index in found if _may_be_half(schema.inputs, index)]


def _may_be_half(parameters: Sequence[onnx.defs.OpSchema.FormalParameter], index: int) -> bool:
    return "tensor(float16)" in parameters[min(index, len(parameters) - 1)].types
