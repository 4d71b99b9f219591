"""Keep rows and tokens the first two axes, where a model only moves them away and back.

    before                                              after
    Split(Transpose(qkv)) -> Transpose -> rotary        Split(qkv) -> rotary
      -> Transpose -> attention -> Transpose              -> attention
    Reshape(Gemm(Reshape(x), W, b))                     MatMul(x, W) + b

The same elements meet as before. Only tensors in this layout can be packed.
"""

from collections.abc import Collection

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import dims, layout, nodes
from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.passes.analysis.layout import Layout, View
from onnxkiln_workers.passes.editing.builder import Builder, editing
from onnxkiln_workers.passes.tokens.masked import PaddingMask


def put_tokens_first(padding: PaddingMask, blocks: Collection[ir.Node]) -> int:
    """The number of nodes that were rewritten."""
    changes = 0
    with editing(padding.facts.certain) as (builder, *_):
        tokens = {v for node in builder.graph for v in node.outputs if padding.has_tokens(v)}
        for node in builder.find():
            if node in blocks:
                changes += _attend_on_tokens(builder, node)
            elif nodes.kind(node) == "Split":
                changes += _split_first(builder, node, tokens)
            elif node.outputs[0] in tokens and nodes.kind(node) in (*nodes.RESHAPES, "Transpose"):
                changes += _drop_detour(builder, node) or _multiply_unflattened(builder, node)
    return changes


def _split_first(builder: Builder, split: ir.Node, tokens: Collection[ir.Value]) -> bool:
    turn = nodes.made_by(split.inputs[0], "Transpose")
    if turn is None or (source := nodes.operands(turn)[0]) not in tokens:
        return False
    perm = nodes.permutation(turn, builder.facts.rank(source))
    axis = perm[nodes.attribute(split, "axis", 0)]
    if axis < 2 or nodes.only_reader(turn.outputs[0]) is not split:
        return False
    attributes = {**split.attributes, "axis": axis}
    parts = builder.node("Split", [source, *split.inputs[1:]], len(split.outputs), **attributes)
    for old, part in zip(split.outputs, parts, strict=True):
        builder.replace(old, builder.op("Transpose", part, perm=perm))
    return True


def _attend_on_tokens(builder: Builder, block: ir.Node) -> bool:
    """Give it (rows, tokens, width) for each operand whose heads were only moved ahead."""
    facts, operands = builder.facts, nodes.operands(block)[:3]
    sources: dict[int, tuple[View, Layout]] = {}
    for index, value in enumerate(operands):
        shape = facts.shape(value) or ()
        if len(shape) == 4 and dims.static(shape[1::2]):
            rows, heads, tokens, channels = axes = layout.fresh(shape)
            wanted: Layout = rows, tokens, heads + channels
            if source := _source_like(facts, View(value, axes), wanted):
                sources[index] = source, wanted
    if not sources or any(facts.rank(v) != 3 for n, v in enumerate(operands) if n not in sources):
        return False
    inputs, attributes = list(block.inputs), dict[str, object](block.attributes)
    for index, (source, wanted) in sources.items():
        inputs[index] = builder.arrange(source, wanted)
    if facts.rank(block.outputs[0]) == 3:
        builder.replace(block.outputs[0], builder.op(nodes.kind(block), *inputs, **attributes))
        return True
    query, key, _ = (facts.shape(value) or () for value in operands)
    attributes |= {"q_num_heads": query[1], "kv_num_heads": key[1]}
    rows, heads, tokens, channels = axes = layout.fresh(facts.shape(block.outputs[0]) or ())
    result = builder.op(nodes.kind(block), *inputs, **attributes)
    builder.replace(
        block.outputs[0], builder.arrange(View(result, (rows, tokens, heads + channels)), axes)
    )
    return True


def _drop_detour(builder: Builder, move: ir.Node) -> bool:
    facts, result = builder.facts, move.outputs[0]
    shape = facts.shape(result)
    if not shape or dims.static(shape[2:]) is None:
        return False
    axes = layout.fresh(shape)
    source = _source_like(facts, View(result, axes), axes)
    if source is None or source.value is move.inputs[0]:
        return False
    builder.replace(result, builder.arrange(source, axes))
    return True


def _source_like(facts: Facts, view: View | None, wanted: Layout) -> View | None:
    """The nearest earlier tensor that has these elements, in this order and by row and token."""
    while view and (view := layout.before(facts, view)):
        is_in_order = layout.order(view.layout) == layout.order(wanted)
        if is_in_order and layout.same(view.layout[:2], wanted[:2]):
            return view
    return None


def _multiply_unflattened(builder: Builder, unfold: ir.Node) -> bool:
    facts, gemm = builder.facts, nodes.made_by(unfold.inputs[0], "Gemm")
    fold = gemm and nodes.made_by(gemm.inputs[0], *nodes.RESHAPES)
    if not gemm or not fold or nodes.only_reader(gemm.outputs[0]) is not unfold:
        return False
    plain = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}
    if any(nodes.attribute(gemm, name, usual) != usual for name, usual in plain.items()):
        return False
    x, (_, weight, *bias) = nodes.operands(fold)[0], nodes.operands(gemm)
    before, matrix, after = (facts.shape(v) or () for v in (x, weight, unfold.outputs[0]))
    if (*before[2:], *after[2:]) != matrix or len(before) != 3 or before[:2] != after[:2]:
        return False
    if any(facts.rank(each) != 1 for each in bias):
        return False
    product = builder.op("MatMul", x, weight)
    builder.replace(unfold.outputs[0], builder.op("Add", product, *bias) if bias else product)
    return True
