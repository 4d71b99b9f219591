"""Notice an artifact that is slower than the plain export, and find the pass to blame."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxkiln_workers.contract.graphs import GraphReport, PassName
from onnxkiln_workers.contract.measurements import Benchmark, Interval
from onnxkiln_workers.contract.report import DroppedPass
from onnxkiln_workers.pipeline.search import Attempt, Sound, try_passes

# Below these speed-ups, with the whole interval, a result counts as slower and not as noise.
LEAST_OVERALL, LEAST_FOR_ONE = 0.97, 0.90

Graphs = list[GraphReport]
Part = int | None  # a workload's index, or None for the mean of all


@dataclass(frozen=True)
class Timed:
    sound: Sound[Graphs]
    benchmark: Benchmark
    notes: tuple[str, ...] = ()


def slowdown(benchmark: Benchmark) -> str | None:
    """How the artifact is slower, in words; None if it is not."""
    return _in_words(benchmark, _slow_parts(benchmark))


def keep_fast_passes(
    sound: Sound[Graphs], attempt: Attempt[Graphs], measure: Callable[[], Benchmark], named: bool
) -> Timed:
    """Time the artifact; if it is slower twice, leave out as few passes as it takes.

    `measure` times whatever `attempt` built last. Passes that the request `named` all stay.
    """
    if slow := _slow_parts(benchmark := measure()):
        slow &= _slow_parts(benchmark := measure())
    if not (cause := _in_words(benchmark, slow)):
        return Timed(sound, benchmark)
    reason = f"It cost time: with it, {cause}, in two measurements."
    built = sound.passes

    def without(dropped: Sequence[PassName]) -> Timed | None:
        nonlocal built
        built = tuple(name for name in sound.passes if name not in dropped)
        outcome = try_passes(attempt, built)
        if isinstance(outcome, str) or not _is_cured(faster := measure(), slow):
            return None
        costly = [DroppedPass(name=name, reason=reason) for name in dropped]
        return Timed(Sound(*outcome, built, [*sound.dropped, *costly]), faster)

    active = {each.name for graph in sound.result for each in graph.passes if each.changes}
    found = _fewest([] if named else [name for name in sound.passes if name in active], without)
    why = "The request named these passes, so they stay" if named else "No pass causes this"
    result = found or Timed(sound, benchmark, (f"The artifact is slower: {cause}. {why}.",))
    if built != result.sound.passes:
        attempt(result.sound.passes)
    return result


def _fewest(
    suspects: Sequence[PassName], without: Callable[[Sequence[PassName]], Timed | None]
) -> Timed | None:
    """Each alone, then more at once. Later passes first: they build on the earlier ones."""
    for name in reversed(suspects):
        if found := without([name]):
            return found
    for start in reversed(range(len(suspects) - 1)):
        if found := without(dropped := suspects[start:]):
            for name in suspects[start + 1 :]:  # some may only have stood in between
                fewer = [other for other in dropped if other != name]
                if len(fewer) > 1 and (better := without(fewer)):
                    found, dropped = better, fewer
            return found
    return None


def _parts(benchmark: Benchmark) -> dict[Part, tuple[Interval, float]]:
    """Each speed-up, with its limit."""
    parts: dict[Part, tuple[Interval, float]] = {None: (benchmark.speedup, LEAST_OVERALL)}
    return parts | {i: (one.speedup, LEAST_FOR_ONE) for i, one in enumerate(benchmark.workloads)}


def _slow_parts(benchmark: Benchmark) -> set[Part]:
    return {part for part, (speedup, least) in _parts(benchmark).items() if speedup.high < least}


def _is_cured(benchmark: Benchmark, slow: set[Part]) -> bool:
    """A wide interval is not enough: one noisy measurement would cost an innocent pass."""
    was_slow = (found for part, found in _parts(benchmark).items() if part in slow)
    return not _slow_parts(benchmark) and all(speedup.value >= least for speedup, least in was_slow)


def _in_words(benchmark: Benchmark, slow: set[Part]) -> str | None:
    if results := [result for index, result in enumerate(benchmark.workloads) if index in slow]:
        worst = min(results, key=lambda result: result.speedup.high)
        name = worst.workload.name
        return f"the workload {name!r} ran at {worst.speedup.value:.2f}x the plain export's speed"
    if slow:
        return f"the workloads ran at {benchmark.speedup.value:.2f}x the plain export's speed"
    return None
