"""The accuracy check: a folder's answers on held-out samples, against the fp32 model's."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from onnxkiln_workers.contract.accuracy import DISTANCES, Accuracy, Bounds, Metric, MetricResult
from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.exporters.bundle.cases import Case
from onnxkiln_workers.exporters.inputs.cases import Sampler
from onnxkiln_workers.exporters.inputs.examples import MAX_TOKENS, Example, Examples
from onnxkiln_workers.exporters.inputs.source_model import Subject
from onnxkiln_workers.exporters.inputs.trials import Batcher, Trial
from onnxkiln_workers.pipeline.quantize.metrics import Answer, Judge, answers
from onnxkiln_workers.pipeline.runtime.runner import ExportedModel

BATCH, GENERATION_BATCH = 8, 32
# The probe runs once for each layer, so it is small.
PROBE_TEXTS, PROBE_FILES, PROBE_TOKENS = 8, 2, 32

Run = list[tuple[Trial, list[Answer]]]


class AccuracyCheck:
    """Judges any number of candidates. The fp32 graphs in `reference` run each sample once."""

    def __init__(
        self,
        subject: Subject,
        examples: Examples,
        bounds: Bounds,
        reference: Path,
        provider: Provider,
    ) -> None:
        self._subject, self._examples, self._bounds = subject, examples, bounds
        self._reference, self.provider = reference, provider
        model = ExportedModel(reference, provider)
        self._batcher = Batcher(Sampler(subject, model.input_names), examples.medium)
        self.decoder = self._batcher.sampler.form.decoder
        self._runs = [self._answered(model, trials) for trials in self._ways_to_run()]
        self._judge = Judge.of(subject, [each for _, batch in self._runs[0] for each in batch])

    def judge(self, folder: Path) -> Accuracy:
        """Each metric is the worst over the ways in which the samples are run."""
        model = ExportedModel(folder, self.provider)
        results = defaultdict(list)
        for run in self._runs:
            for metric, values in self._scores(model, run).items():
                results[metric].append(_result(metric, values, self._bounds[metric]))
        metrics = [min(results[metric], key=_margin) for metric in self._bounds]
        return Accuracy(
            passed=all(metric.passed for metric in metrics),
            metrics=metrics,
            samples=len(self._examples.judged),
            calibration_samples=len(self._examples.calibration),
            source="request" if self._examples.from_request else "built-in",
        )

    def damage(self, model: ExportedModel) -> float:
        """On a few calibration samples, so that the search never learns from the judged ones."""
        ((trial, expected),) = self._probe
        return self._judge.damage(self._answers(model, trial), expected)

    @cached_property
    def calibration(self) -> list[Case]:
        """With a last step on the cache, so that both branches of a merged decoder run."""
        examples = self._examples.calibration
        # Alone, there is no padding among what calibration sees.
        size = GENERATION_BATCH if self.decoder == "cross" else 1
        trials = [self._batcher.reading(batch) for batch in _batches(examples, size)]
        return [case for trial in trials for case in _rows(trial.in_calls([-1]))]

    @cached_property
    def _probe(self) -> Run:
        examples = sorted(self._examples.calibration, key=lambda e: abs(len(e.ids) - PROBE_TOKENS))
        trial = self._batcher.reading(examples[: PROBE_FILES if examples[0].data else PROBE_TEXTS])
        if self._subject.last_logits:
            trial = trial.in_calls(range(4, MAX_TOKENS, 4))
        return self._answered(ExportedModel(self._reference, self.provider), [trial])

    def _ways_to_run(self) -> list[list[Trial]]:
        batcher, judged = self._batcher, self._examples.judged
        if self.decoder == "cross":
            return [[batcher.generating(batch) for batch in _batches(judged, GENERATION_BATCH)]]
        if self.decoder is None:
            return [
                [batcher.reading(batch) for batch in _batches(judged, size)] for size in (BATCH, 1)
            ]
        by_length = sorted(judged, key=lambda example: len(example.ids))
        trials = [batcher.reading(batch) for batch in _batches(by_length, BATCH)]
        if self._subject.last_logits:
            trials = [trial.in_calls(range(1, MAX_TOKENS)) for trial in trials]
        return [[*trials, batcher.generating(judged[:GENERATION_BATCH])]]

    def _scores(self, model: ExportedModel, run: Run) -> dict[Metric, np.ndarray]:
        parts = defaultdict(list)
        is_causal = self.decoder == "causal"
        for trial, expected in run:
            scores = self._judge.scores(self._answers(model, trial), expected, trial.is_generated)
            if is_causal and trial.is_generated:  # A model is surer of its own words than of ours.
                scores = {"text_agreement": scores["text_agreement"]}
            for metric, values in scores.items():
                parts[metric].append(values)
        return {metric: np.concatenate(values) for metric, values in parts.items()}

    def _answered(self, model: ExportedModel, trials: list[Trial]) -> Run:
        return [(trial, self._answers(model, trial)) for trial in trials]

    def _answers(self, model: ExportedModel, trial: Trial) -> list[Answer]:
        return answers(self._subject, trial, (call.outputs for call in model.run(trial.case)))


def _batches(examples: Sequence[Example], size: int) -> Iterator[Sequence[Example]]:
    return (examples[start : start + size] for start in range(0, len(examples), size))


def _rows(trial: Trial) -> Iterator[Case]:
    """Each row of a generated batch by itself, without padding and up to its end."""
    case, decoding = trial.case, trial.case.decoding
    if not trial.is_generated or decoding is None or trial.scored is None:
        yield case
        return
    for row, length in enumerate(trial.scored.sum(1).tolist()):
        inputs = {name: value[row : row + 1] for name, value in case.inputs.items()}
        if "input_ids" in inputs and "attention_mask" in inputs:
            real = inputs["attention_mask"][0] == 1
            inputs = {name: v[:, real] if v.ndim == 2 else v for name, v in inputs.items()}
        ids, mask = decoding.ids[row : row + 1, :length], decoding.mask[row : row + 1, :length]
        ends = (length - 1, length) if length > 1 else (1,)
        yield replace(
            case, inputs=inputs, decoding=replace(decoding, ids=ids, mask=mask, ends=ends)
        )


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
