"""A report in which everything about lower precisions and CUDA is filled in."""

from onnxkiln_workers.contract.accuracy import Accuracy, Layer, MetricResult, ScoreResult
from onnxkiln_workers.contract.measurements import Interval
from onnxkiln_workers.contract.report import Candidate, Fallback
from tests.service.scripted.scripted_figures import report


def accuracy(cosine):
    passed = cosine >= 0.995
    result = MetricResult(
        metric="mean_cosine", value=cosine, bound=0.995, limit="min", passed=passed, count=200
    )
    counts = {"samples": 200, "calibration_samples": 100}
    return Accuracy(passed=passed, metrics=[result], source="built-in", **counts)


def scored(check, labels="the column 'label'", bound=0.01):
    check.labels = labels
    check.scores = [
        ScoreResult(
            **{"score": name, "before": before, "after": after, "drop": before - after},
            **{"bound": bound, "passed": bound is None or before - after <= bound, "count": 150},
        )
        for name, before, after in [("accuracy", 138 / 150, 137 / 150), ("f1", 0.9, 0.88)]
    ]


def lowered_report(cosine=0.9971, foreign=None, **fields):
    """`foreign` stands in every place whose text comes from a model or a machine."""
    kept = {"file": "a", "parameters": 10, "precision": "fp32"}
    layers = [Layer(file="a", name="low", parameters=30, precision="int8")] + [
        Layer(name=foreign or f"kept-{n}", reason=foreign or "It is sensitive.", **kept)
        for n in range(7)
    ]
    ran = {"speedup": Interval(value=3, low=2.9, high=3.1), "size_bytes": 900}
    lost = {"delivered": False, "reason": foreign or "It is less accurate."}
    candidates = [
        Candidate(precision="int8", accuracy=accuracy(cosine), delivered=True, **ran),
        Candidate(precision="int4", accuracy=accuracy(0.99499), **ran, **lost),
        Candidate(precision="fp16", accuracy=None, speedup=None, size_bytes=None, **lost),
    ]
    operators = [foreign or "Cast", "Gather", "Gather"]
    fallbacks = [Fallback(file="a", node="n", operator=name) for name in operators]
    own = {"layers": layers, "candidates": candidates, "fallbacks": fallbacks}
    whole = report(accuracy=accuracy(cosine), **own | fields)
    whole.precision, whole.machine.gpu = "int8", foreign or "Test GPU"
    return whole
