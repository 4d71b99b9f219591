"""A result as Markdown, in which a model's or a request's words stay words."""

import re
from collections.abc import Iterable, Iterator, Sequence

from onnxkiln_workers.contract.accuracy import Accuracy, ScoreResult
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.gates import GateResult
from onnxkiln_workers.contract.measurements import Benchmark, Generation
from onnxkiln_workers.contract.report import Candidate, Report, Source
from onnxkiln_workers.reporting import captions, generation, summary
from onnxkiln_workers.reporting.captions import allowed, measured
from onnxkiln_workers.reporting.gate_wording import outcome_of, undecided_gates
from onnxkiln_workers.reporting.sample_files import how_read

# GitHub refuses a comment of over 65,536 characters.
_MAX_LISTED, _MAX_TEXT = 10, 600
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$#]")
# Hosts make links and mentions of these even when they are escaped; a word joiner prevents it.
_LINKING = re.compile(r"@|[#!](?=\d)|:(?=//)|\bwww(?=\.)", re.IGNORECASE)
_WORD_JOINER = "&#8288;"


def plain(text: str) -> str:
    """Foreign text, so that it renders as it reads. It must not be put at the start of a line."""
    text = " ".join(captions.printable(text).split())
    text = text if len(text) <= _MAX_TEXT else text[:_MAX_TEXT] + "..."
    return _LINKING.sub(rf"\g<0>{_WORD_JOINER}", _MARKUP.sub(r"\\\g<0>", text))


class _Bold(str):
    """A cell to stress."""


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        shown = (f"**{plain(c)}**" if isinstance(c, _Bold) else plain(c) for c in cells)
        return f"| {' | '.join(shown)} |"

    return "\n".join(map(line, (head, ["---"] * len(head), *rows)))


def accuracy_table(accuracy: Accuracy, source: Source) -> str:
    rows = (
        (m.metric, _verdict("passed" if m.passed else "failed"), measured(m), allowed(m))
        for m in accuracy.results
    )
    head = ("Accuracy", "Verdict", "Measured", "Bound")
    basis = f"{captions.basis(accuracy, source)} {plain(how_read(accuracy.sample_file))}"
    blocks = [basis.rstrip(), table(head, rows)]
    if accuracy.scores:
        blocks += [plain(captions.score_basis(accuracy, source)), _score_table(accuracy.scores)]
    return "\n\n".join(blocks)


def _score_table(scores: Sequence[ScoreResult]) -> str:
    rows = (
        (*captions.score_cells(each), _verdict("passed" if each.passed else "failed"))
        for each in scores
    )
    head = ("Score", "Before", "After", "Worse by", "Bound", "Verdict")
    width = 4 if scores[0].bound is None else len(head)
    return table(head[:width], (row[:width] for row in rows))


def candidate_table(candidates: Sequence[Candidate]) -> str:
    head = ("Candidate", "Outcome", "Speed-up", "Accuracy", "Size", "Why not")
    return table(head, map(captions.candidate_cells, candidates))


def workload_table(benchmark: Benchmark, source: Source) -> str:
    speedup = f"Speed-up ({benchmark.confidence:.0%} interval)"
    rows = (
        (
            result.workload.name,
            *(f"{side.p50_ms.value:.2f} ms" for side in (result.baseline, result.optimized)),
            captions.gain(result.speedup),
        )
        for result in benchmark.workloads
    )
    return table(("Workload", captions.reference(source).heading, "Optimized", speedup), rows)


def generation_table(report: Report, timed: Generation) -> str:
    head = ("Generation", captions.reference(report.source).heading, "Optimized")
    rows = [*generation.rows(timed), ("Speed-up of the whole", "", captions.gain(timed.speedup))]
    return f"One generation is {plain(generation.setting(report, timed))}.\n\n{table(head, rows)}"


def render(
    model_id: str,
    report: Report | None,
    gates: Sequence[GateResult],
    failure: KilnError | None,
    job_url: str | None = None,
    reused_from: str | None = None,
) -> str:
    """The end of a run, for a pull request's comment or a CI summary."""
    cancelled = failure and failure.code == ErrorCode.JOB_CANCELLED
    word = "cancelled" if cancelled else "failed" if failure else "passed"
    if not failure and (undecided := undecided_gates(gates)):
        word += f" with {captions.plural(len(undecided), 'undecided gate')}"
    blocks = [f"### onnxkiln {word}: {plain(report.source.model_id if report else model_id)}"]
    if failure and failure.code != ErrorCode.GATE_FAILED:
        blocks.append(f"`{failure.code}`: {plain(failure.message)}")
    if gates:
        rows = ((gate.gate, _verdict(outcome_of(gate)), gate.message) for gate in gates)
        blocks.append(table(("Gate", "Verdict", "Measured"), rows))
    if report:
        facts = (*_facts(report), *summary.reuse_lines(reused_from))
        blocks.append("\n".join(f"- **{label}:** {plain(text)}" for label, text in facts))
    if report and report.accuracy:
        blocks.append(accuracy_table(report.accuracy, report.source))
    if report and report.candidates:
        blocks.append(candidate_table(report.candidates))
    if report and report.benchmark:
        blocks.append(workload_table(report.benchmark, report.source))
    if report and (timed := generation.generation_in(report)):
        blocks.append(generation_table(report, timed))
    if job_url:
        blocks.append(f"[The job in the dashboard](<{job_url}>)")
    return "\n\n".join(blocks) + "\n"


def _facts(report: Report) -> Iterator[summary.Line]:
    commit = [f"commit {report.source.commit[:8]}"] if report.source.commit else []
    if (base := report.source.base) and base.commit:
        commit.append(f"base commit {base.commit[:8]}")
    yield "Source", ", ".join((*commit, *captions.task_and_precision(report)))
    if report.benchmark:
        yield "Speed-up", summary.overall_gain(report, report.benchmark)
    yield from summary.size_lines(report, "to")
    for label, text in summary.parity_lines(report.parity):
        yield label or "Failed case", text
    for label, text in (*summary.layer_lines(report), *summary.fallback_lines(report)):
        yield label or "Kept", text
    yield from summary.attention_lines(report.graphs, _MAX_LISTED)
    yield from summary.dropped_lines(report)
    yield from summary.target_lines(report) if report.target and report.target.checks else ()
    yield from (("Note", note) for note in report.notes[:_MAX_LISTED])
    if report.benchmark:
        yield "Machine", captions.device(report, report.benchmark)


def _verdict(word: str) -> str:
    return word if word in ("passed", "skipped") else _Bold(word)
