"""What CUDA's attention kernels ask beyond the CPU's. Read from their source; see docs/cuda.md."""

import math

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import layout
from onnxkiln_workers.passes.attention.block import Block, count
from onnxkiln_workers.passes.attention.mask import Mask
from onnxkiln_workers.passes.editing.builder import Builder

# The memory-efficient kernel multiplies scores by log2(e), which turns the lowest float into -inf
# and a row of it into NaN. And `Attention` zeroes a row that lies at or below -1e30.
LOWEST_BIAS = -1e29
# The kernels copy heads in vectors of up to 16 bytes, and the fast ones take no other size.
VECTOR = 8


def can_append(block: Block) -> bool:
    """Whether the operator may join the cache itself; it would drop the rest of an odd head."""
    return _has_whole_vectors(block)


def may_misalign_a_bias(block: Block) -> bool:
    """MultiHeadAttention checks that a bias's rows are aligned by counting queries, not keys."""
    return _has_whole_vectors(block) and layout.size(block.tokens) != layout.size(block.keys)


def within_range(
    builder: Builder, block: Block, bias: ir.Value, mask: Mask | None, keep_infinity: bool
) -> ir.Value:
    """The bias with nothing below `LOWEST_BIAS`, which hides a key just as well.

    Behind a NaN guard -inf stays, as a row of it must give zeros.
    """
    is_mild = mask is not None and min(mask.hidden, default=0) >= LOWEST_BIAS
    if block.dtype != ir.DataType.FLOAT or is_mild:
        return bias
    raised = builder.op("Max", bias, builder.constant(LOWEST_BIAS, block.dtype))
    if not keep_infinity:
        return raised
    is_infinite = builder.op("Equal", bias, builder.constant(-math.inf, block.dtype))
    return builder.op("Where", is_infinite, bias, raised)


def _has_whole_vectors(block: Block) -> bool:
    return all((count(size) or 1) % VECTOR == 0 for size in (block.channels, block.value_channels))
