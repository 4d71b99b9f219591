"""A report in a few lines."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from onnxkiln.cli.text import printable, size
from onnxkiln_workers.contract.accuracy import MetricResult
from onnxkiln_workers.contract.gates import GateResult
from onnxkiln_workers.contract.graphs import GraphReport
from onnxkiln_workers.contract.measurements import Benchmark, Parity
from onnxkiln_workers.contract.report import Candidate, Report, RewriteReport
from onnxkiln_workers.reporting.captions import allowed, basis, gain, measured, outcome, shares

_MAX_LISTED = 5

Line = tuple[str, str]


def summarize(
    report: Report | RewriteReport,
    output: Path | None,
    gates: Sequence[GateResult] = (),
    reused_from: str | None = None,
) -> str:
    """`output` is where the files are; None if the run delivered none."""
    lines: list[Line] = []
    if isinstance(report, Report):
        source = report.source
        commit = f" at {source.commit[:8]}" if source.commit else ""
        lines.append(("Model", f"{source.model_id}{commit}, {source.task}, {report.precision}"))
    lines += reuse_lines(reused_from)
    lines += _graphs(report.graphs)
    lines += [("Dropped", f"{d.name}: {d.reason}") for d in report.dropped_passes]
    lines += parity_lines(report.parity)
    if isinstance(report, Report):
        lines += [*_accuracy(report), *layer_lines(report), *_candidates(report)]
        lines += [("GPU", report.machine.gpu)] if report.machine.gpu else []
        lines += fallback_lines(report)
    benchmark = report.benchmark if isinstance(report, Report) else None
    if benchmark:
        lines += _benchmark(benchmark)
    elif report.files:
        lines.append(("Size", size(sum(file.size_bytes for file in report.files))))
    lines += [("Note", note) for note in report.notes]
    lines += _gates(gates)
    if output:
        lines.append(("Files", str(output)))
    return _text(lines)


def summarize_gates(gates: Sequence[GateResult]) -> str:
    return _text(_gates(gates))


def _text(lines: Sequence[Line]) -> str:
    return printable("\n".join(f"{label:<10} {text}" for label, text in lines))


def _gates(gates: Sequence[GateResult]) -> list[Line]:
    return [("Gate", f"{gate.gate} {gate.verdict}. {gate.message}") for gate in gates]


def _graphs(graphs: Sequence[GraphReport]) -> Iterator[Line]:
    if not graphs:
        return
    blocks = [block for graph in graphs for block in graph.attention]
    yield "Attention", f"{sum(block.fused for block in blocks)} of {len(blocks)} blocks fused"
    reasons = Counter(block.reason for block in blocks if not block.fused)
    for reason, count in reasons.most_common(_MAX_LISTED):
        yield "", f"{count} left: {reason}"
    if expands := [expand for graph in graphs for expand in graph.expands]:
        yield "Expands", f"{sum(expand.removed for expand in expands)} of {len(expands)} removed"
    before = sum(graph.nodes_before for graph in graphs)
    yield "Nodes", f"{before:,} -> {sum(graph.nodes_after for graph in graphs):,}"


def parity_lines(parity: Parity) -> Iterator[Line]:
    if parity.passed:
        errors = [(c.error, c.bound) for c in parity.cases if c.error is not None and c.bound > 0]
        worst = max(errors, key=lambda case: case[0] / case[1], default=None)
        closest = f"; worst error {worst[0]:.1e} against a bound of {worst[1]:.1e}" if worst else ""
        yield "Parity", f"passed {len(parity.cases)} checks{closest}"
        return
    failed = [case for case in parity.cases if not case.passed]
    yield "Parity", f"FAILED {len(failed)} of {len(parity.cases)} checks"
    for case in failed[:_MAX_LISTED]:
        found = case.detail if case.error is None else f"{case.error:.1e} > {case.bound:.1e}"
        yield "", f"{case.name}, {case.output}: {found}"


def reuse_lines(reused_from: str | None) -> Iterator[Line]:
    if reused_from:
        yield "Reused", f"the run of job {reused_from}; --force runs it again"


def _accuracy(report: Report) -> Iterator[Line]:
    if accuracy := report.accuracy:
        yield "Accuracy", f"{'passed' if accuracy.passed else 'FAILED'}. {basis(accuracy)}"
        for result in accuracy.metrics:
            yield "", figure(result) + ("" if result.passed else " FAILED")


def figure(result: MetricResult) -> str:
    return f"{result.metric} {measured(result)} ({allowed(result)})"


def layer_lines(report: Report) -> Iterator[Line]:
    parts = [
        f"{share.layers} in {share.precision} ({share.part:.0%} of the weights)"
        for share in shares(report.layers)
    ]
    if parts:
        yield "Layers", ", ".join(parts)
    kept = [layer for layer in report.layers if layer.reason]
    for layer in kept[:_MAX_LISTED]:
        yield "", f"{layer.name} in {layer.precision}: {layer.reason}"
    if len(kept) > _MAX_LISTED:
        yield (
            "",
            f"{len(kept) - _MAX_LISTED} more are kept above {report.precision}; see the report",
        )


def _candidates(report: Report) -> Iterator[Line]:
    for candidate in report.candidates:
        precision, result, *figures = candidate_cells(candidate)
        yield "Candidate", f"{precision} {result}: {'; '.join(filter(None, figures))}"


def candidate_cells(candidate: Candidate) -> tuple[str, ...]:
    """Its precision, outcome, speed-up, accuracy, size, and why it was not delivered."""
    metrics = candidate.accuracy.metrics if candidate.accuracy else []
    telling = [result for result in metrics if not result.passed] or metrics[:1]
    return (
        candidate.precision,
        outcome(candidate),
        gain(candidate.speedup) if candidate.speedup else "",
        ", ".join(map(figure, telling)),
        size(candidate.size_bytes) if candidate.size_bytes else "",
        candidate.reason or "",
    )


def fallback_lines(report: Report) -> Iterator[Line]:
    if operators := Counter(fallback.operator for fallback in report.fallbacks):
        counts = ", ".join(f"{count} {name}" for name, count in operators.most_common())
        yield "On the CPU", f"{counts}; the report names each node"


def _benchmark(benchmark: Benchmark) -> Iterator[Line]:
    where = f"on {benchmark.provider} with {benchmark.threads} threads"
    yield "Speed-up", f"{gain(benchmark.speedup)} over the plain export, {where}"
    for result in benchmark.workloads:
        times = f"{result.baseline.p50_ms.value:.2f} -> {result.optimized.p50_ms.value:.2f} ms"
        yield "", f"{result.workload.name}: {times}, {gain(result.speedup)}"
    yield "Size", f"{size(benchmark.baseline.size_bytes)} -> {size(benchmark.optimized.size_bytes)}"
