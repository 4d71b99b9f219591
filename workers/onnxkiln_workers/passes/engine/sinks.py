"""Read a block with attention sinks, whose cache grows outside the fused operator.

    present = Concat(past, new)
    Attention(q, Concat(present, zeros), Concat(present, zeros), Concat(mask, sinks))

A last key and value of zeros, with a bias for each head, is what GroupQueryAttention calls a sink.
"""

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.engine.decoder import CallFacts
from onnxkiln_workers.passes.engine.formulas import is_all

_HEADS_FIRST = (0, 2, 1, 3)


def behind_sinks(facts: CallFacts, attention: ir.Node) -> tuple[list[ir.Value], ...] | None:
    """As an operator with a cache has them: query, key, value and pasts; result and presents."""
    query, *longer = nodes.operands(attention)[:3]
    layers = []
    for value in longer:
        present, zeros = _halves(value)
        past, added = _halves(present)
        if present is None or zeros is None or past is None or added is None:
            return None
        if (facts.shape(zeros) or ())[2:3] != (1,) or not is_all(facts, zeros, 0):
            return None
        layers.append((past, added, present))
    pasts, new, presents = map(list, zip(*layers, strict=True))
    operands = [flat for value in (query, *new) if (flat := _before_heads(facts, value))]
    result = _after_heads(facts, attention.outputs[0])
    if len(operands) < 3 or result is None:
        return None
    return operands, pasts, [result, *presents]


def _halves(value: ir.Value | None) -> tuple[ir.Value | None, ...]:
    node = nodes.made_by(value, "Concat")
    if node is None or len(node.inputs) != 2 or nodes.attribute(node, "axis") not in (2, -2):
        return None, None
    return tuple(node.inputs)


def _before_heads(facts: CallFacts, value: ir.Value) -> ir.Value | None:
    swap = nodes.made_by(value, "Transpose")
    split = swap and nodes.made_by(swap.inputs[0], "Reshape")
    return split.inputs[0] if swap and split and _moves_heads(facts, swap, split) else None


def _after_heads(facts: CallFacts, value: ir.Value) -> ir.Value | None:
    swap = nodes.only_reader(value)
    join = swap and nodes.only_reader(swap.outputs[0])
    return join.outputs[0] if swap and join and _moves_heads(facts, swap, join) else None


def _moves_heads(facts: CallFacts, swap: ir.Node, reshape: ir.Node) -> bool:
    if (nodes.kind(swap), nodes.kind(reshape)) != ("Transpose", "Reshape"):
        return False
    shapes = [facts.shape(value) or () for value in (reshape.inputs[0], reshape.outputs[0])]
    keeps_tokens = all(shape[:2] == (facts.rows, facts.tokens) for shape in shapes)
    is_split = sorted(map(len, shapes)) == [3, 4]
    return keeps_tokens and is_split and nodes.permutation(swap, 4) == _HEADS_FIRST
