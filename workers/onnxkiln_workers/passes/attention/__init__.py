"""Fuse attention: recognise each block by what it computes, then lower it to one operator.

    before                                               after
    Q, K, V -> Reshape, Transpose, Mul, Concat, Expand   MultiHeadAttention(Q, K, V, mask, past)
      -> MatMul -> Add(mask) -> Softmax -> MatMul          or the standard Attention
      -> Transpose, Reshape

`recognise` turns a Softmax into a `Block` or a `Refusal`, `mask` says what the block's bias means,
and only `lower` knows the fused operators.
"""
