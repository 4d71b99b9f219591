"""Scores that are NaN or infinite: writing over one hides it, and adding a bias does not.

A fused operator adds. So a block that overwrites is fused only if its scores are finite wherever
its values are, or if the keys that it hides, or the queries that a NaN guard would silence, can be
made zeros first.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import layout, nodes
from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.passes.analysis.layout import View
from onnxkiln_workers.passes.attention.block import Block, Refusal
from onnxkiln_workers.passes.attention.masking import place
from onnxkiln_workers.passes.editing.builder import Builder

# How far back an operand is followed: past its projection, its norm and its rotation.
_MAX_DEPTH = 32
_ANY, _NEVER_NEGATIVE, _POSITIVE = -1, 0, 1
# The operators that can make NaN or infinity of finite numbers: the operand at fault, and what
# must be known of it to rule that out.
_PARTIAL = {
    "Div": (1, _POSITIVE),
    "Log": (0, _POSITIVE),
    "Reciprocal": (0, _POSITIVE),
    "Sqrt": (0, _NEVER_NEGATIVE),
    **dict.fromkeys("Acos Acosh Asin Atanh Cosh Exp Sinh".split(), (0, _POSITIVE + 1)),
}
_KEEPS_SIGN = nodes.RESHAPES | {
    *"Cast Expand Identity Reciprocal ReduceMax ReduceMean ReduceSum Sqrt Transpose".split()
}


def with_finite_scores(builder: Builder, block: Block) -> tuple[Block, ir.Value | None]:
    """The block, with zeros for its hidden keys or undefined queries where needed; or a `Refusal`.

    With such queries comes a factor for the result, as (batch, heads, tokens, 1).
    """
    writes = [edit for edit in block.edits if edit.kind in ("keep", "hide")]
    if not writes and not block.nan_guard:
        return block, None
    # What is undefined there makes the values so too, and no weight of 0 hides that. A Where may.
    shared = _ancestors(block.value.value, set(), ends=("IsNaN", "Shape", "Where"))
    of_query, of_key = (_ancestors(view.value, shared) for view in (block.query, block.key))
    query_cause, key_cause = (_cause(builder.facts, each) for each in (of_query, of_key))
    axes = (block.batch, block.kv_heads, block.keys, block.channels)
    operands = [edit.operand for edit in writes if edit.operand and edit.operand.layout]
    hides_whole_keys = 0 < len(operands) == len(writes) and all(
        {*layout.order(each.layout or ())} <= {*layout.order(axes)} for each in operands
    )
    is_linear = block.softcap is None and all(e.kind in ("add", "scale") for e in block.edits)
    if query_cause and not key_cause and is_linear and not block.sink:
        return _with_finite_queries(builder, block)
    if cause := query_cause or (key_cause if block.nan_guard or not hides_whole_keys else None):
        raise Refusal(
            f"After its {cause}, a score can be NaN or infinite. The block writes over those that "
            "it hides, and a fused operator would only add to them."
        )
    is_fed = not block.cache and any(
        value.is_graph_input() and builder.facts.dtype(value) in nodes.FLOATS for value in of_key
    )
    if not hides_whole_keys or not (key_cause or is_fed):
        return block, None
    key, zero = builder.spread(block.key, axes), builder.constant(0, block.dtype)
    for edit, operand in zip(writes, operands, strict=True):
        choices = (key, zero) if edit.kind == "keep" else (zero, key)
        key = builder.op("Where", place(builder, operand, axes), *choices)
    return replace(block, key=View(key, axes), cache=None), None


def _with_finite_queries(builder: Builder, block: Block) -> tuple[Block, ir.Value]:
    """No score of an undefined query is finite, so its Softmax is NaN and the guard gives zeros."""
    axes = (block.batch, block.tokens, block.heads, block.channels)
    query, zero = builder.spread(block.query, axes), builder.constant(0, block.dtype)
    zero_or_nan = builder.reduce_last_axis("ReduceMean", builder.op("Mul", query, zero))
    is_finite = builder.op("Not", builder.op("IsNaN", zero_or_nan))
    finite = View(builder.op("Where", is_finite, query, zero), axes)
    factor = builder.op("Transpose", builder.cast(is_finite, block.dtype), perm=[0, 2, 1, 3])
    return replace(block, query=finite), factor


def _ancestors(
    value: ir.Value, stop: set[ir.Value], ends: tuple[str, ...] = ("Shape",)
) -> set[ir.Value]:
    found: set[ir.Value] = set()
    level = {value} - stop
    for _ in range(_MAX_DEPTH):
        found |= level
        makers = (node for each in level if (node := each.producer()))
        earlier = (
            v for node in makers if nodes.kind(node) not in ends for v in nodes.operands(node)
        )
        level = set(earlier) - found - stop
    return found


def _cause(facts: Facts, values: set[ir.Value]) -> str | None:
    makers = (node for value in values if (node := value.producer()))
    return min((node.op_type for node in makers if _may_be_undefined(facts, node)), default=None)


def _may_be_undefined(facts: Facts, node: ir.Node) -> bool:
    needs = _PARTIAL.get(nodes.kind(node))
    if nodes.kind(node) == "Pow":
        power = facts.scalar(node.inputs[1])
        if power is None or power < 0:
            needs = 0, _POSITIVE
        elif not power.is_integer():
            needs = 0, _NEVER_NEGATIVE
    if needs is None or facts.dtype(node.outputs[0]) in nodes.INTEGERS:
        return False
    operand = nodes.operands(node)[needs[0]]
    shape = facts.shape(operand)
    is_per_token = facts.of(operand).tensor is None and (shape is None or len(shape) > 1)
    return is_per_token and _least_sign(facts, operand) < needs[1]


def _least_sign(facts: Facts, value: ir.Value, depth: int = 8) -> int:
    if (array := facts.array(value)) is not None:
        return int(np.sign(array.min(initial=1))) if not np.isnan(array).any() else _ANY
    node = value.producer()
    if node is None or not depth:
        return _ANY
    kind = nodes.kind(node)
    signs = [_least_sign(facts, each, depth - 1) for each in nodes.operands(node)[:2]]
    is_square = (kind == "Mul" and node.inputs[0] is node.inputs[1]) or (
        kind == "Pow" and (facts.scalar(node.inputs[1]) or 1) % 2 == 0
    )
    if is_square or kind in ("Abs", "Exp", "ReduceL1", "ReduceL2", "Relu", "Sigmoid", "Softplus"):
        return _NEVER_NEGATIVE
    if kind == "Clip" and "min" in node.attributes:
        return int(np.sign(nodes.attribute(node, "min")))
    if kind == "Max" or (kind == "Clip" and node.inputs[1]) or (kind == "Add" and min(signs) >= 0):
        return max(signs)
    if kind in ("Mul", "Div"):
        return min(signs)
    return signs[0] if kind in _KEEPS_SIGN or kind == "Pow" else _ANY
