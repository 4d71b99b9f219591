"""The benchmark stage: the artifact against the plain export, on a quiet host."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, one_line
from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.contract.measurements import Benchmark, Footprint, WorkloadResult
from onnxkiln_workers.contract.progress import Emit, Log
from onnxkiln_workers.contract.request import Workload
from onnxkiln_workers.exporters.inputs.cases import Sampler
from onnxkiln_workers.exporters.inputs.source_model import Subject
from onnxkiln_workers.exporters.inputs.workloads import Load, load_of
from onnxkiln_workers.exporters.onnx_source.onnx_file import read_model
from onnxkiln_workers.passes.run import count_operators
from onnxkiln_workers.pipeline.benchmark.timing import (
    CONFIDENCE,
    Rounds,
    interleave,
    speedup_of,
    timing_of,
)
from onnxkiln_workers.pipeline.runtime.binding import repeatable
from onnxkiln_workers.pipeline.runtime.host_lock import heavy_work, quiet_host
from onnxkiln_workers.pipeline.runtime.machine import cpu_limit
from onnxkiln_workers.pipeline.runtime.runner import ExportedModel, graph_files
from onnxkiln_workers.pipeline.runtime.sessions import require_provider

# The time spent measuring grows with the model's size, between these limits. A fast workload has
# its runs sooner, and a very slow one overruns.
MIN_SECONDS, MAX_SECONDS, SECONDS_PER_MB = 2.0, 20.0, 0.5
# Two sessions of one file differ by a percent or two, by where their memory and threads landed.
# So each side is loaded twice, once first and once second.
LOAD_ORDERS = ((0, 1), (1, 0))


def benchmark(
    subject: Subject,
    baseline: Path,
    optimized: Path,
    workloads: Sequence[Workload],
    provider: Provider,
    emit: Emit,
) -> Benchmark:
    """`baseline` and `optimized` are folders in Optimum's layout."""
    require_provider(provider)
    folders = (baseline, optimized)
    with heavy_work(emit):
        # Reading the files also puts both into the page cache, before their loading is timed.
        sizes, nodes = zip(*(_size_and_nodes(folder) for folder in folders), strict=True)
    budget = min(max(MIN_SECONDS, SECONDS_PER_MB * sizes[0] / 1e6), MAX_SECONDS)
    seconds = budget / len(workloads) / len(LOAD_ORDERS)

    load_ms: tuple[list[float], ...] = ([], [])
    loads: list[Load] = []
    rounds: dict[int, Rounds] = {}

    def sit(order: Sequence[int]) -> None:
        models = {}
        for side in order:
            start = time.perf_counter()
            models[side] = ExportedModel(folders[side], provider, timed=True)
            load_ms[side].append(1000 * (time.perf_counter() - start))
        if not loads:
            sampler = Sampler(subject, models[0].input_names)
            loads.extend(load_of(sampler, workload) for workload in workloads)
        for index, (workload, load) in enumerate(zip(workloads, loads, strict=True)):
            runs = {side: _replay(models[side], load, workload) for side in order}
            rounds[index] = interleave(runs[0], runs[1], seconds, rounds.get(index))

    with quiet_host(emit):
        for order in LOAD_ORDERS:
            sit(order)

    results = list(map(_result, workloads, loads, rounds.values()))
    for result in results:
        emit(Log(message=_summary(result)))
    before, after = (
        Footprint(size_bytes=sizes[side], load_ms=min(load_ms[side]), nodes=nodes[side])
        for side in (0, 1)
    )
    return Benchmark(
        provider=provider,
        threads=cpu_limit(),
        confidence=CONFIDENCE,
        workloads=results,
        speedup=speedup_of(list(rounds.values())),
        baseline=before,
        optimized=after,
    )


def _replay(model: ExportedModel, load: Load, workload: Workload) -> Callable[[], None]:
    """Run the workload once, and return a function that repeats the calls to be timed."""
    try:
        calls = [(call.session, call.feed) for case in load.cases for call in model.run(case)]
    except Exception as error:
        raise KilnError(
            ErrorCode.INVALID_WORKLOAD,
            f"The model cannot run the workload {workload.name!r} ({one_line(error)}). "
            "Ask for a workload with fewer or shorter rows.",
        ) from error
    timed = [repeatable(*call) for call in (calls[-1:] if load.last_call_only else calls)]

    def run() -> None:
        for call in timed:
            call()

    return run


def _result(workload: Workload, load: Load, rounds: Rounds) -> WorkloadResult:
    return WorkloadResult(
        workload=workload,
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


def _size_and_nodes(folder: Path) -> tuple[int, int]:
    files, nodes = set(), 0
    for path in graph_files(folder):
        model, data = read_model(path)
        files |= {path, *data}
        nodes += sum(count_operators(model).values())
    return sum(path.stat().st_size for path in files), nodes
