"""The accuracy check: a folder's answers on held-out samples, against the fp32 model's."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from onnxkiln_workers.contract.accuracy import DISTANCES, Accuracy, Bounds, Metric, MetricResult
from onnxkiln_workers.exporters.bundle.accuracy import AccuracySet, Trial
from onnxkiln_workers.exporters.bundle.agreement import HUGE
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.pipeline.quantize.metrics import Answer, Judge, answers
from onnxkiln_workers.pipeline.quantize.scores import Prediction, predictions_of, score
from onnxkiln_workers.pipeline.quantize.transcripts import transcribe
from onnxkiln_workers.pipeline.runtime.machine import release_free_memory
from onnxkiln_workers.pipeline.runtime.other_runtimes import Runtime, oldest_runtime
from onnxkiln_workers.pipeline.runtime.progress import counted
from onnxkiln_workers.pipeline.runtime.runner import GraphRunner
from onnxkiln_workers.targets import Target

# A search may give up a try that is this many standard errors past a bound, on this many values
# and this share of the batches at least. A text's tokens are not independent, hence so many.
_HOPELESS_ERRORS, _LEAST_VALUES, _LEAST_SHARE = 6, 100, 0.1


@dataclass
class AccuracyCheck:
    """Judges any number of candidates. The fp32 graphs in `reference` run each sample once."""

    samples: AccuracySet
    reference: Path
    graphs: tuple[Graph, ...]
    target: Target
    scratch: Path  # a folder for it alone, which the caller removes
    files: Path | None = None  # the bundle's, whose configs say how the model generates

    def open(self, folder: Path, runtime: Runtime | None = None) -> GraphRunner:
        release_free_memory()  # A graph is all cycles, and the last one still maps its weights.
        return GraphRunner(folder, self.graphs, self.target, runtime=runtime)

    def judge(self, folder: Path, *, give_up: bool = False) -> tuple[Accuracy, bool]:
        """And whether every sample was run: with `give_up`, a hopeless try ends early.

        Each metric is the worst over the ways in which the samples are run, in the oldest
        release that must run them.
        """
        judge, bounds = self._judge, self.samples.bounds
        model = self.open(folder, oldest_runtime(self.target))
        scores: dict[tuple[Metric, int], np.ndarray] = defaultdict(lambda: np.empty(0))
        predicted: list[Prediction] = []
        ties: Counter[int] = Counter()  # for each way
        for number, (way, trial) in enumerate(counted(self._judged, "sample batch")):
            answered = self._answers(model, trial)
            predicted += self._predictions(trial, answered)
            found = judge.scores(answered, self._expected(number), trial.is_generated)
            if self.samples.decoder == "causal" and trial.is_generated:
                # A model is surer of its own words than of ours.
                found = {"text_agreement": found["text_agreement"]}
            for metric, values in found.items():
                if metric in bounds or metric == "label_agreement":
                    scores[metric, way] = np.append(scores[metric, way], values)
            if "agreement_beyond_ties" in self.samples.bounds:
                ties[way] += sum(map(judge.ties, self._expected(number)))
                count = len(scores["label_agreement", way])
                bounds = _allowing_for_ties(self.samples.bounds, ties[way], count)
            if (
                give_up
                and number + 1 >= _LEAST_SHARE * len(self._judged)
                and any(_is_hopeless(m, scores[m, way], bounds[m]) for m in found if m in bounds)
            ):
                break
        results = [
            _result(m, values, _allowing_for_ties(self.samples.bounds, ties[way], len(values))[m])
            for (m, way), values in scores.items()
        ]
        worst: dict[str, MetricResult] = {
            result.metric: result for result in sorted(results, key=_margin, reverse=True)
        }
        beyond_ties = worst.pop("agreement_beyond_ties", None)
        accuracy = Accuracy(
            passed=all(result.passed for result in results),
            metrics=[worst[metric] for metric in bounds if metric in worst],
            samples=self.samples.judged_samples,
            calibration_samples=self.samples.calibration_samples,
            calibration_built_in=self.samples.calibration_built_in,
            source=self.samples.source,
            beyond_ties=beyond_ties,
            ties=max(ties.values(), default=0),
        )
        is_whole, scoring = number + 1 == len(self._judged), self.samples.scoring
        if not (scoring and is_whole and all(result.value is not None for result in results)):
            return accuracy, is_whole
        if scoring.head == "generated":
            if give_up and not accuracy.passed:
                return accuracy, False
            model.close()
            predicted = self._transcripts(folder)
        truths = [truth for _, trial in self._judged for truth in trial.truths]
        accuracy.scores = score(scoring, truths, self._predicted_before, predicted)
        accuracy.labels = scoring.origin
        accuracy.passed &= all(each.passed for each in accuracy.scores)
        return accuracy, True

    def damage(self, model: GraphRunner, trial: Trial, expected: list[Answer]) -> float:
        pairs = zip(self._answers(model, trial), expected, strict=True)
        harm = float(sum(self._judge.damage(*pair).sum() for pair in pairs))
        return min(harm, HUGE) if np.isfinite(harm) else HUGE

    def probe(self, model: GraphRunner) -> Iterator[tuple[Trial, list[Answer]]]:
        """Calibration samples, so that the search never learns from the judged ones."""
        return ((trial, self._answers(model, trial)) for trial in self.samples.probe)

    @cached_property
    def _judged(self) -> list[tuple[int, Trial]]:
        """Shuffled: batches come sorted by length, and a part may have to stand for the whole."""
        judged = [(way, trial) for way, trials in enumerate(self.samples.ways) for trial in trials]
        return random.Random(0).sample(judged, len(judged))

    @cached_property
    def _judge(self) -> Judge:
        """Runs the reference. Its answers go to disk, as they can outweigh the model."""
        model = self.open(self.reference)
        for number, (_, trial) in enumerate(counted(self._judged, "fp32 sample batch")):
            with (self.scratch / f"answers {number}").open("wb") as file:
                for answer in self._answers(model, trial):
                    np.save(file, answer)
        numbers = [number for number, (way, _) in enumerate(self._judged) if way == 0]
        return Judge.of(self.samples.reading, (a for n in numbers for a in self._expected(n)))

    @cached_property
    def _predicted_before(self) -> list[Prediction]:
        if self.samples.scoring and self.samples.scoring.head == "generated":
            return self._transcripts(self.reference)
        trials = ((trial, self._expected(n)) for n, (_, trial) in enumerate(self._judged))
        return [each for pair in trials for each in self._predictions(*pair)]

    def _predictions(self, trial: Trial, answered: Iterable[Answer]) -> list[Prediction]:
        scoring = self.samples.scoring
        return predictions_of(scoring.head, answered) if scoring and trial.truths else []

    def _transcripts(self, folder: Path) -> list[Prediction]:
        assert self.samples.scoring is not None and self.files is not None
        batches = [trial.case.inputs for _, trial in self._judged if trial.truths]
        longest = self.samples.scoring.max_tokens
        return list(transcribe(folder, self.files, self.target.provider, batches, longest))

    def _expected(self, number: int) -> Iterator[Answer]:
        with (path := self.scratch / f"answers {number}").open("rb") as file:
            while file.tell() < path.stat().st_size:
                yield np.load(file)

    def _answers(self, model: GraphRunner, trial: Trial) -> list[Answer]:
        calls = (call.outputs for call in model.run(trial.case))
        return answers(self.samples.reading, trial, calls)


def _allowing_for_ties(bounds: Bounds, ties: int, count: int) -> Bounds:
    """Where `label_agreement` has no bound of its own, it may lose the ties that a coin would.

    That is half of them and two standard deviations. A model that loses more leans to one side.
    """
    if "label_agreement" in bounds or "agreement_beyond_ties" not in bounds:
        return bounds
    lost = min(ties, int(ties / 2 + ties**0.5))
    least = bounds["agreement_beyond_ties"]
    if lost:  # Down to four digits, which the report can show.
        least = max(math.floor(round((least - lost / count) * 1e4, 6)) / 1e4, 0)
    return {"label_agreement": least, **bounds}


def _is_hopeless(metric: Metric, values: np.ndarray, bound: float) -> bool:
    if not np.isfinite(values).all():
        return True
    miss = -_margin(_result(metric, values, bound))
    return (
        len(values) >= _LEAST_VALUES and miss > _HOPELESS_ERRORS * values.std() / len(values) ** 0.5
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
