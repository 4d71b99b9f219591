"""Fuse attention: recognise each block by what it computes, then lower it to one operator.

    before                                               after
    Q, K, V -> Reshape, Transpose, Mul, Concat, Expand   MultiHeadAttention(Q, K, V, mask, past)
      -> MatMul -> Add(mask) -> Softmax -> MatMul          or the standard Attention
      -> Transpose, Reshape

`recognise` turns a Softmax into a `Block` or a `Refusal`, `mask` says what the block's bias means,
and only `lower` chooses among the fused operators. `flash` adds a second path to them, once a graph
is in fp16.
"""
