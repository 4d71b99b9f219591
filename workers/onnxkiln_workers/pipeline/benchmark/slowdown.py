"""Whether a build is slower than the plain graphs, beyond the noise."""

from onnxkiln_workers.contract.measurements import Benchmark, Interval

# Below these speed-ups, with the whole interval, a result counts as slower and not as noise.
LEAST_OVERALL, LEAST_FOR_ONE = 0.97, 0.90

Part = int | None  # a workload's index, or None for the mean of all


def slowdown(benchmark: Benchmark, slow: set[Part] | None = None) -> str | None:
    """How it is slower, in words, among the `slow` parts if given; None if it is not."""
    slow = slow_parts(benchmark) if slow is None else slow
    if results := [result for index, result in enumerate(benchmark.workloads) if index in slow]:
        worst = min(results, key=lambda result: result.speedup.high)
        name = worst.workload.name
        return f"the workload {name!r} ran at {worst.speedup.value:.2f}x the baseline's speed"
    if slow:
        return f"the workloads ran at {benchmark.speedup.value:.2f}x the baseline's speed"
    return None


def _parts(benchmark: Benchmark) -> dict[Part, tuple[Interval, float]]:
    """Each speed-up, with its limit."""
    parts: dict[Part, tuple[Interval, float]] = {None: (benchmark.speedup, LEAST_OVERALL)}
    return parts | {i: (one.speedup, LEAST_FOR_ONE) for i, one in enumerate(benchmark.workloads)}


def slow_parts(benchmark: Benchmark) -> set[Part]:
    return {part for part, (speedup, least) in _parts(benchmark).items() if speedup.high < least}


def is_cured(benchmark: Benchmark, slow: set[Part]) -> bool:
    """A wide interval is not enough: one noisy measurement would cost an innocent pass."""
    was_slow = (found for part, found in _parts(benchmark).items() if part in slow)
    return not slow_parts(benchmark) and all(speedup.value >= least for speedup, least in was_slow)
