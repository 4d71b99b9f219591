"""Time a build against the bundle's plain graphs, on a quiet host."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import geometric_mean
from timeit import timeit

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, one_line
from onnxkiln_workers.contract.measurements import Benchmark, Footprint, WorkloadResult
from onnxkiln_workers.contract.orders import Goal
from onnxkiln_workers.contract.progress import Emit, Log
from onnxkiln_workers.exporters.bundle.cases import Load
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.passes.run import count_operators
from onnxkiln_workers.pipeline.benchmark.overtime import overtime
from onnxkiln_workers.pipeline.benchmark.slowdown import LEAST_FOR_ONE, LEAST_OVERALL
from onnxkiln_workers.pipeline.benchmark.timing import (
    CONFIDENCE,
    LONG_RUN_SECONDS,
    MAX_RUNS,
    MIN_ROUNDS,
    Rounds,
    interleave,
    speedup_of,
    timing_of,
)
from onnxkiln_workers.pipeline.runtime.binding import repeatable
from onnxkiln_workers.pipeline.runtime.graph_files import data_file, load_graph
from onnxkiln_workers.pipeline.runtime.host_lock import heavy_work, quiet_host
from onnxkiln_workers.pipeline.runtime.machine import cpu_limit, release_free_memory
from onnxkiln_workers.pipeline.runtime.progress import counted, doing
from onnxkiln_workers.pipeline.runtime.runner import GraphRunner
from onnxkiln_workers.reporting.gates import undecided_workloads
from onnxkiln_workers.targets import Target

# The time spent measuring grows with the model's size, between these limits. A fast workload has
# its runs sooner, and a very slow one overruns.
MIN_SECONDS, MAX_SECONDS, SECONDS_PER_MB = 2.0, 20.0, 0.5
# Two sessions of one file differ by a percent or two, by where their memory and threads landed.
# So each side is loaded twice, once first and once second.
LOAD_ORDERS = ((0, 1), (1, 0))


@dataclass
class Sittings:
    """One build's measurements so far, to which more can be added."""

    bundle: Bundle
    folder: Path
    target: Target
    rounds: dict[int, Rounds] = field(default_factory=dict)  # by the workload's index
    load_ms: tuple[list[float], ...] = field(default_factory=lambda: ([], []))

    def add(self, loads: Mapping[int, Load], seconds: float, max_runs: int = MAX_RUNS) -> None:
        each = seconds / len(loads) / len(LOAD_ORDERS)
        for turn, order in enumerate(LOAD_ORDERS):
            runners = {side: self._load(side) for side in order}
            release_free_memory()
            for done, (index, load) in enumerate(loads.items(), turn * len(loads) + 1):
                doing("timing", done, len(loads) * len(LOAD_ORDERS))
                self._sit(runners, index, load, each, max_runs)
            del runners  # before the next two are loaded

    def _load(self, side: int) -> GraphRunner:
        doing("loading the graphs")
        release_free_memory()
        folder, start = (self.bundle.plain, self.folder)[side], time.perf_counter()
        runner = GraphRunner(folder, self.bundle.manifest.graphs, self.target, timed=True)
        self.load_ms[side].append(1000 * (time.perf_counter() - start))
        return runner

    def _sit(
        self, runners: Mapping[int, GraphRunner], index: int, load: Load, seconds: float, runs: int
    ) -> None:
        # In the order BA, as the warm-up that follows is AB.
        (optimized, its), (plain, own) = (_replay(runners[side], load) for side in (1, 0))
        self.rounds[index] = interleave(
            plain, optimized, seconds, self.rounds.get(index), (own, its), time.perf_counter, runs
        )


def benchmark(
    bundle: Bundle,
    folder: Path,
    target: Target,
    emit: Emit,
    kept: dict[Path, Sittings] | None = None,
) -> Benchmark:
    """`kept` gets the sittings, for `measure_longer`."""
    graphs, loads, folders = bundle.manifest.graphs, bundle.loads(), (bundle.plain, folder)
    with heavy_work(emit):
        # Reading the files also puts both into the page cache, before their loading is timed.
        sizes, nodes = zip(*(_size_and_nodes(side, graphs) for side in folders), strict=True)
    budget = min(max(MIN_SECONDS, SECONDS_PER_MB * sizes[0] / 1e6), MAX_SECONDS)
    sittings = Sittings(bundle, folder, target)
    with quiet_host(emit):
        sittings.add(dict(enumerate(loads)), budget)
    if kept is not None:
        kept[folder] = sittings
    results = list(map(_result, loads, sittings.rounds.values()))
    for result in results:
        emit(Log(message=_summary(result)))
    before, after = (
        Footprint(size_bytes=sizes[side], load_ms=min(sittings.load_ms[side]), nodes=nodes[side])
        for side in (0, 1)
    )
    return Benchmark(
        provider=target.provider,
        threads=cpu_limit(),
        confidence=CONFIDENCE,
        workloads=results,
        speedup=speedup_of(list(sittings.rounds.values())),
        baseline=before,
        optimized=after,
    )


