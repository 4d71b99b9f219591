"""onnxruntime's CUDA provider. Its limits are read from the kernels' source.

GroupQueryAttention is not used: it reaches the same Flash kernel, and gains only where past and
present share a buffer. Nor are the Packed attention operators, which have no CPU kernel to test on.
"""

from onnxkiln_workers.targets.cpu import CPU
from onnxkiln_workers.targets.target import Target

CUDA = Target(
    provider="cuda",
    name="CUDA",
    oldest_release=30,
    max_opset=CPU.max_opset,
    # These would move to the CPU.
    old_opsets_only=CPU.old_opsets_only.union(
        "Dropout Elu EyeLike InstanceNormalization MaxPool Selu ThresholdedRelu".split()
    ),
    has_slow_skip_norm=False,
    isolates_sessions=True,  # after an illegal memory access
    prefers_standard_attention=False,
    prefers_key_mask=False,  # It sends MultiHeadAttention to its unfused kernel.
    head_alignment=8,  # The kernels copy up to 16 bytes at once; the fast ones take no other size.
    may_misalign_bias=True,  # It checks that the rows are aligned by counting queries, not keys.
    # The memory-efficient kernel multiplies scores by log2(e), which turns the lowest float into
    # -inf and a row of it into NaN. And `Attention` zeroes a row that lies at or below -1e30.
    lowest_bias=-1e29,
    has_fp16_kernels=True,  # MatMulNBits' weight-only product takes only 16-bit activations.
    without_fp16=frozenset({"EyeLike", "GridSample", "RoiAlign"}),  # from opset 12 on
    weight_alignment=32,  # Two of the smallest blocks: it reads 4-bit zero points in pairs.
    quantizes_in_blocks=True,  # It has no product of integers with a float result.
    quantizes_experts=False,  # Its QMoE takes only fp16, and weights in a layout of its own.
    quantizes_convolutions=False,  # It has no QLinearConv.
    precisions=("fp32", "fp16"),
)
