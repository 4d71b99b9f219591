"""The parts that a report has for a lower precision."""

from onnxkiln_workers.contract.accuracy import DISTANCES, Accuracy, Layer, MetricResult
from onnxkiln_workers.contract.report import Candidate, Fallback


def result(value, metric="mean_cosine", bound=0.995):
    limit = "max" if metric in DISTANCES else "min"
    passed = value is not None and (value <= bound if limit == "max" else value >= bound)
    return MetricResult(
        metric=metric, value=value, bound=bound, limit=limit, passed=passed, count=48
    )


def check(*results, source="built-in"):
    passed = all(one.passed for one in results)
    return Accuracy(
        passed=passed, metrics=results, samples=48, calibration_samples=32, source=source
    )


def candidate(precision, speedup=None, *results, delivered=False, reason=None):
    return Candidate(
        precision=precision,
        accuracy=check(*results) if results else None,
        speedup=speedup and {"value": speedup, "low": speedup * 0.95, "high": speedup * 1.05},
        size_bytes=speedup and 25_000_000,
        delivered=delivered,
        reason=reason,
    )


def lowered(report, text="words"):
    """`auto` chose int8. `text` goes wherever a model or a library could put its own."""
    candidates = [
        candidate("fp32", 1.2, result(1.0), reason="int8 is faster."),
        candidate("fp16", reason=text),
        candidate("int8", 2.5, result(0.9981), result(0.99, "min_cosine", 0.98), delivered=True),
        candidate("int4", 3.1, result(0.9712), reason="It missed a bound."),
    ]
    layers = [
        Layer(file=text, name="/layer.0/MatMul", parameters=600, precision="int8"),
        Layer(file=text, name="/layer.1/MatMul", parameters=300, precision="int8"),
        Layer(file=text, name=text, parameters=100, precision="fp32", reason=f"Sensitive: {text}"),
    ]
    changes = {"precision": "int8", "accuracy": candidates[2].accuracy}
    changes |= {"layers": layers, "candidates": candidates}
    changes |= {"fallbacks": [Fallback(file=text, node=text, operator="Einsum")]}
    return report.model_copy(update=changes)


def missed(report, text="words"):
    """Nothing passed."""
    candidates = [candidate("int8", 2.5, result(0.99), result(None, "min_cosine"), reason=text)]
    changes = {"accuracy": candidates[0].accuracy, "candidates": candidates, "benchmark": None}
    return lowered(report, text).model_copy(update=changes)