def measure_longer(
    sittings: Sittings, found: Benchmark, goals: Sequence[Goal], emit: Emit
) -> Benchmark:
    """With more rounds of each workload on which a gate is undecided."""
    results = list(found.workloads)
    if not undecided_workloads(goals, results):
        return found
    loads = dict(enumerate(sittings.bundle.loads()))
    with quiet_host(emit):
        for seconds, max_runs in overtime(lambda: undecided_workloads(goals, results), emit):
            names = undecided_workloads(goals, results)
            chosen = {index: load for index, load in loads.items() if load.workload.name in names}
            sittings.add(chosen, seconds, max_runs)
            for index, load in chosen.items():
                results[index] = _result(load, sittings.rounds[index])
                emit(Log(message=_summary(results[index])))
    speedup = speedup_of(list(sittings.rounds.values()))
    return found.model_copy(update={"workloads": results, "speedup": speedup})


def may_be_slower(bundle: Bundle, folder: Path, target: Target, emit: Emit) -> bool:
    """Whether a benchmark could find it slower. One good round of each workload says no."""
    best = []
    with quiet_host(emit):
        doing("loading the graphs")
        graphs = bundle.manifest.graphs
        runners = [GraphRunner(side, graphs, target, timed=True) for side in (bundle.plain, folder)]
        for load in counted(bundle.loads(), "timing in fp32"):
            (plain, own), (optimized, its) = (_replay(runner, load) for runner in runners)
            ratios = [own / its] if min(own, its) > LONG_RUN_SECONDS else []
            while len(ratios) < MIN_ROUNDS and max(ratios, default=0) < LEAST_OVERALL:
                ratios.append(timeit(plain, number=1) / timeit(optimized, number=1))
            best.append(max(ratios))
    return min(best) < LEAST_FOR_ONE or geometric_mean(best) < LEAST_OVERALL


def _replay(runner: GraphRunner, load: Load) -> tuple[Callable[[], None], float]:
    """Run the workload once: a function that repeats the calls to be timed, and their time."""
    try:
        calls = [replace(call, outputs={}) for case in load.cases for call in runner.run(case)]
    except Exception as error:
        raise KilnError(
            ErrorCode.INVALID_WORKLOAD,
            f"The model cannot run the workload {load.workload.name!r} ({one_line(error)}). "
            "Ask for a workload with fewer or shorter rows.",
        ) from error
    calls = calls[-1:] if load.last_call_only else calls
    timed = [repeatable(call.session, call.feed) for call in calls]

    def run() -> None:
        for call in timed:
            call()

    return run, sum(call.seconds for call in calls)


def _result(load: Load, rounds: Rounds) -> WorkloadResult:
    return WorkloadResult(
        workload=load.workload,
        throughput_unit=load.unit,
        baseline=timing_of(rounds.baseline, load.items),
        optimized=timing_of(rounds.optimized, load.items),
        speedup=speedup_of([rounds]),
    )


def _summary(result: WorkloadResult) -> str:
    before, after, gain = result.baseline.p50_ms, result.optimized.p50_ms, result.speedup
    noise = ", within the noise" if gain.low <= 1 <= gain.high else ""
    return (
        f"{result.workload.name}: {before.value:.2f} ms to {after.value:.2f} ms, "
        f"{gain.value:.2f}x ({gain.low:.2f} to {gain.high:.2f}){noise}, "
        f"{result.optimized.runs} runs"
    )


def _size_and_nodes(folder: Path, graphs: Sequence[Graph]) -> tuple[int, int]:
    paths = [folder / graph.file for graph in graphs]
    nodes = sum(sum(count_operators(load_graph(path)).values()) for path in paths)
    files = (file for path in paths for file in (path, data_file(path)) if file.exists())
    return sum(file.stat().st_size for file in files), nodes
