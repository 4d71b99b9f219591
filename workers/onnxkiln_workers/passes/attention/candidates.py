"""Find a graph's attention, whether it is fusable, quantized or fused already."""

from collections import deque
from collections.abc import Callable, Iterable

import onnx_ir as ir

from onnxkiln_workers.contract.graphs import AttentionBlock
from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.passes.attention.products import PRODUCTS

SOFTMAXES = ("Softmax", "com.microsoft.QLinearSoftmax")
# By operator in any domain. A product's first matrix is its first input; this is the second's.
_INTEGER_PRODUCTS = {
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat"), 1),
    **dict.fromkeys(("QGemm", "QLinearMatMul"), 3),
}
_PRODUCTS = _INTEGER_PRODUCTS | dict.fromkeys((*PRODUCTS, "Gemm", "FusedMatMul"), 1)
_QUANTIZING = frozenset(
    "DequantizeLinear DynamicQuantizeLinear QLinearAdd QLinearMul QLinearSoftmax QLinearWhere "
    "QuantizeLinear".split()
)
_ON_THE_WAY = (
    nodes.UNARY
    | nodes.BROADCASTING
    | nodes.RESHAPES
    | _QUANTIZING.difference({"QLinearSoftmax"})
    | {*("CastLike Clip Concat Dropout Expand Pad Slice Split Transpose").split()}
)
_KEEP_A_WEIGHT = ("Cast", "DequantizeLinear", "Identity", "QuantizeLinear", "Transpose")
# Far more steps than any block has between a product and its Softmax.
_MAX_STEPS = 24


def already_fused(model: ir.Model) -> list[AttentionBlock]:
    """Attention, MultiHeadAttention, GroupQueryAttention, QAttention and their kin."""
    others = {node for choice in model.graph.all_nodes() for node in _ways(model, choice)[1:]}
    return [
        AttentionBlock(
            name=nodes.label(node),
            branch=branch,
            fused=True,
            operator=nodes.kind(node),
            reason="It was already fused in the input graph.",
            num_heads=(heads := _count(node, "num_heads") or _count(node, "q_num_heads")),
            kv_heads=_count(node, "kv_num_heads") or heads,
        )
        for node, branch in nodes.located(model)
        if _is_fused(model, node) and node not in others
    ]


def _is_fused(model: ir.Model, node: ir.Node) -> bool:
    return node.op_type.endswith("Attention") and node.op_identifier() not in model.functions


def _ways(model: ir.Model, choice: ir.Node) -> list[ir.Node]:
    """The operators of an If that only chooses how to run one block, as by the mask's padding."""
    branches = [branch for _, branch in nodes.subgraphs(choice) if nodes.kind(choice) == "If"]
    inside = [node for branch in branches for node in branch.all_nodes()]
    is_one_block = all(
        sum(_is_fused(model, node) for node in branch) <= 1 for branch in branches
    ) and not any("MatMul" in node.op_type or node.op_type == "Gemm" for node in inside)
    return [node for node in inside if _is_fused(model, node)] if is_one_block else []


def is_attention(facts: Facts, softmax: ir.Node) -> bool:
    """Whether it lies between two products, neither of them with a weight matrix."""
    return all(_path_to_product(facts, softmax, step) for step in (_earlier, _later))


def is_quantized(facts: Facts, softmax: ir.Node) -> bool:
    """Whether its products, or any step between them, round to integers."""
    path = (node for step in (_earlier, _later) for node in _path_to_product(facts, softmax, step))
    return any(node.op_type in (*_QUANTIZING, *_INTEGER_PRODUCTS) for node in path)


def _count(node: ir.Node, name: str) -> int | None:
    found = nodes.attribute(node, name)
    return found if isinstance(found, int) else None


def _earlier(node: ir.Node) -> Iterable[ir.Node | None]:
    return (value.producer() for value in nodes.operands(node) if not _is_scale(value))


def _later(node: ir.Node) -> Iterable[ir.Node | None]:
    return (each for value in node.outputs if not _is_scale(value) for each in value.consumers())


def _is_scale(value: ir.Value) -> bool:
    """A scale or a zero point goes around the product with a weight, into the next layer."""
    return nodes.made_by(value, "DynamicQuantizeLinear") is not None and value.index() != 0


def _path_to_product(
    facts: Facts, start: ir.Node, step: Callable[[ir.Node], Iterable[ir.Node | None]]
) -> list[ir.Node]:
    pending, seen = deque([[start]]), {start}
    while pending:
        path = pending.popleft()
        for near in step(path[-1]):
            if near is None or near in seen:
                continue
            seen.add(near)
            if near.op_type in _PRODUCTS:
                matrices = (nodes.operand(near, i) for i in (0, _PRODUCTS[near.op_type]))
                if not any(value and _is_weight_matrix(facts, value) for value in matrices):
                    return [*path, near]
            elif near.op_type in _ON_THE_WAY and len(path) <= _MAX_STEPS:
                pending.append([*path, near])
    return []


def _is_weight_matrix(facts: Facts, value: ir.Value) -> bool:
    if facts.rank(value) > 2:
        return False
    while (node := value.producer()) and node.op_type in _KEEP_A_WEIGHT:
        value = nodes.operands(node)[0]
    return value.is_initializer() or facts.of(value).tensor is not None
