"""Round a matrix to a few bits, so that its product with typical activations changes least.

Matrices are (inputs, outputs). Two things are learnt from the activations:

- SmoothQuant: x @ W equals (x / s) @ (s * W). A few channels of x are often a hundred times the
  rest, and take all of an 8-bit range; `s` moves them into the weights.
- GPTQ: inputs are correlated, so one row's rounding error can be offset by the rows that are
  rounded after it. Their Gram matrix is what that paper calls the Hessian.
"""

from dataclasses import dataclass, field

import numpy as np

# Weights to a scale, by bits. At 4 bits, 64 cost SmolLM2 a third more divergence than 32.
BLOCKS = {4: 32, 8: 64}
# Added to the Gram matrix's diagonal. A share of its median keeps GPTQ from fitting the
# few thousand tokens that it saw; a share of each entry covers the rounding of its fp32 sums.
DAMPING, _ROUNDING = 0.05, 1e-4
# Narrower ranges to try, as shares of the full one: clipping a rare large weight makes finer steps.
_CLIPPINGS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.7)
_ROWS_AT_ONCE = 128
_PENDING_ROWS = 1024
_TINY = 1e-12
# A static range reaches this far past what calibration saw.
_HEADROOM = 1.1
# The tokens that are kept to judge a static range by: of each call, and in all.
_KEPT_EACH, _KEPT = 8, 256
# Without VNNI, x86 adds the products of two neighbouring inputs in 16 bits: 255 * 128 fits.
PAIR_LIMIT = 128


@dataclass(frozen=True)
class Span:
    """The range of all activations, and 256 levels over it."""

    low: float
    high: float
    # Over the tokens, the root mean square of 1 / (the step that a token would have by itself).
    fineness: float

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def step(self) -> float:
        return max(_HEADROOM * (self.high - self.low) / 255, _TINY)

    @property
    def zero(self) -> int:
        return round(-_HEADROOM * self.low / self.step)

    @property
    def coarseness(self) -> float:
        """The rounding error on these levels, over that with a scale for each token."""
        return self.step * self.fineness


