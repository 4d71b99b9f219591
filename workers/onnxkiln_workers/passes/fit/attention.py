"""Write MultiHeadAttention out in standard operators.

    before                               after
    MultiHeadAttention(q, k, v, bias)    Softmax((q * scale) . k + bias) . v

Blocks are fused first even for a target without that operator: the token passes read the fused
form, and every spelling comes out as the one that runtimes fuse by themselves.
"""

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.analysis.facts import Facts, facts_of
from onnxkiln_workers.passes.editing.builder import Builder, editing

MULTI_HEAD = "com.microsoft.MultiHeadAttention"
_BIAS, _PAST_KEY, _INPUTS = 5, 6, 8


def write_out_attention(model: ir.Model) -> None:
    if not nodes.holds(model, MULTI_HEAD):
        return
    facts = facts_of(model).assuming_equal_dims()
    with editing(facts) as builders:
        for builder in builders:
            for node in builder.find(MULTI_HEAD):
                if _is_plain(facts, node):
                    _write_out(builder, node)


def _is_plain(facts: Facts, node: ir.Node) -> bool:
    """As the fusion writes it for such a target: any mask is a bias."""
    if any((*node.inputs[3:_BIAS], *node.inputs[_INPUTS:])) or len(node.outputs) > 3:
        return False
    shapes = [facts.shape(nodes.operand(node, index)) for index in range(3)]
    are_known = all(shape and len(shape) < 5 and isinstance(shape[-1], int) for shape in shapes)
    return are_known and not nodes.attribute(node, "unidirectional")


def _write_out(builder: Builder, node: ir.Node) -> None:
    facts, heads = builder.facts, nodes.attribute(node, "num_heads")

    def channels(x: ir.Value | None) -> int:
        width = (facts.shape(x) or ())[-1]
        assert isinstance(width, int)
        return width if facts.rank(x) == 4 else width // heads

    def by_head(index: int, past: ir.Value | None = None) -> ir.Value:
        x = nodes.operands(node)[index]
        if facts.rank(x) == 3:
            apart = builder.op("Reshape", x, builder.ints(0, 0, heads, channels(x)))
            x = builder.op("Transpose", apart, perm=[0, 2, 1, 3])
        return x if past is None else builder.op("Concat", past, x, axis=2)

    query = by_head(0)
    key, value = (by_head(1 + n, nodes.operand(node, _PAST_KEY + n)) for n in (0, 1))
    if (scale := nodes.attribute(node, "scale") or channels(node.inputs[0]) ** -0.5) != 1:
        query = builder.op("Mul", query, builder.constant(scale, facts.dtype(query)))
    scores = builder.op("MatMul", query, builder.op("Transpose", key, perm=[0, 1, 3, 2]))
    if (bias := nodes.operand(node, _BIAS)) is not None:
        scores = builder.op("Add", scores, bias)
    mixed = builder.op("MatMul", builder.op("Softmax", scores, axis=3), value)
    by_token = builder.op("Transpose", mixed, perm=[0, 2, 1, 3])
    result = builder.op("Reshape", by_token, builder.ints(0, 0, heads * channels(node.inputs[2])))
    for old, new in zip(node.outputs, (result, key, value), strict=False):
        builder.replace(old, new)
