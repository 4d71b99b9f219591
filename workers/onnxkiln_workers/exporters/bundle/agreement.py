"""What it means for an output to agree with its reference.

Two errors are measured, and the larger one counts:

- the largest difference, over the reference's largest magnitude;
- for each row of the last axis, the median difference over the reference's median spread, both
  taken around the row's own median. An offset that all logits share, or one huge activation,
  inflates the first scale a hundredfold and leaves this one alone.

Some models amplify rounding: the fp32 logits of wav2vec2-base are up to 3e-4 from its own fp64
logits, and no right graph can be closer than that. So a near miss is judged again, against how far
the reference itself moves when its layers are rounded differently.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from onnxkiln_workers.contract.measurements import ParityCase
from onnxkiln_workers.exporters.bundle.stored import Array

Tensors = dict[str, Array]

# fp32 rounding leaves about 1e-6 after a deep model; a wrong mask or scale leaves 1e-2 or more.
BOUND = 1e-4
# A user's CUDA session multiplies in TF32, with 10 bits of mantissa. Parity cases turn that off.
TF32_BOUND = 2e-2
# Rounding is imitated by noise of four units in fp32's last place on each layer's output. A graph
# may be this many times further off than the worst of those runs, and never further than the cap.
JITTER, JITTER_RUNS, NOISE_MARGIN, MAX_BOUND = 2.0**-21, 2, 4, 5e-3
# Past this many values, evenly spaced rows are kept.
MAX_KEPT_VALUES = 8_000_000
# Narrower rows have no meaningful median; wider ones are sampled, as medians are slow.
MIN_ROW, MAX_ROW = 16, 2048
# Rounding grows with a row's offset and with its outliers, so its spread counts as at least this
# share of them.
OFFSET_SHARE, PEAK_SHARE = 3e-2, 1e-3
# A few values (one score, two logits) can all be near zero by chance.
FEW_VALUES = 64
# Masks write the lowest float where they mean minus infinity.
HUGE = 1e30


@dataclass(frozen=True)
class Expected:
    """A reference output: its shape, and the rows of its last axis that are compared."""

    shape: tuple[int, ...]
    rows: Array
    values: Array
    # Whether it is free of NaN everywhere, also in the rows that are not compared.
    clean: bool
    # Whether a row is one position's vector, rather than a run of positions.
    by_row: bool
    # Whether a NaN is the source's answer, to be matched, rather than its failure.
    nan_is_a_value: bool = False

    @property
    def peak(self) -> float:
        if self.values.dtype.kind != "f":
            return 0.0
        magnitude = np.abs(self.values)
        return float(magnitude.max(initial=0, where=magnitude < np.float32(HUGE)))


@dataclass(frozen=True)
class Finding:
    """An error relative to the output's scale, or the reason why there is no number."""

    error: float | None
    detail: str | None = None


UNJUDGED = Finding(0.0, "Shapes, types and finite values only; the accuracy check judges the rest.")


