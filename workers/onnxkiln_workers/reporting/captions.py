"""The words and figures with which the terminal, Markdown and the dashboard tell of a result."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from onnxkiln_workers.contract.accuracy import (
    Accuracy,
    BoundName,
    Layer,
    MetricResult,
    Precision,
    Score,
    ScoreResult,
)
from onnxkiln_workers.contract.digits import beside
from onnxkiln_workers.contract.graphs import GraphReport
from onnxkiln_workers.contract.measurements import Benchmark, Interval
from onnxkiln_workers.contract.report import Candidate, Report, RewriteReport, Source

METRIC_LABELS: dict[BoundName, str] = {
    "mean_cosine": "Mean cosine",
    "min_cosine": "Lowest cosine",
    "label_agreement": "Label agreement",
    "agreement_beyond_ties": "Agreement beyond ties",
    "probability_shift": "Probability shift",
    "top_token_agreement": "Top-token agreement",
    "kl_divergence": "KL divergence",
    "text_agreement": "Text agreement",
    "max_score_drop": "Score drop",
}
_SCORE_LABELS: dict[Score, str] = {
    "accuracy": "Accuracy",
    "f1": "Macro F1",
    "spearman": "Spearman correlation",
    "word_error_rate": "Word error rate",
}
TIMES = "\N{MULTIPLICATION SIGN}"


@dataclass(frozen=True)
class Reference:
    """What each kind of figure was judged against."""

    parity: str
    accuracy: str
    speed: str

    @property
    def heading(self) -> str:
        return self.speed.removeprefix("the ").capitalize()


EXPORT = Reference("PyTorch", "the fp32 export", "the plain export")
INPUT_GRAPH = Reference("the input graph", "the input graph", "the input graph")


def reference(source: Source) -> Reference:
    return INPUT_GRAPH if source.format == "onnx" else EXPORT


def task_and_precision(report: Report) -> list[str]:
    """A graph may have no known task, and fp32 leaves its weights in whatever type they came."""
    as_given = report.source.format == "onnx" and report.precision == "fp32"
    precision = "precision unchanged" if as_given else report.precision
    return [precision] if report.source.task == "unknown" else [report.source.task, precision]


def parity_stage(source: Source) -> str:
    """When parity was checked, for a report of a lower precision."""
    return f"{'' if source.format == 'onnx' else 'in fp32, '}before the precision was lowered"


def printable(text: str) -> str:
    """A model's files and a library's errors may hold control characters; show them as spaces."""
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.2f} GB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def ratio(value: float) -> str:
    return f"{value:.2f}{TIMES}"


def metric_in_sentence(metric: BoundName) -> str:
    label = METRIC_LABELS[metric]
    return label if label[1].isupper() else label.lower()


def measured(result: MetricResult) -> str:
    """Four digits, or as many more as it takes to show on which side of its bound it lies."""
    return "not finite" if result.value is None else _beside(result.value, result.bound)


def _beside(value: float, bound: float) -> str:
    return beside(value, bound, 4, "g")


def allowed(result: MetricResult) -> str:
    return f"at {'least' if result.limit == 'min' else 'most'} {result.bound:.12g}"


def against_bound(result: MetricResult) -> str:
    return f"{result.metric} {measured(result)} ({allowed(result)})"


def score_label(score: Score) -> str:
    return _SCORE_LABELS.get(score, score)  # A newer service may know more of them.


def score_cells(result: ScoreResult) -> tuple[str, ...]:
    """Its label, the score before and after, the drop, and the bound on that."""
    drop = f"{result.drop:.4g}" if result.bound is None else _beside(result.drop, result.bound)
    bound = "none" if result.bound is None else f"at most {result.bound:.12g}"
    return score_label(result.score), f"{result.before:.4f}", f"{result.after:.4f}", drop, bound


def score_change(result: ScoreResult) -> str:
    _, before, after, drop, bound = score_cells(result)
    bounded = "" if result.bound is None else f" (worse by {drop}, {bound})"
    return f"{result.score} {before} -> {after}{bounded}"


def against_bounds(accuracy: Accuracy, missed_only: bool = False) -> list[str]:
    """The metrics, then the scores."""
    told = [(each.passed, against_bound(each)) for each in accuracy.results]
    told += [(each.passed, score_change(each)) for each in accuracy.scores]
    return [text for passed, text in told if not (passed and missed_only)]


def score_basis(accuracy: Accuracy, source: Source) -> str:
    samples = plural(accuracy.scores[0].count, "sample")
    return f"Scored on {samples} by {accuracy.labels}; before is {reference(source).accuracy}."


def score_lines(accuracy: Accuracy, source: Source) -> list[tuple[str, str]]:
    """For the terminal."""
    lines = [
        ("", score_change(each) + ("" if each.passed else " FAILED")) for each in accuracy.scores
    ]
    return [("Scores", score_basis(accuracy, source)), *lines] if lines else []


def basis(accuracy: Accuracy, source: Source) -> str:
    whose = "built-in" if accuracy.source == "built-in" else "supplied"
    samples = plural(accuracy.samples, f"{whose} sample")
    text = f"Compared with {reference(source).accuracy} on {samples}"
    if others := accuracy.calibration_samples:
        text += f", held apart from the {others:,} that calibration saw"
        if built_in := accuracy.calibration_built_in:
            own = others - built_in
            text += f" ({own:,} supplied, {built_in:,} built-in)" if own else " (all built-in)"
    if accuracy.beyond_ties and accuracy.ties:
        text += (
            f". In fp32, {accuracy.ties:,} of the {plural(accuracy.beyond_ties.count, 'answer')} "
            "nearly tied; there, agreement beyond ties takes any of the tied labels"
        )
    return f"{text}."


def trend(speedup: Interval) -> str:
    """A difference counts only when its whole interval lies on one side of 1."""
    return "good" if speedup.low > 1 else "bad" if speedup.high < 1 else "even"


def span(speedup: Interval) -> str:
    noise = ", within the noise" if trend(speedup) == "even" else ""
    return f"{speedup.low:.2f} to {speedup.high:.2f}{noise}"


def gain(speedup: Interval) -> str:
    return f"{speedup.value:.2f}x ({span(speedup)})"


def device(report: Report, benchmark: Benchmark) -> str:
    on_gpu = benchmark.provider == "cuda"
    name = report.machine.gpu or ("the GPU" if on_gpu else report.machine.cpu)
    return f"{name}, {plural(benchmark.threads, 'thread')}"


def artifact_bytes(report: Report | RewriteReport) -> int:
    return sum(file.size_bytes for file in report.files)


def fallback_counts(report: Report) -> str:
    counts = Counter(fallback.operator for fallback in report.fallbacks)
    return ", ".join(f"{count} {operator}" for operator, count in counts.most_common())


def fused_count(graphs: Sequence[GraphReport]) -> tuple[int, int]:
    """The attention blocks that are fused, and all of them."""
    blocks = [block for graph in graphs for block in graph.attention]
    return sum(block.fused for block in blocks), len(blocks)


def candidate_cells(candidate: Candidate) -> tuple[str, ...]:
    """Its precision, outcome, speed-up, accuracy, size, and why it was not delivered."""
    telling = []
    if accuracy := candidate.accuracy:
        judging = [*accuracy.metrics[:1], *filter(None, [accuracy.beyond_ties])]
        main = [*map(against_bound, judging), *map(score_change, accuracy.scores[:1])]
        telling = against_bounds(accuracy, missed_only=True) or main
    return (
        candidate.precision,
        outcome(candidate),
        gain(candidate.speedup) if candidate.speedup else "",
        ", ".join(telling),
        size(candidate.size_bytes) if candidate.size_bytes else "",
        candidate.reason or "",
    )


def outcome(candidate: Candidate) -> str:
    if candidate.delivered:
        return "delivered"
    if candidate.accuracy is None:
        return "did not run"
    return "passed" if candidate.accuracy.passed else "failed"


@dataclass(frozen=True)
class Share:
    """The layers that are stored in one precision."""

    precision: Precision
    layers: int
    parameters: int
    part: float  # Of all layers' parameters.


def shares(layers: Sequence[Layer]) -> list[Share]:
    """The lowest precision first."""
    whole = sum(layer.parameters for layer in layers) or 1
    found = []
    stated = (layer.precision for layer in layers)  # A newer service may know more of them.
    for precision in dict.fromkeys((*reversed(get_args(Precision)), *stated)):
        if sizes := [layer.parameters for layer in layers if layer.precision == precision]:
            found.append(Share(precision, len(sizes), sum(sizes), sum(sizes) / whole))
    return found
