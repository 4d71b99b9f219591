"""The end of a run as Markdown, for a pull request's comment or a CI summary."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from onnxkiln.cli.failures import WrongUsage
from onnxkiln.cli.staging import real_path
from onnxkiln.cli.text import printable, size
from onnxkiln_workers.contract.accuracy import Accuracy
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.gates import GateResult
from onnxkiln_workers.contract.measurements import Benchmark
from onnxkiln_workers.contract.report import Report
from onnxkiln_workers.reporting.captions import allowed, basis, gain, measured
from onnxkiln_workers.reporting.summary import (
    candidate_cells,
    fallback_lines,
    layer_lines,
    parity_lines,
    reuse_lines,
)

# GitHub refuses a comment of over 65,536 characters.
_MAX_LISTED, _MAX_TEXT = 10, 600
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$#]")
# Hosts make links and mentions of these even when they are escaped; a word joiner prevents it.
_LINKING = re.compile(r"@|[#!](?=\d)|:(?=//)|\bwww(?=\.)", re.IGNORECASE)
_WORD_JOINER = "&#8288;"


def check_destination(file: Path | None, output: Path | None) -> None:
    """Before the work, so that a slip does not cost the run."""
    if file is None:
        return
    if output and real_path(file).is_relative_to(output):
        raise _not_writable(file, "the artifact's folder holds only the artifact")
    nearest = next(path for path in (file, *file.absolute().parents) if os.path.exists(path))  # noqa: PTH110
    if nearest.is_dir() == (nearest == file) or not os.access(nearest, os.W_OK):
        raise _not_writable(file, "it is not a place for a file, or permission is lacking")


def write_markdown(file: Path, content: str) -> None:
    # The step's summary may already hold what the step has written.
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    append = summary and real_path(summary) == real_path(file)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a" if append else "w", encoding="utf-8") as target:
            target.write(f"\n{content}" if append else content)
    except OSError as error:
        raise KilnError(
            ErrorCode.NOT_WRITABLE, _not_writable(file, error.strerror).message
        ) from None


def render(
    model_id: str,
    report: Report | None,
    gates: Sequence[GateResult],
    failure: KilnError | None,
    job_url: str | None = None,
    reused_from: str | None = None,
) -> str:
    cancelled = failure and failure.code == ErrorCode.JOB_CANCELLED
    word = "cancelled" if cancelled else "failed" if failure else "passed"
    blocks = [f"### onnxkiln {word}: {plain(report.source.model_id if report else model_id)}"]
    if failure and failure.code != ErrorCode.GATE_FAILED:
        blocks.append(f"`{failure.code}`: {plain(failure.message)}")
    if gates:
        rows = ((plain(gate.gate), _verdict(gate.verdict), plain(gate.message)) for gate in gates)
        blocks.append(_table(("Gate", "Verdict", "Measured"), rows))
    if report:
        facts = (*_facts(report), *reuse_lines(reused_from))
        blocks.append("\n".join(f"- **{label}:** {plain(text)}" for label, text in facts))
    if report and report.accuracy:
        blocks += [basis(report.accuracy), _accuracy(report.accuracy)]
    if report and report.candidates:
        head = ("Candidate", "Outcome", "Speed-up", "Accuracy", "Size", "Why not")
        blocks.append(_table(head, ([*map(plain, candidate_cells(c))] for c in report.candidates)))
    if report and report.benchmark:
        blocks.append(_workloads(report.benchmark))
    if job_url:
        blocks.append(f"[The job in the dashboard](<{job_url}>)")
    return "\n\n".join(blocks) + "\n"


def plain(text: str) -> str:
    """Foreign text, so that it renders as it reads. It must not be put at the start of a line."""
    text = " ".join(printable(text).split())
    text = text if len(text) <= _MAX_TEXT else text[:_MAX_TEXT] + "..."
    return _LINKING.sub(rf"\g<0>{_WORD_JOINER}", _MARKUP.sub(r"\\\g<0>", text))


def _facts(report: Report) -> Iterator[tuple[str, str]]:
    source, benchmark = report.source, report.benchmark
    commit = f"commit {source.commit[:8]}, " if source.commit else ""
    yield "Source", f"{commit}{source.task}, {report.precision}"
    if benchmark:
        yield "Speed-up", f"{gain(benchmark.speedup)} over the plain export"
        sizes = (size(side.size_bytes) for side in (benchmark.baseline, benchmark.optimized))
        yield "Size", " to ".join(sizes)
    for label, text in parity_lines(report.parity):
        yield label or "Failed case", text
    for label, text in (*layer_lines(report), *fallback_lines(report)):
        yield label or "Kept", text
    blocks = [block for graph in report.graphs for block in graph.attention]
    yield "Attention", f"{sum(block.fused for block in blocks)} of {len(blocks)} blocks fused"
    reasons = Counter(block.reason for block in blocks if not block.fused)
    for reason, count in reasons.most_common(_MAX_LISTED):
        yield f"{count} left", str(reason)
    for dropped in report.dropped_passes:
        yield "Dropped", f"{dropped.name}: {dropped.reason}"
    for note in report.notes[:_MAX_LISTED]:
        yield "Note", note
    if benchmark:
        device = report.machine.gpu or report.machine.cpu
        yield "Machine", f"{device}, {benchmark.threads} threads"


def _accuracy(accuracy: Accuracy) -> str:
    rows = (
        (plain(m.metric), _verdict("passed" if m.passed else "failed"), measured(m), allowed(m))
        for m in accuracy.metrics
    )
    return _table(("Accuracy", "Verdict", "Measured", "Bound"), rows)


def _workloads(benchmark: Benchmark) -> str:
    head = (
        "Workload",
        "Plain export",
        "Optimized",
        f"Speed-up ({benchmark.confidence:.0%} interval)",
    )
    rows = (
        (
            plain(result.workload.name),
            *(f"{side.p50_ms.value:.2f} ms" for side in (result.baseline, result.optimized)),
            gain(result.speedup),
        )
        for result in benchmark.workloads
    )
    return _table(head, rows)


def _verdict(word: str) -> str:
    return "**failed**" if word == "failed" else word


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def _not_writable(file: Path, why: str | None) -> WrongUsage:
    return WrongUsage(
        ErrorCode.NOT_WRITABLE, f"Cannot write to {file} ({why}). Give --markdown another file."
    )
