"""Convert a model to fp16, and leave in fp32 whatever fp16 cannot hold.

    before                     after
    MatMul -> MatMul -> Norm   Cast -> MatMul -> Cast -> MatMul -> Norm -> Cast
              (reaches 1e5)            fp16              fp32      fp32

`ranges` finds the values that leave fp16's range or need more digits, `plan` decides each node's
type from that, and `convert` retypes the weights and places the Casts.
"""
