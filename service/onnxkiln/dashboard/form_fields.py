"""What the submit form calls the request's fields, and the units in which its gates are typed."""

from collections.abc import Callable
from dataclasses import dataclass

from onnxkiln_workers.reporting.captions import METRIC_LABELS


@dataclass(frozen=True)
class GateField:
    name: str
    label: str
    unit: str
    example: str
    to_request: Callable[[float], float] = lambda typed: typed
    to_form: Callable[[float], float] = lambda limit: limit


def _percent_field(name: str, label: str, example: str) -> GateField:
    return GateField(name, label, "%", example, lambda x: round(x / 100, 9), lambda x: x * 100)


GATE_FIELDS = (
    GateField("min_speedup", "Minimum speed-up", "\N{MULTIPLICATION SIGN}", "1.2"),
    GateField("max_latency_ms", "Maximum latency", "ms", "50"),
    GateField(
        "max_size_bytes", "Maximum size", "MB", "500", lambda x: round(x * 1e6), lambda x: x / 1e6
    ),
    _percent_field("min_fused_share", "Minimum blocks fused", "100"),
    _percent_field("max_regression", "Maximum regression", "5"),
    GateField("max_first_token_ms", "Maximum time to the first token", "ms", "200"),
    GateField("min_tokens_per_second", "Minimum rate of generation", "tokens/s", "30"),
)
# By the field's path in the request.
LABELS = {
    "model_id": "Model",
    "revision": "Revision",
    "subfolder": "Subfolder",
    "onnx_file": "ONNX file",
    "task": "Task",
    "precision": "Precision",
    "provider": "Provider",
    "target": "Target",
    "min_onnxruntime": "Oldest onnxruntime",
    "logits": "Logits",
    "exporter": "Exporter",
    "samples": "Samples",
    "text_column": "Text column",
    "accuracy": "Accuracy bounds",
    **{f"accuracy.{metric}": label for metric, label in METRIC_LABELS.items()},
    "workloads": "Workloads",
    "gates": "Gates",
    **{f"gates.{gate.name}": gate.label for gate in GATE_FIELDS},
    "gates.workload": "Judge speed on",
    "gates.fail_undecided": "Fail a gate that noise leaves undecided",
    "callback_url": "Callback URL",
    "publish": "Publish to the Hub",
    "benchmark": "Skip the benchmark",
}
