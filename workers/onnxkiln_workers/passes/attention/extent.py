"""Give a fused operator the equal sizes that it needs, where the graph's own nodes broadcast.

A caller may feed one row of a mask, of keys or of queries beside many rows of the others. Nothing
is added where the graph itself requires equal sizes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxkiln_workers.passes.attention.block import Block
from onnxkiln_workers.passes.editing.builder import Builder, Size


@dataclass(frozen=True)
class Extent:
    """The sizes of a block's scores."""

    rows: Size
    tokens: Size
    keys: Size
    new_keys: Size  # those that are not in the cache
    key_rows: Size
    # Whether the keys and values need no broadcast, which a cache cannot get inside the operator.
    is_whole: bool
    # Whether they may have one row for all, as an encoder's states beside several beams.
    shares_keys: bool


def extent_of(
    builder: Builder, block: Block, operands: Sequence[ir.Value], *addends: ir.Value | None
) -> Extent:
    """`operands` are a query of three axes, the key, the value and any past key and value."""
    query, key, value, *past = operands
    biases = [each for each in addends if each is not None]
    rows = builder.broadcast_size(*(builder.size(each, 0) for each in (*operands, *biases)))
    tokens = builder.broadcast_size(builder.size(query, 1), *(builder.size(b, 2) for b in biases))
    # A MatMul needs a value for each score; an Einsum would also take one for all.
    is_einsum = block.product.op_type == "Einsum"
    scored = [builder.size(each, 3) for each in biases if is_einsum]
    keys = new_keys = builder.size(value, -2)
    if past:
        cached = builder.size(past[1], 2)
        keys = Size(cached.dim + keys.dim, builder.op("Add", cached.value, keys.value))
    elif is_einsum:
        keys = new_keys = builder.broadcast_size(keys, builder.size(key, -2), *scored)
    key_rows = builder.size(key, 0)
    is_alike = all(builder.size(each, 0) == key_rows for each in (value, *past))
    has_all_rows = is_alike and key_rows.dim == rows.dim
    is_whole = has_all_rows and builder.broadcast_size(keys, *scored).dim == keys.dim
    shares_keys = is_alike and not has_all_rows and builder.size(query, 0) != key_rows
    return Extent(rows, tokens, keys, new_keys, key_rows, is_whole, shares_keys and not block.sink)


def aligned(
    builder: Builder, extent: Extent, operands: Sequence[ir.Value], bias: ir.Value | None
) -> tuple[list[ir.Value], ir.Value | None]:
    """The operands and the bias as the operator takes them. It broadcasts only a bias's rows."""
    query, key, value, *past = operands

    def expand(operand: ir.Value, rows: Size | None, length: Size) -> ir.Value:
        heads = [None] * (builder.facts.rank(operand) - 3)
        return builder.expand(operand, [rows, *heads, length, None])

    # Rows that share their keys become one row of more queries, which copies no keys.
    is_folded = extent.shares_keys
    query = expand(query, extent.rows, extent.tokens)
    key, value = (
        expand(each, None if is_folded else extent.rows, extent.new_keys) for each in (key, value)
    )
    if bias is not None:
        rows = extent.rows if is_folded else None
        bias = builder.expand(bias, [rows, None, extent.tokens, extent.keys])
    if is_folded:
        query = _folded(builder, extent, query, -1)
        bias = bias and _folded(builder, extent, bias, builder.size(query, -2))
    return [query, key, value, *past], bias


def unfolded(builder: Builder, extent: Extent, result: ir.Value) -> ir.Value:
    """The operator's result, with each row on its own again."""
    if not extent.shares_keys:
        return result
    width = builder.size(result, -1)
    if builder.facts.rank(result) == 3:
        return reshaped(builder, result, extent.rows, extent.tokens, width)
    heads = builder.size(result, 1)
    apart = reshaped(builder, result, extent.key_rows, heads, -1, extent.tokens, width)
    by_row = builder.op("Transpose", apart, perm=[0, 2, 1, 3, 4])
    return reshaped(builder, by_row, extent.rows, heads, extent.tokens, width)


def _folded(builder: Builder, extent: Extent, value: ir.Value, length: Size | int) -> ir.Value:
    """Of (rows, tokens, last) or (rows, heads, tokens, last)."""
    last = builder.size(value, -1)
    if builder.facts.rank(value) == 3:
        return reshaped(builder, value, extent.key_rows, length, last)
    heads = builder.size(value, 1)
    if heads.dim != 1:
        apart = reshaped(builder, value, extent.key_rows, -1, heads, extent.tokens, last)
        value = builder.op("Transpose", apart, perm=[0, 2, 1, 3, 4])
    return reshaped(builder, value, extent.key_rows, heads, length, last)


def reshaped(builder: Builder, value: ir.Value, *sizes: Size | int) -> ir.Value:
    parts = (builder.ints(size) if isinstance(size, int) else size.value for size in sizes)
    return builder.op("Reshape", value, builder.op("Concat", *parts, axis=0))
