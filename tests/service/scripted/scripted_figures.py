"""A report's figures, made to order."""

from datetime import UTC, datetime

from onnxkiln_workers.contract.graphs import AttentionBlock, GraphReport
from onnxkiln_workers.contract.measurements import (
    Benchmark,
    Footprint,
    Generation,
    GenerationTiming,
    Interval,
    Parity,
    Timing,
    WorkloadResult,
)
from onnxkiln_workers.contract.report import FileEntry, Machine, Report, Source
from onnxkiln_workers.contract.request import Workload

PLAIN_MS = 10


def benchmark(**latencies):
    """Each workload is (milliseconds, half the width of their interval)."""
    results = [
        WorkloadResult(
            workload=Workload(name=name, lengths=[8]),
            throughput_unit="tokens/s",
            baseline=_timing(PLAIN_MS, 0),
            optimized=_timing(ms, noise),
            speedup=Interval(
                value=PLAIN_MS / ms, low=PLAIN_MS / (ms + noise), high=PLAIN_MS / (ms - noise)
            ),
        )
        for name, (ms, noise) in latencies.items()
    ]
    return Benchmark(
        provider="cpu",
        threads=1,
        confidence=0.95,
        workloads=results,
        speedup=results[0].speedup,
        baseline=Footprint(size_bytes=2000, load_ms=1, nodes=9),
        optimized=Footprint(size_bytes=900, load_ms=1, nodes=3),
    )


def generation():
    """The artifact's first token takes 40 ms and the rest come at 50 a second, give or take 10%."""

    def around(value):
        return Interval(value=value, low=0.9 * value, high=1.1 * value)

    def timing(ms, rate):
        figures = {"first_token_ms": ms, "tokens_per_second": rate, "total_ms": ms + 31_000 / rate}
        return GenerationTiming(runs=5, **{name: around(v) for name, v in figures.items()})

    return Generation(
        loader="onnx_generation.py",
        prompt_tokens=128,
        new_tokens=32,
        baseline=timing(80, 25),
        optimized=timing(40, 50),
        speedup=around(2),
    )


def attention(fused, left, reason="Its mask is not understood."):
    blocks = [AttentionBlock(name="a", fused=True)] * fused
    blocks += [AttentionBlock(name="b", fused=False, reason=reason)] * left
    counts = {"nodes_before": 9, "nodes_after": 3, "operators_before": {}, "operators_after": {}}
    return [
        GraphReport(file="model.onnx", opsets={}, passes=[], attention=blocks, expands=[], **counts)
    ]


def report(model_id="a/b", commit=None, task="fill-mask", cpu="any", memory=1, **fields):
    defaults = {
        "graphs": attention(fused=3, left=1),
        "benchmark": benchmark(single=(5, 0.1)),
        "files": [FileEntry(path=str(size), size_bytes=size, sha256="") for size in (900, 100)],
    }
    return Report(
        created_at=datetime.now(UTC),
        source=Source(model_id=model_id, commit=commit, task=task, model_type="bert"),
        precision="fp32",
        versions={},
        machine=Machine(cpu=cpu, cores=1, memory_bytes=memory, platform="any"),
        parity=Parity(passed=True, cases=[]),
        **defaults | fields,
    )


def _timing(ms, noise):
    median = Interval(value=ms, low=ms - noise, high=ms + noise)
    return Timing(runs=20, p50_ms=median, p90_ms=None, p99_ms=None, throughput=1)
