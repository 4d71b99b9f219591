"""Notice an artifact that is slower than the plain export, and find the pass to blame."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from workers.contract.graphs import GraphReport, PassName
from workers.contract.measurements import Benchmark
from workers.contract.report import DroppedPass
from workers.pipeline.faulty_pass import Attempt, Sound

# Below these speed-ups, with the whole interval, a result counts as slower and not as noise.
LEAST_OVERALL, LEAST_FOR_ONE = 0.97, 0.90

Graphs = list[GraphReport]


@dataclass(frozen=True)
class Timed:
    sound: Sound[Graphs]
    benchmark: Benchmark
    notes: tuple[str, ...] = ()


def slowdown(benchmark: Benchmark) -> str | None:
    """How the artifact is slower, in words; None if it is not."""
    worst = min(benchmark.workloads, key=lambda result: result.speedup.high)
    if worst.speedup.high < LEAST_FOR_ONE:
        name = worst.workload.name
        return f"the workload {name!r} ran at {worst.speedup.value:.2f}x the plain export's speed"
    if benchmark.speedup.high < LEAST_OVERALL:
        return f"the workloads ran at {benchmark.speedup.value:.2f}x the plain export's speed"
    return None


def keep_fast_passes(
    sound: Sound[Graphs], attempt: Attempt[Graphs], measure: Callable[[], Benchmark], named: bool
) -> Timed:
    """Time the artifact; if it is slower twice, leave out as few passes as it takes.

    `measure` times whatever `attempt` built last. Passes that the request `named` all stay.
    """
    benchmark = measure()
    if not slowdown(benchmark) or not (cause := slowdown(benchmark := measure())):
        return Timed(sound, benchmark)
    active = {each.name for graph in sound.result for each in graph.passes if each.changes}
    suspects = [] if named else [name for name in sound.passes if name in active]
    for dropped in _ever_more(suspects):
        kept = tuple(name for name in sound.passes if name not in dropped)
        graphs, parity = attempt(kept)
        if parity.passed and not slowdown(faster := measure()):
            reason = f"It cost time: with it, {cause}, in two measurements."
            costly = [DroppedPass(name=name, reason=reason) for name in dropped]
            return Timed(Sound(graphs, parity, kept, [*sound.dropped, *costly]), faster)
    if suspects:
        attempt(sound.passes)  # no pass is to blame, so all go back in
    why = "The request named these passes, so they stay" if named else "No pass causes this"
    return Timed(sound, benchmark, (f"The artifact is slower: {cause}. {why}.",))


def _ever_more(suspects: Sequence[PassName]) -> Iterator[Sequence[PassName]]:
    """Each alone, then more at once. Later passes first: they build on the earlier ones."""
    yield from ([name] for name in reversed(suspects))
    yield from (suspects[start:] for start in reversed(range(len(suspects) - 1)))
