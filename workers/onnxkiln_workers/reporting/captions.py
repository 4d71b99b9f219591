"""The words and figures with which the model card and the dashboard tell of a result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from onnxkiln_workers.contract.accuracy import Accuracy, Layer, Metric, MetricResult, Precision
from onnxkiln_workers.contract.graphs import GraphReport
from onnxkiln_workers.contract.measurements import Interval
from onnxkiln_workers.contract.report import Candidate

METRIC_LABELS: dict[Metric, str] = {
    "mean_cosine": "Mean cosine",
    "min_cosine": "Lowest cosine",
    "label_agreement": "Label agreement",
    "probability_shift": "Probability shift",
    "top_token_agreement": "Top-token agreement",
    "kl_divergence": "KL divergence",
    "text_agreement": "Text agreement",
}


def measured(result: MetricResult) -> str:
    """Four digits, or as many more as it takes to show on which side of its bound it lies."""
    value, bound = result.value, result.bound
    if value is None:
        return "not finite"
    for digits in range(4, 17):
        shown = float(text := f"{value:.{digits}g}")
        if (shown < bound, shown > bound) == (value < bound, value > bound):
            return text
    return repr(value)


def allowed(result: MetricResult) -> str:
    return f"at {'least' if result.limit == 'min' else 'most'} {result.bound:.12g}"


def against_bound(result: MetricResult) -> str:
    return f"{result.metric} {measured(result)} ({allowed(result)})"


def basis(accuracy: Accuracy) -> str:
    whose = "built-in" if accuracy.source == "built-in" else "supplied"
    noun = "sample" if accuracy.samples == 1 else "samples"
    text = f"Compared with the fp32 export on {accuracy.samples:,} {whose} {noun}"
    if others := accuracy.calibration_samples:
        return f"{text}, held apart from the {others:,} that calibration saw."
    return f"{text}."


def gain(speedup: Interval) -> str:
    noise = ", within the noise" if speedup.low <= 1 <= speedup.high else ""
    return f"{speedup.value:.2f}x ({speedup.low:.2f} to {speedup.high:.2f}{noise})"


def fused_count(graphs: Sequence[GraphReport]) -> tuple[int, int]:
    """The attention blocks that are fused, and all of them."""
    blocks = [block for graph in graphs for block in graph.attention]
    return sum(block.fused for block in blocks), len(blocks)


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
    for precision in reversed(get_args(Precision)):
        if sizes := [layer.parameters for layer in layers if layer.precision == precision]:
            found.append(Share(precision, len(sizes), sum(sizes), sum(sizes) / whole))
    return found