@dataclass
class Activations:
    """What calibration saw at the input of a product."""

    # GPTQ alone needs the Gram matrix, which costs about half the model's own time and memory.
    with_gram: bool = True
    # For each input, the sum of its squares and its peak; None if no token came this way.
    energy_I: np.ndarray | None = None
    peak_I: np.ndarray | None = None
    # The lowest and the highest, as they came and not in proportion to their tokens.
    _extremes_2I: np.ndarray | None = None
    _kept: list[np.ndarray] = field(default_factory=list)
    _gram_II: np.ndarray | None = None
    _pending: list[np.ndarray] = field(default_factory=list)

    def add(self, rows_TI: np.ndarray) -> None:
        with np.errstate(over="ignore"):
            squares = np.square(rows_TI)
            sizes = squares.mean(1, keepdims=True) + _TINY**2
        if not len(sizes) or not np.isfinite(sizes).all():
            return
        before = () if self._extremes_2I is None else self._extremes_2I
        ends = np.stack([rows_TI.min(0), rows_TI.max(0), *before])
        self._extremes_2I = np.stack([ends.min(0), ends.max(0)])
        if len(self._kept) < _KEPT:
            self._kept += list(rows_TI[:: -(-len(rows_TI) // _KEPT_EACH)].copy())
        # Each token is scaled by itself at run time, so only its channels' proportions set a range.
        # The sums keep their sizes: many models give their first token huge values, and the
        # weights that meet those must be the most exact.
        energy, peak = squares.sum(0), np.sqrt(np.divide(squares, sizes, out=squares).max(0))
        if self.energy_I is not None and self.peak_I is not None:
            energy, peak = energy + self.energy_I, np.maximum(peak, self.peak_I)
        self.energy_I, self.peak_I = energy, peak
        if self.with_gram:
            self._pending.append(rows_TI)
            if sum(map(len, self._pending)) >= _PENDING_ROWS:
                self._gram_II = self.take_gram()

    def span(self, divisors_I: np.ndarray) -> Span | None:
        if self._extremes_2I is None:
            return None
        ends = self._extremes_2I / divisors_I
        steps = np.abs(np.stack(self._kept) / divisors_I).max(1).astype(float) / 127
        fineness = np.sqrt(np.mean(steps[steps > 0] ** -2)) if steps.any() else np.inf
        return Span(float(ends.min(initial=0)), float(ends.max(initial=0)), float(fineness))

    def take_gram(self) -> np.ndarray | None:
        """The sum of each token's outer product, which is then no longer held here."""
        gram, self._gram_II = self._gram_II, None
        if not self._pending:
            return gram
        rows, self._pending = np.concatenate(self._pending), []
        return rows.T @ rows if gram is None else np.add(gram, rows.T @ rows, out=gram)


@dataclass(frozen=True)
class Rounded:
    """The matrix is about `(codes - zeros) * scales`, with a scale for each block of inputs."""

    codes_IO: np.ndarray  # uint8, padded to whole blocks
    scales_BO: np.ndarray
    zeros_BO: np.ndarray

    def matrix_IO(self) -> np.ndarray:
        blocks = self.codes_IO.reshape(len(self.scales_BO), -1, self.codes_IO.shape[1])
        matrix = np.subtract(blocks, self.zeros_BO[:, None], dtype=np.float32)
        matrix *= self.scales_BO[:, None]
        return matrix.reshape(self.codes_IO.shape)


def smoothquant(seen: Activations, matrices_IO: list[np.ndarray]) -> np.ndarray | None:
    """For each input, the divisor that shares its range out between activations and weights."""
    if seen.energy_I is None or seen.peak_I is None:
        return None
    # The peak sets a token's range, but is noisy; the typical size steadies it.
    loudness = np.sqrt(_floored(seen.peak_I) * _floored(np.sqrt(seen.energy_I)))
    weights = _floored(np.sqrt(sum(np.einsum("io,io->i", each, each) for each in matrices_IO)))
    return np.sqrt(loudness / weights).astype(np.float32)


def _floored(sizes: np.ndarray) -> np.ndarray:
    """Relative to the usual. A channel that was quiet in the samples may not be so in use."""
    return np.maximum(sizes / _usual(sizes), 0.25)


def _usual(sizes: np.ndarray) -> float:
    return float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0


def round_matrix(
    matrix_IO: np.ndarray, bits: int, block: int, centred: bool, gram_II: np.ndarray | None
) -> Rounded:
    """`centred` puts every zero at the middle code, where the operators assume it."""
    padding = -len(matrix_IO) % block
    matrix_IO = np.pad(matrix_IO, [(0, padding), (0, 0)]) if padding else matrix_IO
    if gram_II is not None and padding:
        gram_II = np.pad(gram_II, (0, padding))
    importance_I = np.ones(len(matrix_IO), np.float32) if gram_II is None else np.diag(gram_II)
    grids = [
        _grid(matrix_IO[start : start + block], importance_I[start : start + block], bits, centred)
        for start in range(0, len(matrix_IO), block)
    ]
    scales_BO, zeros_BO = (np.stack(part) for part in zip(*grids, strict=True))
    if gram_II is not None and importance_I.any():
        codes = _gptq(matrix_IO, scales_BO, zeros_BO, bits, gram_II)
    else:
        blocks = matrix_IO.reshape(len(grids), block, -1)
        codes = np.concatenate(
            [
                _codes(rows, *grid, bits).astype(np.uint8)
                for rows, grid in zip(blocks, grids, strict=True)
            ]
        )
    return Rounded(codes, scales_BO, zeros_BO)


def round_in_pairs(matrix_IO: np.ndarray, gram_II: np.ndarray | None) -> Rounded:
    """A scale for each output, as fine as `PAIR_LIMIT` allows. Two large weights are seldom
    neighbours, so this gains most of a bit over 7-bit codes."""
    even = len(matrix_IO) // 2 * 2
    sums = np.abs(matrix_IO[:even:2] + matrix_IO[1:even:2]).max(0, initial=0)
    largest = np.maximum(sums, np.maximum(matrix_IO.max(0), -matrix_IO.min(0)))
    scales = np.where(largest < _TINY, 1, largest / (PAIR_LIMIT - 1)).astype(np.float32)[None]
    zeros = np.full_like(scales, 128)
    if gram_II is not None and np.diag(gram_II).any():
        codes = _gptq(matrix_IO, scales, zeros, 8, gram_II)
    else:
        codes = _codes(matrix_IO, scales, zeros, 8).astype(np.uint8)
    # Rounding may take a pair past the limit; its second code then gives way.
    first, second = codes[:even:2].astype(np.int16), codes[1:even:2]
    second[:] = np.clip(second, 256 - PAIR_LIMIT - first, 256 + PAIR_LIMIT - first)
    return Rounded(codes, scales, zeros)


def _codes(values: np.ndarray, scale: np.ndarray, zero: np.ndarray, bits: int) -> np.ndarray:
    return np.clip(np.rint(values / scale) + zero, 0, 2**bits - 1)


def _grid(
    rows_IO: np.ndarray, importance_I: np.ndarray, bits: int, centred: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Each output's scale and zero: of several ranges, the one with the least weighted error."""
    rows_IO = np.ascontiguousarray(rows_IO)
    low, high = np.minimum(rows_IO.min(0), 0), np.maximum(rows_IO.max(0), 0)
    middle = 2 ** (bits - 1)
    # There is one more code below the middle than above it; the sign gives it to the largest.
    largest = np.where(high > -low, high, low)
    full = largest / -middle if centred else (high - low) / (2**bits - 1)
    full = np.where(np.abs(full) < _TINY, 1, full).astype(np.float32)
    zero = np.full_like(full, middle) if centred else np.rint(-low / full)
    if bits > 4:
        return full, zero
    scales = np.array(_CLIPPINGS, np.float32)[:, None] * full
    errors = [
        importance_I @ np.square((_codes(rows_IO, scale, zero, bits) - zero) * scale - rows_IO)
        for scale in scales
    ]
    return np.choose(np.argmin(errors, 0), scales), zero


def _gptq(
    matrix_IO: np.ndarray,
    scales_BO: np.ndarray,
    zeros_BO: np.ndarray,
    bits: int,
    gram_II: np.ndarray,
) -> np.ndarray:
    """With gram = M @ M.T and M upper triangular, the output's error is |M.T @ errors|.

    Its entry k depends on rows 0 to k alone, so row k is rounded towards cancelling it. The most
    active inputs go first, while many rows are left to make up for them.
    """
    size, block = len(matrix_IO), len(matrix_IO) // len(scales_BO)
    order = np.argsort(-np.diag(gram_II), kind="stable")
    backwards = gram_II[np.ix_(order[::-1], order[::-1])].astype(np.float64)
    diagonal = np.diag(backwards)
    backwards[np.diag_indices(size)] += DAMPING * _usual(diagonal) + _ROUNDING * diagonal
    upper = np.linalg.cholesky(backwards)[::-1, ::-1]
    carried = np.ascontiguousarray((upper / np.diag(upper)).T, np.float32)

    exact = np.ascontiguousarray(matrix_IO[order])
    errors, codes = np.empty_like(exact), np.empty(exact.shape, np.uint8)
    for start in range(0, size, _ROWS_AT_ONCE):
        end = min(start + _ROWS_AT_ONCE, size)
        targets = exact[start:end] + carried[start:end, :start] @ errors[:start]
        for k in range(start, end):
            scale, zero = scales_BO[order[k] // block], zeros_BO[order[k] // block]
            target = targets[k - start] + carried[k, start:k] @ errors[start:k]
            codes[order[k]] = row = _codes(target, scale, zero, bits)
            errors[k] = exact[k] - (row - zero) * scale
    return codes


def packed(codes: np.ndarray, bits: int) -> np.ndarray:
    """Along the last axis, the first of two 4-bit codes in the low half of the byte."""
    codes = np.ascontiguousarray(codes, np.uint8)
    if bits == 8:
        return codes
    if codes.shape[-1] % 2:
        codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, 1)])
    return codes[..., 0::2] | codes[..., 1::2] << 4