def expect(
    reference: np.ndarray, real: np.ndarray | None = None, limit: int = MAX_KEPT_VALUES
) -> Expected:
    """Keep what is needed of `reference`. `real` marks the unpadded places on its first axes."""
    by_row = reference.ndim > (0 if real is None else real.ndim)
    table = _table(reference, by_row)
    rows = np.arange(len(table))
    if real is not None:
        leading = reference.shape[:-1] if by_row else reference.shape
        marks = real.astype(bool).reshape(real.shape + (1,) * (len(leading) - real.ndim))
        rows = rows[np.broadcast_to(marks, leading).ravel()]
    most = max(2, limit // max(1, table.shape[1]))
    if len(rows) > most:
        rows = rows[np.linspace(0, len(rows) - 1, most).astype(int)]
    return Expected(reference.shape, rows, table[rows], not _has_nan(reference), by_row)


def compare(actual: np.ndarray, expected: Expected, usual_peak: float = 0.0) -> Finding:
    """`usual_peak` is the output's magnitude in other cases, for outputs of only a few values."""
    if mismatch := _mismatch(actual, expected):
        return mismatch
    want = expected.values
    got = _table(actual, expected.by_row)[expected.rows]
    if want.dtype.kind != "f":
        wrong = int((got != want).sum())
        return Finding(None, f"{wrong} of {want.size} values differ") if wrong else Finding(0.0)
    if _has_nan(want):
        if not expected.nan_is_a_value:
            return Finding(None, "the reference itself holds NaN")
        if not np.isnan(got[undefined := np.isnan(want)]).all():
            return Finding(None, "it holds a number where the reference holds NaN")
        got, want = np.where(undefined, 0, got), np.where(undefined, 0, want)
    # NaN at a padded position counts too: it survives the multiplication that masks it.
    if _has_nan(actual if expected.clean else got):
        return Finding(None, "it holds NaN")

    if want.dtype == np.float16:
        got, want = got.astype(np.float32), want.astype(np.float32)
    huge = (np.abs(want) >= np.float32(HUGE)) | (np.abs(got) >= np.float32(HUGE))
    if huge.any():
        if not np.array_equal(got[huge].clip(-HUGE, HUGE), want[huge].clip(-HUGE, HUGE)):
            return Finding(None, "it is infinite where the reference is not, or the reverse")
        got, want = np.where(huge, 0, got), np.where(huge, 0, want)

    difference = got - want
    largest = float(np.abs(difference).max(initial=0))
    if largest == 0:
        return Finding(0.0)
    peak = max(float(np.abs(want).max()), usual_peak if want.size < FEW_VALUES else 0.0)
    if peak == 0:
        return Finding(largest)  # all zeros have no scale
    return Finding(max(largest / peak, _row_error(difference, want, peak)))


def soundness(actual: np.ndarray, expected: Expected, may_be_half: bool = False) -> Finding:
    """What an output of lower precision must share with the source's, whatever its numbers."""
    if mismatch := _mismatch(actual, expected, may_be_half):
        return mismatch
    want = expected.values
    if want.dtype.kind != "f" or not expected.clean or np.isfinite(actual).all():
        return UNJUDGED
    # At a padded position too: NaN survives the multiplication that masks it.
    if np.isnan(actual).any():
        return Finding(None, "it holds NaN")
    is_masked = np.abs(want).max(initial=0) >= HUGE
    return UNJUDGED if is_masked else Finding(None, "it overflows")


def _mismatch(actual: np.ndarray, expected: Expected, may_be_half: bool = False) -> Finding | None:
    wanted = expected.values.dtype
    if actual.shape != expected.shape:
        return Finding(None, f"its shape is {actual.shape}, not {expected.shape}")
    is_text = actual.dtype.kind == wanted.kind == "U"  # whose type holds its length
    if actual.dtype != wanted and not is_text and not (may_be_half and actual.dtype == np.float16):
        return Finding(None, f"its type is {actual.dtype}, not {wanted}")
    return None


def judge(case: str, output: str, findings: Iterable[Finding], bound: float = BOUND) -> ParityCase:
    """One line of the report, from the worst of the findings."""
    worst = max(findings, key=lambda finding: np.inf if finding.error is None else finding.error)
    passed = worst.error is not None and worst.error <= bound
    return ParityCase(
        name=case, output=output, error=worst.error, bound=bound, passed=passed, detail=worst.detail
    )


def is_near_miss(case: ParityCase) -> bool:
    return not case.passed and case.error is not None and case.error <= MAX_BOUND


def bound_for(noise: Iterable[Finding]) -> float:
    """The bound for an output that rounding alone moves by `noise`."""
    worst = max((finding.error or 0.0 for finding in noise), default=0.0)
    return min(max(BOUND, NOISE_MARGIN * worst), MAX_BOUND)


def widening_note(cases: Iterable[ParityCase], least: float = BOUND) -> list[str]:
    """For the report, if any bound was widened."""
    widest = max((case.bound for case in cases if case.passed), default=least)
    note = (
        "This model amplifies rounding, so some parity cases are bounded by its own measured "
        f"noise, at most {widest:.1e}, in place of {least:.0e}."
    )
    return [note] if widest > least else []


def distance(other: Expected, expected: Expected, usual_peak: float = 0.0) -> Finding:
    """Compare two references of one output, at the rows that were kept of both."""
    kept = replace(expect(expected.values), nan_is_a_value=expected.nan_is_a_value)
    return compare(other.values, kept, usual_peak)


def _row_error(difference: np.ndarray, want: np.ndarray, peak: float) -> float:
    width = want.shape[1]
    if width < MIN_ROW:
        return 0.0
    stride = -(-width // MAX_ROW)
    offset, spread = _centre_and_spread(want[:, ::stride])
    _, error = _centre_and_spread(difference[:, ::stride])
    floor = max(float(np.median(spread)), PEAK_SHARE * peak)
    return float((error / np.maximum(spread, OFFSET_SHARE * np.abs(offset)).clip(floor)).max())


def _centre_and_spread(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    centre = np.median(rows, axis=1)
    return centre, np.median(np.abs(rows - centre[:, None]), axis=1)


def _table(array: np.ndarray, by_row: bool) -> np.ndarray:
    if by_row:
        return array.reshape(int(np.prod(array.shape[:-1])), array.shape[-1])
    return array.reshape(array.size, 1)


def _has_nan(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and array.size > 0 and bool(np.isnan(array.max()))
