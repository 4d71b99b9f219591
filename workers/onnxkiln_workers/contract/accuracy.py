"""Lower precisions: the bounds that a request sets, and what the accuracy check found."""

import math
from typing import Annotated, Literal, get_args

from pydantic import BaseModel, Field

from onnxkiln_workers.contract.samples import SampleFile

Precision = Literal["fp32", "fp16", "int8", "int4"]
RequestedPrecision = Literal["fp32", "fp16", "int8", "int4", "auto"]

Metric = Literal[
    "mean_cosine",
    "min_cosine",
    "label_agreement",
    "agreement_beyond_ties",
    "probability_shift",
    "top_token_agreement",
    "kl_divergence",
    "text_agreement",
]
METRICS: tuple[Metric, ...] = get_args(Metric)
# The bound on one of these is the most that it may reach; on any other metric, the least.
DISTANCES: frozenset[Metric] = frozenset({"probability_shift", "kl_divergence"})

# What a request may bound: a metric, or how much worse any score against labels may get.
BoundName = Literal[Metric, "max_score_drop"]
BOUND_NAMES: tuple[BoundName, ...] = get_args(BoundName)
Score = Literal["accuracy", "f1", "spearman", "word_error_rate"]

Bounds = dict[BoundName, Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]]


def highest_bound(metric: str) -> float:
    """Every other is a share, a probability or a cosine."""
    return math.inf if metric == "kl_divergence" else 1


class MetricResult(BaseModel):
    metric: Metric
    value: float | None = Field(description="Null where the outputs were not finite.")
    bound: float
    limit: Literal["min", "max"] = Field(description="Whether `bound` is the least or the most.")
    passed: bool
    count: int = Field(description="The samples, or the tokens, behind the value.")


class ScoreResult(BaseModel):
    """How right the answers are, by the samples' labels or transcripts."""

    score: Score
    before: float = Field(description="Of the fp32 export, or the input graph.")
    after: float
    drop: float = Field(description="How much worse it got; for an error rate, its rise.")
    bound: float | None = Field(description="The request's `max_score_drop`.")
    passed: bool
    count: int = Field(description="The judged samples that have a label.")


class Accuracy(BaseModel):
    """A comparison with the fp32 export."""

    passed: bool
    metrics: list[MetricResult] = Field(description="The first is the task's main one.")
    samples: int = Field(description="The samples judged. Calibration saw none of them.")
    calibration_samples: int = Field(description="The request's and the built-in ones together.")
    calibration_built_in: int = Field(
        0, description="The built-in ones among those, which make up for few in the request."
    )
    source: Literal["built-in", "request"] = Field(description="Where the samples came from.")
    sample_file: SampleFile | None = Field(None, description="Where they came in a file of texts.")
    scores: list[ScoreResult] = Field([], description="Where the request's samples have labels.")
    labels: str | None = Field(None, description="Where the labels behind `scores` came from.")
    # Not among `metrics`, where a released client takes only the names that it knows.
    beyond_ties: MetricResult | None = Field(
        None, description="`agreement_beyond_ties`, where it judges in `label_agreement`'s place."
    )
    ties: int = Field(0, description="The answers behind it that are near ties in fp32.")

    @property
    def results(self) -> list[MetricResult]:
        """Every metric, the main one first."""
        return [*self.metrics[:1], *filter(None, [self.beyond_ties]), *self.metrics[1:]]


class Layer(BaseModel):
    """A weight matrix or embedding table, and how it is stored."""

    file: str
    name: str = Field(description="The first node that reads it.")
    parameters: int
    precision: Precision
    reason: str | None = Field(None, description="Why it is above the artifact's precision.")
