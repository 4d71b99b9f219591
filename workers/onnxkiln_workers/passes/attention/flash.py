"""Reach Flash attention, which takes no bias, in the calls whose bias it can do without.

    before                     after
    Attention(Q, K, V, bias)   If(the bias hides the last keys of each query, and no others)
                                 then Attention(Q, K, V), causal or with each row's key length
                                 else Attention(Q, K, V, bias)

The guard compares the bias itself with the mask that the first branch applies, once for all the
layers that share it. So any other mask stays right, such as left padding or a full window, and
what the graph says of the bias only decides which form is worth trying.

MultiHeadAttention takes key lengths too, but its TensorRT kernel lets padded queries attend to the
padding, and a model may read those positions.
"""

from dataclasses import replace
from typing import Any, Literal

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import dims, nodes
from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.passes.attention.mask import classify_mask
from onnxkiln_workers.passes.editing import opset
from onnxkiln_workers.passes.editing.builder import Builder, editing
from onnxkiln_workers.targets import Target

Form = Literal["causal", "key lengths", "no mask"]

# The first opset in which Attention takes key lengths. It only widens other operators' types.
KEY_LENGTHS_OPSET = 24
_HALF, _INTEGER = ir.DataType.FLOAT16, ir.DataType.INT64


def add_flash_paths(model: ir.Model, target: Target, hidden: float) -> None:
    """To the fp16 blocks. A bias at or below `hidden` hides its key from any score of theirs."""
    if not nodes.holds(model, *nodes.ATTENTION):
        return
    facts = Facts(model)
    likely = facts.assuming_equal_dims()
    wider = replace(target, max_opset=KEY_LENGTHS_OPSET)
    has_lengths = not opset.obstacle(facts, wider, KEY_LENGTHS_OPSET)
    with editing(facts) as builders:
        for builder in builders:
            for block in builder.find(*nodes.ATTENTION):
                if _suits_the_kernel(facts, block, target):
                    form = _likely_form(likely, block, hidden, has_lengths)
                    if form is not None:
                        _guard(builder, block, form, hidden)


def _inputs(block: ir.Node) -> nodes.AttentionInputs:
    return nodes.ATTENTION[nodes.kind(block)]


def _suits_the_kernel(facts: Facts, block: ir.Node, target: Target) -> bool:
    """Also that a bias is all that masks it, and that it does no more than attend and append."""
    at = _inputs(block)
    given = {index for index, value in enumerate(block.inputs) if value is not None}
    if given - {at.past_key, at.past_key + 1} != {0, 1, 2, at.bias} or len(block.outputs) > 3:
        return False
    if nodes.attribute(block, "is_causal") or nodes.attribute(block, "unidirectional"):
        return False
    query, key, value, bias = (facts.shape(each) or () for each in nodes.operands(block)[:4])
    if not {len(query), len(key)} <= {3, 4} or key[-1:] != value[-1:] or len(bias) != 4:
        return False
    heads = nodes.attribute(block, "kv_num_heads") or nodes.attribute(block, "num_heads")
    size = key[-1] if len(key) == 4 else dims.exact_quotient(key[-1], heads)
    is_aligned = isinstance(size, int) and size % target.head_alignment == 0
    return is_aligned and facts.dtype(block.inputs[0]) == _HALF


def _likely_form(facts: Facts, block: ir.Node, hidden: float, has_lengths: bool) -> Form | None:
    query, key = (facts.certain.shape(each) or () for each in block.inputs[:2])
    bias, past = nodes.operands(block)[3], nodes.operand(block, _inputs(block).past_key)
    scores, has_one_key_each = facts.shape(bias) or (), query[-2] == key[-2]
    if (mask := classify_mask(facts, bias, scores)) is None:
        may_be_a_window = scores[1] == 1 and (past is not None or not has_one_key_each)
        if not may_be_a_window:
            return None
    elif max(mask.hidden, default=hidden) > hidden:
        return None
    if mask is None or mask.causal:
        # Otherwise the kernels differ in how they align it; but a single step hides nothing.
        return "causal" if has_one_key_each else "no mask"
    is_stateless = past is None and len(block.outputs) == 1
    return "key lengths" if has_lengths and is_stateless and len(query) == len(key) else "no mask"


