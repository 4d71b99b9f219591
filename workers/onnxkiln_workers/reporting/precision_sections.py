"""What the model card says of a lower precision: its accuracy, its layers, what `auto` tried."""

from collections.abc import Sequence

from onnxkiln_workers.contract.accuracy import Accuracy, Layer
from onnxkiln_workers.contract.report import Candidate, Report
from onnxkiln_workers.reporting.captions import (
    METRIC_LABELS,
    allowed,
    basis,
    gain,
    measured,
    outcome,
    shares,
)
from onnxkiln_workers.reporting.charts import plot_candidates
from onnxkiln_workers.reporting.markdown import table

PLOT_FILE = "candidates.svg"
# A card is read from top to bottom; report.json has every layer.
_MAX_LAYERS = 20


def precision_sections(report: Report) -> list[str]:
    return [
        *(_accuracy(report.accuracy) if report.accuracy else []),
        *(_layers(report.layers) if report.layers else []),
        *(_candidates(report.candidates) if report.candidates else []),
    ]


def _accuracy(accuracy: Accuracy) -> list[str]:
    rows = [(METRIC_LABELS[r.metric], measured(r), allowed(r)) for r in accuracy.metrics]
    return [
        *("", "## Accuracy", ""),
        basis(accuracy),
        *table(("Metric", "Measured", "Bound"), rows),
    ]


def _layers(layers: Sequence[Layer]) -> list[str]:
    parts = [(s.precision, f"{s.layers:,}", f"{s.part:.1%}") for s in shares(layers)]
    lines = ["", "## Layers", *table(("Precision", "Layers", "Share of their weights"), parts)]
    kept = [(one.file, one.name, one.precision, one.reason) for one in layers if one.reason]
    if kept:
        more = len(kept) - _MAX_LAYERS
        rest = f"; `report.json` has {more:,} more" if more > 0 else ""
        lines += ["", f"These were kept at a higher precision{rest}."]
        lines += table(("File", "Layer", "Precision", "Why"), kept[:_MAX_LAYERS])
    return lines


def _candidates(candidates: Sequence[Candidate]) -> list[str]:
    rows = [
        (
            one.precision,
            gain(one.speedup) if one.speedup else "",
            ", ".join(
                f"{METRIC_LABELS[result.metric]} {measured(result)}"
                for result in (one.accuracy.metrics if one.accuracy else ())
            ),
            f"{outcome(one).capitalize()}. {one.reason or ''}",
        )
        for one in candidates
    ]
    picture = ["", f"![The candidates, speed against accuracy]({PLOT_FILE})"]
    return [
        *("", "## Candidates", ""),
        "`auto` tried these, and delivered the fastest that passed the accuracy check.",
        *(picture if plot_candidates(candidates) else []),
        *table(("Precision", "Speed-up", "Accuracy", "Outcome"), rows),
    ]
