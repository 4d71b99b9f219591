"""The forms in which a weight can be stored, and a weight's numbers in one of them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from onnxkiln_workers.passes.quantize.experts import EncodedExperts, Experts, encode_experts
from onnxkiln_workers.passes.quantize.rounding import BLOCKS, Rounded, round_matrix
from onnxkiln_workers.passes.quantize.weights import Weight

# Without VNNI, x86 adds two uint8 x int8 products in 16 bits. With 7-bit weights the sum fits.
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

    def uses_gptq(self, weight: Weight | Experts) -> bool:
        """Below 8 bits. An embedding is read as it stands: it wants the nearest codes."""
        is_product = isinstance(weight, Weight) and not weight.lookups
        return is_product and (self.bits < 8 or not self.in_blocks)


@dataclass(frozen=True)
class Encoded:
    format: Format
    rounded: Rounded
    centred: bool
    # What the activations are to be divided by; the weights have been multiplied by it.
    divisors_I: np.ndarray | None
    # The largest activation that calibration saw, after that division.
    peak: float = 0.0

    @property
    def block(self) -> int:
        return len(self.rounded.codes_IO) // len(self.rounded.scales_BO)


def encode(
    weight: Weight | Experts,
    format: Format,
    divisors_I: np.ndarray | None,
    gram_II: np.ndarray | None,
    largest_I: np.ndarray | None = None,
) -> Encoded | EncodedExperts:
    if isinstance(weight, Experts):
        return encode_experts(weight, format.bits)
    if format.qdq == "weights":  # Its activations stay floats.
        divisors_I = None
    matrix, gram = weight.matrix_IO, gram_II if format.uses_gptq(weight) else None
    if divisors_I is not None:
        matrix = matrix * divisors_I[:, None]
        gram = None if gram is None else gram / np.outer(divisors_I, divisors_I)
    if format.in_blocks:
        bits, block = format.bits, _block_size(weight, format.bits)
    else:
        bits, block = (
            PORTABLE_BITS if weight.products and format.qdq != "weights" else 8,
            len(matrix),
        )
    centred = bits > 4 or bool(weight.lookups)
    peak = 0.0 if largest_I is None or divisors_I is None else float(max(largest_I / divisors_I))
    rounded = round_matrix(matrix, bits, block, centred, gram)
    return Encoded(format, rounded, centred, divisors_I, peak)


def _block_size(weight: Weight, bits: int) -> int:
    """The kernels take powers of two from 16; one that divides the inputs needs no padding."""
    together = 8 // bits if weight.lookups else 1  # a table's zero points fill whole bytes
    sizes = (size for size in (128, 64, 32) if size <= BLOCKS[bits])
    return next((size for size in sizes if len(weight.matrix_IO) % (size * together) == 0), 16)
