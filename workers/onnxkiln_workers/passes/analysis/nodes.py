"""Reading nodes and walking graphs, whatever the opset."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

UNARY = frozenset(
    (
        "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Cos Cosh Elu Erf Exp "
        "Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not "
        "Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh "
        "ThresholdedRelu"
    ).split()
)
COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
BROADCASTING = COMPARISONS | frozenset(
    (
        "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or PRelu "
        "Pow Sub Sum Where Xor"
    ).split()
)
# These change a tensor's shape and leave its elements in the same order.
RESHAPES = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
RANDOM = frozenset(
    (
        "Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform "
        "RandomUniformLike"
    ).split()
)
FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)  # that the fused operators take
INTEGERS = (ir.DataType.INT64, ir.DataType.INT32)
MOE = "com.microsoft.MoE"


class AttentionInputs(NamedTuple):
    key_mask: int | None
    bias: int
    past_key: int


# The operators that attention is fused into, with the positions of their inputs.
ATTENTION = {
    "com.microsoft.MultiHeadAttention": AttentionInputs(4, 5, 6),
    "Attention": AttentionInputs(None, 3, 4),
}


def kind(node: ir.Node | None) -> str:
    """A standard operator's name, `domain.Name` for any other, and "" for no node."""
    if node is None:
        return ""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def made_by(value: ir.Value | None, *kinds: str) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if kind(node) in kinds else None


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def operand(node: ir.Node, index: int | None) -> ir.Value | None:
    return node.inputs[index] if index is not None and index < len(node.inputs) else None


def either_order(node: ir.Node) -> tuple[tuple[ir.Value, ir.Value], ...]:
    """Its two operands, and also the other way round unless that changes the result."""
    first, second = operands(node)
    return ((first, second), (second, first))[: 1 if kind(node) in ("Sub", "Div") else 2]


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def stored(value: ir.Value | None) -> np.ndarray | None:
    """The numbers of a weight that no feed can replace."""
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    return value.const_value.numpy()


def fill(constant_of_shape: ir.Node) -> np.ndarray:
    tensor = attribute(constant_of_shape, "value")
    return np.zeros((), np.float32) if tensor is None else tensor.numpy().reshape(())


def permutation(transpose: ir.Node, rank: int) -> tuple[int, ...]:
    return tuple(attribute(transpose, "perm", range(rank - 1, -1, -1)))


def einsum_labels(product: ir.Node, ranks: Sequence[int]) -> list[tuple[Hashable, ...]] | None:
    """A letter per axis of each input and of the output, for a MatMul or an explicit Einsum.

    The axes that `...` stands for are lettered -1, -2 and so on, from the right.
    """
    equation = attribute(product, "equation", "...mk,...kn->...mn").replace(" ", "")
    *words, result = (word.partition("...") for word in equation.replace("->", ",").split(","))
    if "->" not in equation or len(words) != len(ranks):
        return None
    spare = [rank - len(head + tail) for (head, _, tail), rank in zip(words, ranks, strict=True)]
    counts = [*spare, max(spare) if result[1] else 0]
    spelled = zip((*words, result), counts, strict=True)
    return [(*head, *range(-count, 0), *tail) for (head, _, tail), count in spelled]


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that read the value's elements, and not its shape alone."""
    return [node for node in value.consumers() if kind(node) != "Shape"]


def only_reader(value: ir.Value) -> ir.Node | None:
    found = readers(value)
    return found[0] if len(found) == 1 and not value.is_graph_output() else None


def subgraphs(node: ir.Node) -> Iterator[tuple[str, ir.Graph]]:
    for name, found in node.attributes.items():
        if found.type == ir.AttributeType.GRAPH:
            yield name, found.value
        elif found.type == ir.AttributeType.GRAPHS:
            yield from ((name, graph) for graph in found.value)


def scopes(graph: ir.Graph, branch: str | None = None) -> Iterator[tuple[ir.Graph, str | None]]:
    """The graph and every graph inside it, each with the name that the report gives it."""
    yield graph, branch
    for node in graph:
        for name, inner in subgraphs(node):
            yield from scopes(inner, f"{branch}/{name}" if branch else name)


def located(model: ir.Model) -> Iterator[tuple[ir.Node, str | None]]:
    """Each node with the name of its branch."""
    return ((node, branch) for graph, branch in scopes(model.graph) for node in graph)


def holds(model: ir.Model, *kinds: str) -> bool:
    return any(kind(node) in kinds for node in model.graph.all_nodes())


def label(node: ir.Node) -> str:
    return node.name or node.outputs[0].name or node.op_type


def signature(node: ir.Node) -> Hashable:
    """Equal for two nodes that compute the same function of their inputs."""
    return kind(node), len(node.outputs), tuple(sorted(map(_frozen, node.attributes.values())))


def _frozen(found: ir.Attr) -> tuple[str, str]:
    if found.type == ir.AttributeType.TENSOR:
        return found.name, repr((found.value.dtype, found.value.shape, found.value.tobytes()))
    is_list = isinstance(found.value, list | tuple)
    return found.name, repr(tuple(found.value) if is_list else found.value)
