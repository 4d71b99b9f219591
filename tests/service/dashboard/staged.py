"""Put jobs into any state at once, by playing the worker of a service that has none."""

import html
import re
import zipfile
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

from onnxkiln_workers.contract.errors import ErrorInfo
from onnxkiln_workers.contract.report import Report
from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.jobs.deployment import Deployment, open_deployment
from onnxkiln_workers.jobs.queue.attempts import begin_attempt
from onnxkiln_workers.jobs.storage.artifacts import artifact_key
from tests.service.processes import Service, serving

HOSTILE = "</pre></title>\"'><img src=x onerror=alert(1)><script>alert(2)</script>"


@dataclass(frozen=True)
class Stagehand:
    service: Service
    home: Deployment

    @property
    def url(self):
        return str(self.service.http.base_url).rstrip("/")

    def words(self, path, **query):
        """A page's text, without its tags."""
        response = self.service.http.get(path, params=query)
        assert response.status_code == 200
        return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())

    def start(self, model_id="test/model", **fields):
        return self.take(self.service.submit(model_id, **fields))

    def take(self, job_id):
        return begin_attempt(self.home.engine, job_id, "the test")

    def succeed(self, attempt, report):
        key = artifact_key(attempt.id)
        archive = self.service.log.with_name(key)
        with zipfile.ZipFile(archive, "w") as packed:
            packed.writestr("report.json", report.model_dump_json())
        self.home.artifacts.put(key, archive)
        attempt.succeed(report, key)
        return attempt.job_id

    def succeeded(self, model_id="test/model", report=None, **fields):
        return self.succeed(self.start(model_id, **fields), report or a_report())

    def failed(self, code, message, report=None, model_id="test/model", **fields):
        attempt = self.start(model_id, **fields)
        attempt.fail(ErrorInfo(code=code, message=message), report)
        return attempt.job_id


@contextmanager
def staging(folder, *arguments, **variables):
    with (
        serving(folder, "--workers=0", *arguments, **variables) as service,
        open_deployment(Settings(home=service.home)) as home,
    ):
        yield Stagehand(service, home)


def a_report(speedup=1.5, size=75_000_000, commit="a" * 40, error=2e-6, text="words", cpu="any"):
    """`text` goes wherever a model's files or a library could put words of their own."""

    def around(value):
        return {"value": value, "low": value * 0.95, "high": value * 1.05}

    def timing(median):
        return {"runs": 30, "p50_ms": around(median), "p90_ms": None, "p99_ms": None} | {
            "throughput": 1000 / median
        }

    fused = {"fused": True, "operator": "com.microsoft.MultiHeadAttention", "num_heads": 12}
    graph = {
        "file": f"{text}.onnx",
        "nodes_before": 60,
        "nodes_after": 22,
        "operators_before": {"Softmax": 3, text: 57},
        "operators_after": {"Softmax": 1, "MultiHeadAttention": 2, text: 19},
        "opsets": {"ai.onnx": 18},
        "passes": [{"name": "attention-fusion", "changes": {"blocks fused": 2}, "seconds": 0.1}],
        "attention": [
            {"name": "/layer.0/Softmax", **fused},
            {"name": "/layer.1/Softmax", **fused},
            {"name": text, "fused": False, "reason": f"Its scores are capped: {text}"},
        ],
        "expands": [{"name": text, "removed": False, "reason": text}],
    }
    passed = error <= 1e-4
    case = {"name": text, "output": text, "error": error, "bound": 1e-4, "passed": passed}
    result = {
        "workload": {"name": "single", "lengths": [128]},
        "throughput_unit": "tokens/s",
        "baseline": timing(30),
        "optimized": timing(30 / speedup),
        "speedup": around(speedup),
    }
    benchmark = {
        "provider": "cpu",
        "threads": 2,
        "confidence": 0.95,
        "workloads": [result],
        "speedup": around(speedup),
        "baseline": {"size_bytes": 100_000_000, "load_ms": 200, "nodes": 60},
        "optimized": {"size_bytes": size, "load_ms": 100, "nodes": 22},
    }
    return Report(
        created_at=datetime.now(UTC),
        source={"model_id": text, "commit": commit, "task": "fill-mask", "model_type": text},
        precision="fp32",
        versions={"onnxruntime": "1.32.0"},
        machine={"cpu": cpu, "cores": 2, "memory_bytes": 8e9, "platform": text},
        graphs=[graph],
        parity={"passed": passed, "cases": [case]},
        benchmark=benchmark if passed else None,
        usage=text,
        notes=[text],
    )


def of_a_graph(report, timed=True):
    """As of an ONNX file whose task is not known."""
    source = report.source.model_copy(update={"format": "onnx", "task": "unknown", "commit": None})
    benchmark = report.benchmark if timed else None
    return report.model_copy(update={"source": source, "benchmark": benchmark})