def _guard(builder: Builder, block: ir.Node, form: Form, hidden: float) -> None:
    at, kind = _inputs(block), nodes.kind(block)
    query, key, _, bias, *_ = nodes.operands(block)
    inputs = [None if index == at.bias else value for index, value in enumerate(block.inputs)]
    attributes: dict[str, Any] = {name: each.value for name, each in block.attributes.items()}
    masked = _branch(block, "masked", kind, list(block.inputs), attributes)
    if form == "key lengths":  # First, as it decides how the guard's nodes are written.
        opset.raise_to(builder.facts, KEY_LENGTHS_OPSET)
    seen = _keys_seen(builder, query, bias, form)
    if form == "causal":
        attributes["unidirectional" if block.domain else "is_causal"] = 1
    elif form == "key lengths":
        if block.domain:
            heads, scale = attributes["num_heads"], attributes.get("scale")
            kind, attributes = "Attention", {"q_num_heads": heads, "kv_num_heads": heads}
            attributes |= {"scale": scale} if scale else {}
        lengths = builder.op("Reshape", seen, builder.ints(-1))
        lengths = builder.op("Expand", lengths, builder.size(key, 0).value)
        inputs = [*inputs[:3], None, None, None, lengths]
    results = builder.node(
        "If",
        [_hides_the_rest(builder, bias, seen, hidden)],
        outputs=len(block.outputs),
        then_branch=_branch(block, form, kind, inputs, attributes),
        else_branch=masked,
    )
    for old, new in zip(block.outputs, results, strict=True):
        new.type, new.shape = old.type, old.shape  # The session fuses later nodes by them.
        builder.replace(old, new)


def _keys_seen(builder: Builder, query: ir.Value, bias: ir.Value, form: Form) -> ir.Value:
    """How many of the first keys each query sees in that form. It broadcasts against the bias."""
    one, keys = builder.constant(1, _INTEGER), _keys(builder, bias)
    if form == "no mask":
        return keys
    if form == "causal":
        end = builder.op("Add", keys, one)
        tokens = builder.op("Squeeze", builder.size(query, -2).value)
        counts = builder.op("Range", builder.op("Sub", end, tokens), end, one)
        return builder.op("Reshape", counts, builder.ints(-1, 1))
    first = builder.op("Slice", bias, builder.ints(0, 0), builder.ints(1, 1), builder.ints(1, 2))
    visible = builder.op("Equal", first, builder.constant(0, _HALF))
    counts = builder.op("ReduceSum", builder.op("Cast", visible, to=int(_INTEGER)), builder.ints(3))
    # A row without a key then fails the guard: the kernel would give zeros, and not the mean.
    return builder.op("Max", counts, one)


def _hides_the_rest(builder: Builder, bias: ir.Value, seen: ir.Value, hidden: float) -> ir.Value:
    """Whether the bias is 0 at the keys that are seen, and hides all others."""
    start, step = (builder.constant(number, _INTEGER) for number in (0, 1))
    zero, floor = (builder.constant(number, _HALF) for number in (0, hidden))
    keys = builder.op("Range", start, _keys(builder, bias), step)
    expected = builder.op("Where", builder.op("Less", keys, seen), zero, floor)
    misses = builder.op("Abs", builder.op("Sub", builder.op("Max", bias, floor), expected))
    return builder.op("Equal", builder.op("ReduceSum", misses, keepdims=0), zero)


def _keys(builder: Builder, bias: ir.Value) -> ir.Value:
    return builder.op("Gather", builder.op("Shape", bias), builder.constant(3, _INTEGER))


def _branch(
    block: ir.Node, word: str, kind: str, inputs: list[ir.Value | None], attributes: dict[str, Any]
) -> ir.Graph:
    """One node, with the block's outputs."""
    while inputs[-1] is None:
        inputs.pop()
    domain, _, op_type = kind.rpartition(".")
    name = f"{nodes.label(block)}/{word}"
    outputs = [ir.val(f"{name}/{index}", _HALF) for index in range(len(block.outputs))]
    node = ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs, name=name)
    return ir.Graph([], outputs, nodes=[node], name=name)
