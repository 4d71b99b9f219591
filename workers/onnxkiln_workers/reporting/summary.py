"""A result in a few labelled lines, or in one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from onnxkiln_workers.contract.gates import GateResult
from onnxkiln_workers.contract.graphs import GraphReport
from onnxkiln_workers.contract.job import Job
from onnxkiln_workers.contract.measurements import Benchmark, Parity
from onnxkiln_workers.contract.report import Report, RewriteReport
from onnxkiln_workers.reporting import gate_wording, generation, targets
from onnxkiln_workers.reporting.captions import (
    against_bound,
    artifact_bytes,
    basis,
    candidate_cells,
    fallback_counts,
    fused_count,
    gain,
    plural,
    printable,
    reference,
    score_lines,
    shares,
    size,
    task_and_precision,
)
from onnxkiln_workers.reporting.findings import worst_case
from onnxkiln_workers.reporting.sample_files import how_read

_MAX_LISTED = 5

Line = tuple[str, str]


def summarize(
    report: Report | RewriteReport | None,
    output: Path | None,
    gates: Sequence[GateResult] = (),
    reused_from: str | None = None,
) -> str:
    """`output` is where the files are; None if the run delivered none."""
    lines = list(_report_lines(report, reused_from)) if report else []
    lines += [("Gate", f"{g.gate} {gate_wording.outcome_of(g)}. {g.message}") for g in gates]
    lines += [("Files", str(output))] if output else []
    return printable("\n".join(f"{label:<10} {text}" for label, text in lines))


def _report_lines(report: Report | RewriteReport, reused_from: str | None) -> Iterator[Line]:
    if isinstance(report, Report):
        commit = f" at {report.source.commit[:8]}" if report.source.commit else ""
        yield "Model", ", ".join((report.source.model_id + commit, *task_and_precision(report)))
        if base := report.source.base:
            yield "Base", base.model_id + (f" at {base.commit[:8]}" if base.commit else "")
    yield from reuse_lines(reused_from)
    yield from _graphs(report.graphs)
    yield from dropped_lines(report)
    yield from parity_lines(report.parity)
    if isinstance(report, Report):
        yield from (*_accuracy(report), *layer_lines(report), *_candidates(report))
        yield from [("GPU", report.machine.gpu)] if report.machine.gpu else []
        yield from (*fallback_lines(report), *_speed(report))
    yield from size_lines(report, "->")
    yield from target_lines(report)
    yield from (("Note", note) for note in report.notes)


def target_lines(report: Report | RewriteReport) -> Iterator[Line]:
    if runtime := targets.runs_on(report):
        yield "Runs on", runtime
    if checked := targets.checked_in(report):
        yield "Checked in", checked
    yield from (("Cost", cost) for cost in targets.costs(report))


def _graphs(graphs: Sequence[GraphReport]) -> Iterator[Line]:
    if not graphs:
        return
    heading, *reasons = attention_lines(graphs, _MAX_LISTED)
    yield heading
    yield from (("", f"{label}: {reason}") for label, reason in reasons)
    if expands := [expand for graph in graphs for expand in graph.expands]:
        yield "Expands", f"{sum(expand.removed for expand in expands)} of {len(expands)} removed"
    before = sum(graph.nodes_before for graph in graphs)
    yield "Nodes", f"{before:,} -> {sum(graph.nodes_after for graph in graphs):,}"


def attention_lines(graphs: Sequence[GraphReport], max_reasons: int) -> Iterator[Line]:
    """A block that came fused has a reason too."""
    yield "Attention", "{} of {} blocks fused".format(*fused_count(graphs))
    reasons = Counter((b.fused, b.reason) for graph in graphs for b in graph.attention if b.reason)
    for (fused, reason), count in reasons.most_common(max_reasons):
        yield f"{count} {'fused' if fused else 'left'}", reason


def dropped_lines(report: Report | RewriteReport) -> list[Line]:
    return [("Dropped", f"{one.name}: {one.reason}") for one in report.dropped_passes]


def size_lines(report: Report | RewriteReport, arrow: str) -> Iterator[Line]:
    if isinstance(report, Report) and (timed := report.benchmark):
        graphs = f"{size(timed.baseline.size_bytes)} {arrow} {size(timed.optimized.size_bytes)}"
        whole = f"; {size(artifact_bytes(report))} in all files" if report.files else ""
        yield "Size", f"{graphs} in graphs{whole}"
    elif report.files:
        yield "Size", f"{size(artifact_bytes(report))} in all files"


def parity_lines(parity: Parity) -> Iterator[Line]:
    if parity.passed:
        worst, closest = worst_case(parity), ""
        if worst:
            closest = "; worst error {} against a bound of {}".format(*worst.figures)
        yield "Parity", f"passed {len(parity.cases)} checks{closest}"
        return
    failed = [case for case in parity.cases if not case.passed]
    yield "Parity", f"FAILED {len(failed)} of {len(parity.cases)} checks"
    for case in failed[:_MAX_LISTED]:
        found = case.detail if case.error is None else " > ".join(case.figures)
        yield "", f"{case.name}, {case.output}: {found}"


def reuse_lines(reused_from: str | None) -> Iterator[Line]:
    if reused_from:
        yield "Reused", f"the run of job {reused_from}; --force runs it again"


def _accuracy(report: Report) -> Iterator[Line]:
    if accuracy := report.accuracy:
        yield (
            "Accuracy",
            f"{'passed' if accuracy.passed else 'FAILED'}. {basis(accuracy, report.source)}",
        )
        for result in accuracy.results:
            yield "", against_bound(result) + ("" if result.passed else " FAILED")
        if how := how_read(accuracy.sample_file):
            yield "Samples", how
        yield from score_lines(accuracy, report.source)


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
    if (more := len(kept) - _MAX_LISTED) > 0:
        yield "", f"{more} more are kept above {report.precision}; see the report"


def _candidates(report: Report) -> Iterator[Line]:
    for candidate in report.candidates:
        precision, result, *figures = candidate_cells(candidate)
        yield "Candidate", f"{precision} {result}: {'; '.join(filter(None, figures))}"


def fallback_lines(report: Report) -> Iterator[Line]:
    if report.fallbacks:
        yield "On the CPU", f"{fallback_counts(report)}; the report names each node"


def overall_gain(report: Report, benchmark: Benchmark) -> str:
    return f"{gain(benchmark.speedup)} over {reference(report.source).speed}"


def _speed(report: Report) -> Iterator[Line]:
    if benchmark := report.benchmark:
        where = f"on {benchmark.provider} with {plural(benchmark.threads, 'thread')}"
        yield "Speed-up", f"{overall_gain(report, benchmark)}, {where}"
        for result in benchmark.workloads:
            times = f"{result.baseline.p50_ms.value:.2f} -> {result.optimized.p50_ms.value:.2f} ms"
            yield "", f"{result.workload.name}: {times}, {gain(result.speedup)}"
    if timed := generation.generation_in(report):
        yield "Generation", f"{generation.in_a_line(timed.optimized)}; {gain(timed.speedup)} in all"
        yield "", f"{reference(report.source).speed}: {generation.in_a_line(timed.baseline)}"
        yield "", generation.setting(report, timed)


def status_line(job: Job) -> str:
    """For a commit's status."""
    if not job.finished:
        return "Optimizing the model."
    if job.status == "cancelled":
        return "The job was cancelled."
    if job.error:  # The code alone: a repository may have more readers than the service.
        return f"The job failed: {job.error.code}."
    return gate_wording.in_a_line(job.gates)
