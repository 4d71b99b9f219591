"""A block's masks and biases, as the inputs that make a fused operator give the same result.

That includes a query that sees no key at all, such as one in left padding. A graph that hides keys
with the lowest float averages all values there; one with -inf and a NaN guard gives zeros.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import layout, nodes
from onnxkiln_workers.passes.analysis.layout import Layout, View
from onnxkiln_workers.passes.analysis.table import Fact
from onnxkiln_workers.passes.attention.block import Block, Operand, count
from onnxkiln_workers.passes.attention.extent import Extent
from onnxkiln_workers.passes.attention.mask import Mask, Padding
from onnxkiln_workers.passes.attention.scores import ABSORBING
from onnxkiln_workers.passes.editing.builder import Builder

# Against a causal mask this low, no score of a working model leaks. -10,000 can.
_TIGHT = -1e9
_OWN_BIAS = "the graph's own, as a bias"


@dataclass(frozen=True)
class Masking:
    words: str = "none"
    causal: bool = False
    key_mask: ir.Value | None = None  # (batch, keys), int32
    bias: ir.Value | None = None  # it broadcasts to (batch, heads, tokens, keys)
    sees_a_key: ir.Value | None = None  # like the bias, with one key; it multiplies the result


def lowest(dtype: ir.DataType) -> float:
    return float(np.finfo(dtype.numpy()).min)


def build_bias(builder: Builder, block: Block) -> ir.Value | None:
    """A tensor that broadcasts to (batch, heads, tokens, keys), or None without a mask or bias."""

    def number(value: float) -> ir.Value:
        in_range = value if np.isinf(value) else max(value, lowest(block.dtype))
        return builder.constant(in_range, block.dtype)

    if block.sink and not block.edits:
        return builder.constant(np.zeros((1, 1, 1, 1)), block.dtype)
    bias = None
    for edit in block.edits:
        if edit.operand is None:
            bias = builder.op("Mul" if edit.kind == "scale" else "Max", bias, number(edit.number))
            continue
        operand = place(builder, edit.operand, block.scores)
        if edit.kind == "add":
            addend = builder.cast(operand, block.dtype)
            addend = addend if edit.number > 0 else builder.op("Neg", addend)
            bias = addend if bias is None else builder.op("Add", bias, addend)
        else:
            choices = [bias or number(0), number(edit.number)]
            bias = builder.op("Where", operand, *choices[:: 1 if edit.kind == "keep" else -1])
    return bias


def place(builder: Builder, operand: Operand, against: Layout) -> ir.Value:
    """The operand in a shape that broadcasts against this layout."""
    if operand.layout is None:
        whole = builder.op("Expand", operand.value, builder.vector(operand.frame))
        builder.facts.record(whole, Fact(builder.facts.dtype(operand.value), operand.frame))
        axes = tuple((run,) for run in layout.leaves(operand.order))
        view = View(builder.reshape(whole, operand.frame, layout.sizes(axes)), axes)
    else:
        view = layout.earliest(builder.facts, View(operand.value, operand.layout))
    present = set(layout.order(view.layout))
    target = tuple(axis if present & set(layout.leaves(axis)) else () for axis in against)
    return builder.spread(view, target)


def without_bias(
    builder: Builder, block: Block, extent: Extent, mask: Mask, padding: bool
) -> Masking | None:
    """The mask as flags and, if `padding` allows it, a key mask; None where it needs a bias."""
    # The kernels count queries from the first new key, not from the last.
    if mask.causal and extent.tokens.dim != extent.new_keys.dim:
        return None
    if extent.shares_keys and (mask.causal or mask.padding):
        return None
    highest, floor = max(mask.hidden, default=-math.inf), lowest(block.dtype)
    if mask.padding is None:
        is_tight = highest <= max(_TIGHT, floor)
        return Masking("causal" if mask.causal else "none", mask.causal) if is_tight else None
    if not padding or len(mask.hidden) != 1 or highest > max(ABSORBING, floor):
        return None
    key_mask, sees_a_key = _key_mask(builder, extent, mask.padding), None
    if block.nan_guard and highest == -math.inf:
        seen = builder.cast(key_mask, ir.DataType.FLOAT)
        if mask.causal:
            so_far = builder.op("CumSum", seen, builder.constant(1, ir.DataType.INT64))
            last = builder.op("Neg", extent.tokens.value), extent.keys.value, builder.ints(1)
            seen = builder.op("Sign", builder.op("Slice", so_far, *last))
        else:
            seen = builder.reduce_last_axis("ReduceMax", seen)
        sees_a_key = builder.cast(
            builder.op("Reshape", seen, builder.ints(0, 1, -1, 1)), block.dtype
        )
    words = "causal and padding" if mask.causal else "padding"
    return Masking(words, mask.causal, key_mask, sees_a_key=sees_a_key)


def may_give_nan(block: Block, mask: Mask | None) -> bool:
    """Whether the NaN guard can ever act."""
    return block.nan_guard and (mask is None or -math.inf in mask.hidden)


def as_bias(
    builder: Builder, block: Block, bias: ir.Value, guard: bool, stand_in: float | None
) -> Masking:
    """A row of -inf gives NaN, in Attention up to 1.27: show it finite ones, and zero its result.

    `stand_in` may take the place of every -inf. That keeps a formula for each key, which
    skip-padding can read.
    """
    if not guard:
        return Masking(_OWN_BIAS, bias=bias)
    infinite, zero = (builder.constant(number, block.dtype) for number in (-math.inf, 0))
    # Not the largest of the bias itself: OpenVINO gives the lowest float for a row of -inf.
    visible = builder.cast(builder.op("Greater", bias, infinite), block.dtype)
    sees = builder.op("Greater", builder.reduce_last_axis("ReduceMax", visible), zero)
    if stand_in is None:
        finite = builder.op("Where", sees, bias, zero)
    else:
        finite = builder.op("Max", bias, builder.constant(stand_in, block.dtype))
    return Masking(_OWN_BIAS, bias=finite, sees_a_key=builder.cast(sees, block.dtype))


def with_sink(
    builder: Builder, block: Block, inputs: list[ir.Value], bias: ir.Value, sink: ir.Value
) -> tuple[list[ir.Value], ir.Value]:
    """The aligned query, key, value and bias, with a last key of zeros whose bias is the sink."""

    def zeros(like: ir.Value, axis: int, length: ir.Value) -> ir.Value:
        sizes = [builder.size(like, each).value for each in range(builder.facts.rank(like))]
        sizes[axis] = length
        shape = builder.op("Concat", *sizes, axis=0)
        return builder.op("Expand", builder.constant(0, block.dtype), shape)

    def longer(value: ir.Value, axis: int) -> ir.Value:
        return builder.op("Concat", value, zeros(value, axis, builder.ints(1)), axis=axis)

    query, key, value = inputs
    row = builder.op("Concat", zeros(sink, -1, builder.size(bias, -1).value), sink, axis=-1)
    # Layers share the longer mask, so only this sum has every head.
    return [query, longer(key, -2), longer(value, -2)], builder.op("Add", longer(bias, -1), row)


def zeroed_without_keys(
    builder: Builder, block: Block, result: ir.Value, sees_a_key: ir.Value
) -> ir.Value:
    """`result` is (batch, heads, tokens, channels), or has the heads among its channels."""
    if builder.facts.rank(result) == 3 and builder.size(sees_a_key, 1).dim == 1:
        sees_a_key = builder.op("Reshape", sees_a_key, builder.ints(0, -1, 1))
    elif builder.facts.rank(result) == 3:
        sizes = builder.ints(1, 1, count(block.heads), count(block.value_channels))
        each = builder.op("Expand", builder.op("Transpose", sees_a_key, perm=[0, 2, 1, 3]), sizes)
        sees_a_key = builder.op("Reshape", each, builder.ints(0, 0, -1))
    return builder.op("Mul", result, sees_a_key)


def within_range(
    builder: Builder,
    block: Block,
    bias: ir.Value,
    mask: Mask | None,
    floor: float,
    keep_infinity: bool,
) -> ir.Value:
    """The bias with nothing below `floor`, which hides a key just as well.

    Behind a NaN guard -inf stays, as a row of it must give zeros.
    """
    is_mild = mask is not None and min(mask.hidden, default=0) >= floor
    if block.dtype != ir.DataType.FLOAT or is_mild:
        return bias
    raised = builder.op("Max", bias, builder.constant(floor, block.dtype))
    if not keep_infinity:
        return raised
    is_infinite = builder.op("Equal", bias, builder.constant(-math.inf, block.dtype))
    return builder.op("Where", is_infinite, bias, raised)


def above_the_lowest(builder: Builder, block: Block, bias: ir.Value, mask: Mask | None) -> ir.Value:
    """Attention gives zeros for a row of the lowest float, where the graph gives the mean."""
    floor = np.asarray(lowest(block.dtype), block.dtype.numpy())
    if mask is None or float(floor) in mask.hidden:
        is_lowest = builder.op("Equal", bias, builder.constant(floor))
        just_above = builder.constant(np.nextafter(floor, np.zeros_like(floor)))
        bias = builder.op("Where", is_lowest, just_above, bias)
    return bias


def _key_mask(builder: Builder, extent: Extent, padding: Padding) -> ir.Value:
    shape, sizes = builder.certain.shape(padding.source) or (), (extent.rows, extent.keys)
    entries = builder.reshape(padding.source, shape, padding.shape)
    if any(own not in (1, size.dim) for own, size in zip(padding.shape, sizes, strict=True)):
        ends = builder.op("Concat", *(size.value for size in sizes), axis=0)
        entries = builder.op("Slice", entries, builder.ints(0, 0), ends)
    if builder.facts.dtype(entries) not in nodes.INTEGERS:
        entries = builder.cast(entries, ir.DataType.INT64)
    if padding.marks_visible or padding.marker != 0:
        marker = builder.constant(padding.marker, builder.facts.dtype(entries))
        visible = builder.op("Equal", entries, marker)
        visible = visible if padding.marks_visible else builder.op("Not", visible)
    else:
        visible = builder.cast(entries, ir.DataType.BOOL)
    as_ints = builder.cast(visible, ir.DataType.INT32)
    return builder.expand(as_ints, sizes)
