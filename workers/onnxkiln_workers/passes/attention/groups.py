"""Grouped keys in an operator that has one key head for each query head.

    before                                     after
    query (rows, tokens, kv_heads x group)     query (rows, group x tokens, kv_heads)

The query heads that share a key head become further queries of that head. No key is copied, and a
step reads the cache once for the whole group. A causal mask must then be a bias.
"""

import onnx_ir as ir

from onnxkiln_workers.passes.attention.block import Block, count
from onnxkiln_workers.passes.attention.extent import reshaped
from onnxkiln_workers.passes.editing.builder import Builder, Size


def as_queries(
    builder: Builder, block: Block, query: ir.Value, bias: ir.Value | None
) -> tuple[ir.Value, ir.Value | None]:
    kv_heads, group, channels = map(count, (block.kv_heads, block.group, block.channels))
    tokens = builder.size(query, 1)
    length = Size(tokens.dim * group, builder.op("Mul", tokens.value, builder.ints(group)))
    apart = builder.op("Reshape", query, builder.ints(0, 0, kv_heads, group, channels))
    by_member = builder.op("Transpose", apart, perm=[0, 3, 1, 2, 4])
    if bias is not None:
        heads = 1 if builder.size(bias, 1).dim == 1 else kv_heads
        keys = builder.size(bias, 3)
        bias = reshaped(builder, for_heads(builder, bias, heads * group), 0, heads, length, keys)
    return reshaped(builder, by_member, 0, length, kv_heads * channels), bias


def as_heads(builder: Builder, block: Block, result: ir.Value, tokens: Size) -> ir.Value:
    kv_heads, group, channels = map(count, (block.kv_heads, block.group, block.value_channels))
    apart = reshaped(builder, result, 0, group, tokens, kv_heads, channels)
    by_token = builder.op("Transpose", apart, perm=[0, 2, 3, 1, 4])
    return builder.op("Reshape", by_token, builder.ints(0, 0, kv_heads * group * channels))


def for_heads(builder: Builder, bias: ir.Value, heads: int) -> ir.Value:
    return builder.expand(bias, [None, Size(heads, builder.ints(heads)), None, None])
