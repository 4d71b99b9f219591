"""What a report comes to: its sentence, its attention blocks by kind, its operator counts."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from onnxkiln_workers.contract.graphs import EXPANDS_REMOVED, AttentionBlock, GraphReport
from onnxkiln_workers.contract.measurements import Benchmark, Interval, Parity, ParityCase
from onnxkiln_workers.contract.report import Report
from onnxkiln_workers.reporting.captions import (
    measured,
    metric_in_sentence,
    ratio,
    reference,
    trend,
)

# Below this, a difference in size is the graph's own description, and not worth a claim.
_SAME_SIZE = 0.005
CHOICE_RULE = (
    "Of those that pass the accuracy check, the fastest is delivered, but a lower precision has "
    "to win by more than the noise."
)


@dataclass(frozen=True)
class Headline:
    """Three parts of one sentence; each is the words before its figure, the figure, the rest."""

    speed: tuple[str, str, str] | None
    size: tuple[str, str, str] | None
    parity: tuple[str, str, str]


def headline(report: Report) -> Headline:
    against, worst = reference(report.source), worst_case(report.parity)
    parity = (f"matches {against.parity}", "in every check", "")
    if worst and worst.error:
        parity = (f"matches {against.parity} to", worst.figures[0], "")
    if report.precision != "fp32" and report.accuracy and report.accuracy.metrics:
        # Parity was checked before the precision was lowered, so it says nothing of this model.
        main = report.accuracy.metrics[0]
        figure = f"{metric_in_sentence(main.metric)} {measured(main)}"
        other = against.accuracy if report.source.format == "onnx" else "fp32"
        parity = ("passed the accuracy check with", figure, f"against {other}")
    if report.benchmark is None:
        return Headline(None, None, parity)
    return Headline(_speed(report.benchmark, against.speed), _size(report.benchmark), parity)


def _speed(benchmark: Benchmark, other: str) -> tuple[str, str, str]:
    speedup = benchmark.speedup
    return {
        "good": ("runs", f"{ratio(speedup.value)} faster", f"than {other}"),
        "bad": ("runs", f"{ratio(1 / speedup.value)} slower", f"than {other}"),
        "even": ("runs", "as fast as", f"{other} (within the noise)"),
    }[trend(speedup)]


def _size(benchmark: Benchmark) -> tuple[str, str, str]:
    return "is", size_change(benchmark.optimized.size_bytes, benchmark.baseline.size_bytes), ""


def size_change(after: int, before: int) -> str:
    saved = 1 - after / before
    if abs(saved) < _SAME_SIZE:
        return "the same size"
    return f"{abs(saved):.1%} {'smaller' if saved > 0 else 'larger'}"


def why_passed_over(speedup: Interval, winner: str, winning: Interval) -> str:
    """Of a candidate that passed its checks."""
    if speedup.value > winning.value:
        return (
            f"Its gain over {winner} is within the noise: its interval reaches down to "
            f"{speedup.low:.2f}x, and {winner} runs at {winning.value:.2f}x."
        )
    if speedup.value < winning.low or speedup.high < winning.value:
        return f"{winner} is faster."
    return f"It is as fast as {winner}, within the noise."


def describe_expands(graph: GraphReport) -> str:
    """With what it takes to square the count with the pass's own, and with the operators'."""
    removed = sum(expand.removed for expand in graph.expands)
    by_others = removed - sum(one.changes.get(EXPANDS_REMOVED, 0) for one in graph.passes)
    added = len(graph.expands) - graph.operators_before.get("Expand", 0)
    return (
        f"{removed} of {len(graph.expands)} removed"
        + (f", {by_others} of them by other passes" if by_others > 0 else "")
        + (f"; passes had added {added}" if added > 0 else "")
    )


def worst_case(parity: Parity) -> ParityCase | None:
    measured = [case for case in parity.cases if case.error is not None]
    return max(measured, key=lambda case: case.error or 0, default=None)


@dataclass(frozen=True)
class BlockRow:
    """The blocks of one graph, or of one branch in it."""

    file: str
    branch: str | None
    blocks: list[AttentionBlock]

    @property
    def kinds(self) -> list[list[AttentionBlock]]:
        """Blocks that differ only in their name, together; those that were left come first."""
        alike = defaultdict(list)
        for block in self.blocks:
            alike[block.model_dump_json(exclude={"name"})].append(block)
        return sorted(alike.values(), key=lambda blocks: blocks[0].fused)


def block_rows(report: Report) -> list[BlockRow]:
    rows = defaultdict(list)
    for graph in report.graphs:
        for block in graph.attention:
            rows[graph.file, block.branch].append(block)
    return [BlockRow(file, branch, blocks) for (file, branch), blocks in rows.items()]


def total(counts: Iterable[Mapping[str, int]]) -> Counter[str]:
    return sum(map(Counter, counts), Counter())


def count_changes(before: Counter[str], after: Counter[str]) -> list[tuple[str, int, int]]:
    """Each operator with its two counts: new ones first, then by how much they changed."""
    rows = [(name, before[name], after[name]) for name in {*before, *after}]
    return sorted(rows, key=lambda row: (row[1] > 0, -abs(row[2] - row[1]), -row[1], row[0]))
