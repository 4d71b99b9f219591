"""The contenders: how each is installed, built and run."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.table import ROWS, Model, Row

NO_TELEMETRY = dict.fromkeys(
    ["ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT"], "1"
)


class Failure(Exception):
    """A contender could not build or run a model; its log says why."""


@dataclass(frozen=True)
class Contender:
    name: str
    builder: str | None  # a function in build.py; None runs the plain export
    engine: str = "onnxruntime"  # a function in serve.py
    # For `pip install`, into a folder that only this contender sees.
    packages: tuple[str, ...] = ()
    only: str | None = None

    def folder(self, work: Path, model: Model) -> Path:
        return work / model.name / (self.builder or "plain")

    def build(self, work: Path, model: Model) -> dict[str, float]:
        """The seconds and peak bytes that it took. A finished build is kept."""
        folder = self.folder(work, model)
        record = folder / "cost.json"
        if not record.exists():
            arguments = self.builder, model.name, PLAIN.folder(work, model), folder
            start = time.perf_counter()
            if self._start(work, "build", *arguments).wait():
                raise Failure(f"{self.name} could not build {model.name}; see its log in {work}.")
            seconds = time.perf_counter() - start
            cost = {"seconds": seconds, "bytes": int((folder / "peak_bytes").read_text())}
            record.write_text(json.dumps(cost))
        return json.loads(record.read_text())

    def load(self, work: Path, row: Row) -> subprocess.Popen:
        graph = self.folder(work, row.model) / row.graph(merged=self in (PLAIN, OURS))
        return self._start(work, "serve", self.engine, ROWS.index(row), graph)

    def _start(self, work: Path, module: str, *arguments: object) -> subprocess.Popen:
        packages = work / "packages" / self.name
        if self.packages and not packages.exists():
            install = ["install", "--quiet", "--target", str(packages)]
            subprocess.run([sys.executable, "-m", "pip", *install, *self.packages], check=True)
        with (work / f"{self.name}.log").open("a") as log:
            return subprocess.Popen(
                [sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)],
                env=os.environ | NO_TELEMETRY | {"PYTHONPATH": str(packages)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if module == "serve" else log,
                stderr=log,
                text=True,
            )


def ask(
    process: subprocess.Popen, feed: Path, runs: int, output: Path | None = None
) -> list[float]:
    """Between turns a process is suspended: a default session's threads spin on after a run."""
    try:
        process.send_signal(signal.SIGCONT)
        print(json.dumps([str(feed), runs, output and str(output)]), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())
    except (BrokenPipeError, ValueError) as error:
        raise Failure from error
    finally:
        process.send_signal(signal.SIGSTOP)


PLAIN = Contender("plain", "plain")
OURS = Contender("onnxkiln", "ours")
PEERS = (
    Contender("onnxruntime optimizer", "onnxruntime_optimizer"),
    Contender("onnxslim", "onnxslim", packages=("--no-deps", "onnxslim==0.1.98", "colorama")),
    Contender(
        "genai builder",
        "genai_builder",
        packages=("onnxruntime-genai==0.18.0", "transformers==5.27.1"),
        only="SmolLM2",
    ),
    Contender("OpenVINO", None, "openvino", packages=("--no-deps", "openvino==2026.5.1")),
    Contender("PyTorch", None, "pytorch"),
)
