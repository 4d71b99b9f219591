"""Time two things against each other, and say how sure the figures are.

The two take turns in short rounds, so a slow moment of the machine falls on both. Runs within a
round are not independent; the intervals therefore come from resampling whole rounds.
"""

import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxkiln_workers.contract.measurements import Interval, Timing

CONFIDENCE = 0.95
RESAMPLES = 2000
WARM_UP_RUNS = 3
# What a warm-up removes is lost in a run as long as this, so there it counts like any other.
LONG_RUN_SECONDS = 1.0
# In each sitting. Fewer give no interval worth the name, so these are run whatever they cost.
MIN_ROUNDS = 3
# What a round takes from each side, where single runs are shorter than that.
TURN_SECONDS, MAX_RUNS_PER_TURN = 0.05, 10
# A percentile is reported once this many runs lie beyond it: p90 from 50 runs, p99 from 500.
RUNS_BEYOND = 5
MAX_RUNS = 250  # in each sitting


@dataclass(frozen=True)
class Rounds:
    """Seconds for each run, as (round, run within it)."""

    baseline: np.ndarray
    optimized: np.ndarray

    def after(self, earlier: "Rounds | None") -> "Rounds":
        if earlier is None:
            return self
        return Rounds(
            np.vstack([earlier.baseline, self.baseline]),
            np.vstack([earlier.optimized, self.optimized]),
        )


def interleave(
    baseline: Callable[[], object],
    optimized: Callable[[], object],
    seconds: float,
    earlier: Rounds | None = None,
    first: Sequence[float] | None = None,
    clock: Callable[[], float] = time.perf_counter,
    max_runs: int = MAX_RUNS,
) -> Rounds:
    """One sitting: warm both up, then alternate for about `seconds`, or until there are enough
    runs. The rounds are added to those of an `earlier` sitting. `first` is the time of each
    side's first run, if the caller has made one."""
    deadline = clock() + seconds

    def timed(run: Callable[[], object]) -> float:
        start = clock()
        run()
        return clock() - start

    sides = (baseline, optimized)
    warm_up = [] if first is None else [first]
    for _ in range(WARM_UP_RUNS):
        warm_up.append([timed(run) for run in sides])
        if (slower := max(warm_up[-1])) > seconds / MIN_ROUNDS:
            break
    per_turn = int(np.clip(TURN_SECONDS // max(slower, 1e-9), 1, MAX_RUNS_PER_TURN))
    before = 0
    if earlier is not None:
        before, per_turn = earlier.baseline.shape

    counted = warm_up if per_turn == 1 and min(warm_up[-1]) > LONG_RUN_SECONDS else []
    turns = [[[runs[side]] for runs in counted] for side in (0, 1)]
    collecting = gc.isenabled()
    gc.disable()
    try:
        while (done := len(turns[0])) < MIN_ROUNDS or (
            done * per_turn < max_runs and clock() < deadline
        ):
            # AB, BA, AB...: neither always runs on the caches that the other left.
            for side in (0, 1) if (before + done) % 2 == 0 else (1, 0):
                turns[side].append([timed(sides[side]) for _ in range(per_turn)])
    finally:
        if collecting:
            gc.enable()
    return Rounds(np.array(turns[0]), np.array(turns[1])).after(earlier)


def timing_of(seconds: np.ndarray, items: int) -> Timing:
    """`items` is what one run processes, in the workload's unit."""
    ms = 1000 * seconds

    def percentile(rank: int) -> float | None:
        enough = ms.size * (100 - rank) >= 100 * RUNS_BEYOND
        return float(np.percentile(ms, rank)) if enough else None

    return Timing(
        runs=ms.size,
        p50_ms=median_of(ms),
        p90_ms=percentile(90),
        p99_ms=percentile(99),
        throughput=items / float(seconds.mean()),
    )


def median_of(rounds: np.ndarray) -> Interval:
    return _interval(np.median(rounds), _resampled_medians(rounds, seed=0))


def speedup_of(workloads: Sequence[Rounds]) -> Interval:
    """The ratio of the medians; over several workloads, its geometric mean."""
    ratios = [np.median(r.baseline) / np.median(r.optimized) for r in workloads]
    # The same seed draws the same rounds from both sides, which cancels the noise that they share.
    resampled = [
        _resampled_medians(rounds.baseline, seed) / _resampled_medians(rounds.optimized, seed)
        for seed, rounds in enumerate(workloads)
    ]
    return _interval(np.exp(np.log(ratios).mean()), np.exp(np.log(resampled).mean(axis=0)))


def _resampled_medians(rounds: np.ndarray, seed: int) -> np.ndarray:
    drawn = np.random.default_rng(seed).integers(len(rounds), size=(RESAMPLES, len(rounds)))
    return np.median(rounds[drawn].reshape(RESAMPLES, -1), axis=1, overwrite_input=True)


def _interval(value: float, resampled: np.ndarray) -> Interval:
    low, high = np.quantile(resampled, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Interval(value=value, low=min(low, value), high=max(high, value))
