"""The forms in which a weight can be stored, and a weight's numbers in one of them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from onnxkiln_workers.passes.quantize.experts import EncodedExperts, Experts, encode_experts
from onnxkiln_workers.passes.quantize.rounding import (
    BLOCKS,
    Activations,
    Rounded,
    Span,
    round_in_pairs,
    round_matrix,
)
from onnxkiln_workers.passes.quantize.weights import Weight

# Without VNNI, x86 adds two uint8 x int8 products in 16 bits. With 7-bit weights the sum fits,
# whichever two an unknown runtime takes.
PORTABLE_BITS = 7


@dataclass(frozen=True)
class Format:
    bits: int
    # Blocks suit one token at a time, where reading the weights is the cost. Otherwise there is a
    # scale for each output and each token, and the whole product is in integers.
    in_blocks: bool
    # Between QuantizeLinear and DequantizeLinear, with a scale for each output: the weights alone,
    # or the activations too, with one fixed scale for all tokens.
    qdq: Literal["weights", "both"] | None = None
    # An output head whose likeliest tokens are scored again, in floats.
    is_rescored: bool = False
    # With the other weights that read its activations. That pays in a step, not on many tokens.
    shares_calls: bool = False

    def uses_gptq(self, weight: Weight | Experts) -> bool:
        """Below 8 bits. An embedding is read as it stands: it wants the nearest codes."""
        is_product = isinstance(weight, Weight) and not weight.lookups
        return self.is_rescored or (is_product and (self.bits < 8 or not self.in_blocks))


@dataclass(frozen=True)
class Encoded:
    format: Format
    rounded: Rounded
    centred: bool
    # What the activations are to be divided by; the weights have been multiplied by it.
    divisors_I: np.ndarray | None
    # Of the activations in calibration, after that division.
    span: Span | None = None
    # Whether all tokens are rounded on that span, and not each on its own.
    is_static: bool = False
    # What a rescored head's 4-bit codes leave out, in as many bits again.
    remainder: "Encoded | None" = None

    @property
    def block(self) -> int:
        return len(self.rounded.codes_IO) // len(self.rounded.scales_BO)

    @property
    def outputs(self) -> int:
        return self.rounded.codes_IO.shape[1]


def encode(
    weight: Weight | Experts,
    format: Format,
    divisors_I: np.ndarray | None,
    gram_II: np.ndarray | None,
    seen: Activations | None = None,
) -> Encoded | EncodedExperts:
    if isinstance(weight, Experts):
        return encode_experts(weight, format.bits)
    if format.qdq == "weights":  # Its activations stay floats.
        divisors_I = None
    matrix, gram = weight.matrix_IO, gram_II if format.uses_gptq(weight) else None
    if divisors_I is not None:
        matrix = matrix * divisors_I[:, None]
        gram = None if gram is None else gram / np.outer(divisors_I, divisors_I)
    span = None if seen is None or divisors_I is None else seen.span(divisors_I)
    if format.in_blocks:
        return _in_blocks(matrix, format, bool(weight.lookups), divisors_I, gram)
    if weight.products and not format.qdq:
        return Encoded(format, round_in_pairs(matrix, gram), True, divisors_I, span)
    bits = PORTABLE_BITS if weight.products and format.qdq == "both" else 8
    return Encoded(
        format, round_matrix(matrix, bits, len(matrix), True, gram), True, divisors_I, span
    )


def _in_blocks(
    matrix_IO: np.ndarray,
    format: Format,
    is_table: bool,
    divisors_I: np.ndarray | None,
    gram_II: np.ndarray | None,
) -> Encoded:
    bits, is_table = format.bits, is_table or format.is_rescored
    block, centred = _block_size(len(matrix_IO), bits, is_table), bits > 4 or is_table
    rounded, remainder = round_matrix(matrix_IO, bits, block, centred, gram_II), None
    if format.is_rescored and bits < 8:
        missed = matrix_IO - rounded.matrix_IO()[: len(matrix_IO)]
        remainder = _in_blocks(missed, Format(bits, in_blocks=True), True, None, None)
    return Encoded(format, rounded, centred, divisors_I, remainder=remainder)


def _block_size(inputs: int, bits: int, is_table: bool) -> int:
    """The kernels take powers of two from 16; one that divides the inputs needs no padding."""
    together = 8 // bits if is_table else 1  # a table's zero points fill whole bytes
    sizes = (size for size in (128, 64, 32) if size <= BLOCKS[bits])
    return next((size for size in sizes if inputs % (size * together) == 0), 16)
