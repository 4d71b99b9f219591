"""The accuracy check: a folder's answers on held-out samples, against the fp32 model's."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from onnxkiln_workers.contract.accuracy import DISTANCES, Accuracy, Metric, MetricResult
from onnxkiln_workers.exporters.bundle.accuracy import AccuracySet, Trial
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.pipeline.quantize.metrics import Answer, Judge, answers
from onnxkiln_workers.pipeline.runtime.runner import GraphRunner
from onnxkiln_workers.targets import Target

Run = list[tuple[Trial, list[Answer]]]


@dataclass
class AccuracyCheck:
    """Judges any number of candidates. The fp32 graphs in `reference` run each sample once."""

    samples: AccuracySet
    reference: Path
    graphs: tuple[Graph, ...]
    target: Target

    def open(self, folder: Path) -> GraphRunner:
        return GraphRunner(folder, self.graphs, self.target)

    @cached_property
    def _runs(self) -> list[Run]:
        model = self.open(self.reference)
        return [self._answered(model, trials) for trials in self.samples.ways]

    @cached_property
    def _judge(self) -> Judge:
        return Judge.of(self.samples.reading, [one for _, batch in self._runs[0] for one in batch])

    def judge(self, folder: Path) -> Accuracy:
        """Each metric is the worst over the ways in which the samples are run."""
        model = self.open(folder)
        results = defaultdict(list)
        for run in self._runs:
            for metric, values in self._scores(model, run).items():
                results[metric].append(_result(metric, values, self.samples.bounds[metric]))
        metrics = [min(results[metric], key=_margin) for metric in self.samples.bounds]
        return Accuracy(
            passed=all(metric.passed for metric in metrics),
            metrics=metrics,
            samples=self.samples.judged_samples,
            calibration_samples=self.samples.calibration_samples,
            source=self.samples.source,
        )

    def damage(self, model: GraphRunner) -> float:
        """On a few calibration samples, so that the search never learns from the judged ones."""
        found = [one for trial, _ in self._probe for one in self._answers(model, trial)]
        return self._judge.damage(found, [one for _, batch in self._probe for one in batch])

    @cached_property
    def _probe(self) -> Run:
        return self._answered(self.open(self.reference), self.samples.probe)

    def _scores(self, model: GraphRunner, run: Run) -> dict[Metric, np.ndarray]:
        parts = defaultdict(list)
        is_causal = self.samples.decoder == "causal"
        for trial, expected in run:
            scores = self._judge.scores(self._answers(model, trial), expected, trial.is_generated)
            if is_causal and trial.is_generated:  # A model is surer of its own words than of ours.
                scores = {"text_agreement": scores["text_agreement"]}
            for metric, values in scores.items():
                parts[metric].append(values)
        return {metric: np.concatenate(values) for metric, values in parts.items()}

    def _answered(self, model: GraphRunner, trials: list[Trial]) -> Run:
        return [(trial, self._answers(model, trial)) for trial in trials]

    def _answers(self, model: GraphRunner, trial: Trial) -> list[Answer]:
        calls = (call.outputs for call in model.run(trial.case))
        return answers(self.samples.reading, trial, calls)


def _result(metric: Metric, values: np.ndarray, bound: float) -> MetricResult:
    value = float(values.min() if metric == "min_cosine" else values.mean(dtype=np.float64))
    is_distance = metric in DISTANCES
    return MetricResult(
        metric=metric,
        value=value if np.isfinite(value) else None,
        bound=bound,
        limit="max" if is_distance else "min",
        passed=value <= bound if is_distance else value >= bound,
        count=len(values),
    )


def _margin(result: MetricResult) -> float:
    if result.value is None:
        return -np.inf
    return result.bound - result.value if result.limit == "max" else result.value - result.bound
