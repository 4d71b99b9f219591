"""Tell a Softmax that is attention, fusable or not, from one that is something else."""

from collections import deque
from collections.abc import Callable, Iterable

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.passes.attention.products import PRODUCTS

_ON_THE_WAY = (
    nodes.UNARY
    | nodes.BROADCASTING
    | nodes.RESHAPES
    | {*("CastLike Clip Concat Dropout Expand Pad Slice Split Transpose").split()}
)
# Far more steps than any block has between a product and its Softmax.
_MAX_STEPS = 24


def is_attention(facts: Facts, softmax: ir.Node) -> bool:
    """Whether it lies between two products, neither of them with a weight matrix."""

    def earlier(node: ir.Node) -> Iterable[ir.Node | None]:
        return (value.producer() for value in nodes.operands(node))

    def later(node: ir.Node) -> Iterable[ir.Node | None]:
        return (reader for value in node.outputs for reader in value.consumers())

    return all(_reaches_product(facts, softmax, step) for step in (earlier, later))


def _reaches_product(
    facts: Facts, start: ir.Node, step: Callable[[ir.Node], Iterable[ir.Node | None]]
) -> bool:
    pending, seen = deque([(start, 0)]), {start}
    while pending:
        node, distance = pending.popleft()
        for near in step(node):
            if near is None or near in seen:
                continue
            seen.add(near)
            if nodes.kind(near) in (*PRODUCTS, "Gemm", "com.microsoft.FusedMatMul"):
                if not any(_is_weight_matrix(facts, value) for value in nodes.operands(near)[:2]):
                    return True
            elif nodes.kind(near) in _ON_THE_WAY and distance < _MAX_STEPS:
                pending.append((near, distance + 1))
    return False


def _is_weight_matrix(facts: Facts, value: ir.Value) -> bool:
    if facts.rank(value) > 2:
        return False
    while node := nodes.made_by(value, "Cast", "DequantizeLinear", "Identity", "Transpose"):
        value = nodes.operands(node)[0]
    return value.is_initializer() or facts.of(value).tensor is not None
