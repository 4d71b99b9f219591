"""A pipeline that starts in a moment and misbehaves on demand: the model's name says how."""

import ctypes
import hashlib
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

from scripted_figures import attention, benchmark, generation

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.graphs import EXACT_PASSES
from onnxkiln_workers.contract.measurements import Parity, ParityCase
from onnxkiln_workers.contract.model_id import model_name
from onnxkiln_workers.contract.progress import STAGES, Log, StageFinished, StageStarted, Step
from onnxkiln_workers.contract.report import (
    CheckFailed,
    FileEntry,
    Machine,
    Report,
    Requirements,
    RewriteReport,
    Source,
)
from onnxkiln_workers.contract.targets import TargetReport
from onnxkiln_workers.targets import target_for

FILES = {"model.onnx": bytes(range(256)) * 64, "1_Pooling/config.json": b"{}"}
# More than one part of an upload, and several of a download.
LARGE_BYTES = 20 << 20


def require_provider(provider):
    """It has them all, unless the GPU is hidden."""
    if provider == "cuda" and os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        raise KilnError(ErrorCode.PROVIDER_UNAVAILABLE, "There is no GPU.")


def run_pipeline(
    request,
    output,
    scratch,
    emit,
    samples=None,
    base_roots=None,
    trusted_code=None,
    sample_file=None,
    goals=(),
):
    name = request.model_id.rpartition("/")[2]
    target = target_for(request)
    require_provider(request.provider)
    print("a library's noise, on standard output")
    emit(Log(message="Starting."))
    if samples:
        emit(Log(message=f"samples {hashlib.sha256(samples.read_bytes()).hexdigest()}"))
    if sample_file and sample_file.columns:
        emit(Log(message=f"columns {sample_file.columns}"))
    if (source := Path(request.model_id)).is_relative_to(scratch.parent):  # An upload.
        top = source.parent if source.is_file() else source
        files = {str(f.relative_to(top)): f.read_text() for f in top.rglob("*") if f.is_file()}
        emit(Log(message=f"source {json.dumps([source.name, files])}"))
    emit(StageStarted(stage="export"))
    (scratch / "half-written.onnx").write_bytes(b"half")
    tempfile.mkstemp()
    misbehave(name, emit)
    emit(StageFinished(stage="export", seconds=0.5))
    emit(StageStarted(stage="verify"))
    report = Report(
        created_at=datetime.now(UTC),
        source=Source(
            model_id=model_name(request.model_id), commit=None, task="fill-mask", model_type="bert"
        ),
        precision="fp32",
        versions={},
        machine=Machine(cpu="any", cores=1, memory_bytes=1, platform="any"),
        graphs=[],
        parity=parity(passed=name != "disagrees"),
        target=TargetReport(name=target.consumer),
        notes=[request.model_dump_json()],
    )
    if release := request.min_onnxruntime:
        report.requires = Requirements(provider="cpu", opsets={}, min_onnxruntime=release)
    if name == "measured":  # The commit's first digit is the latency.
        report.source.commit = request.revision
        report.graphs = attention(fused=3, left=1)
        report.benchmark = benchmark(single=(int((request.revision or "5")[0]), 0.1))
        report.benchmark.generation = generation() if request.task == "text-generation" else None
    if not report.parity.passed:
        raise CheckFailed(ErrorCode.PARITY_FAILED, "The export disagrees with PyTorch.", report)
    large = {"model.onnx_data": os.urandom(LARGE_BYTES)} if name.startswith("large") else {}
    for path, content in (FILES | large).items():
        (output / path).parent.mkdir(parents=True, exist_ok=True)
        (output / path).write_bytes(content)
        digest = hashlib.sha256(content).hexdigest()
        report.files.append(FileEntry(path=path, size_bytes=len(content), sha256=digest))
    (output / "report.json").write_text(report.model_dump_json())
    if name.endswith("holds-at-the-end"):
        hold(emit)
    elif name.startswith("holds-in-"):
        for stage in STAGES:
            emit(StageStarted(stage=stage))
            if name in (f"holds-in-{stage}", "holds-in-each"):
                hold(emit)
    return report


def require_gpu():
    """PyTorch's part of the above."""


def rewrite_file(order, emit):
    source, target = order.source, order.target
    options = order.model_dump(include={"provider", "num_heads", "hidden_size"})
    options |= order.model_dump(include={"consumer", "min_onnxruntime"}, exclude_defaults=True)
    options["passes"] = order.passes.names(default=EXACT_PASSES)
    target.write_bytes(source.read_bytes().replace(b"one.onnx_data", b"out.onnx_data"))
    if order.samples:
        emit(Log(message=f"samples {hashlib.sha256(order.samples.read_bytes()).hexdigest()}"))
    misbehave(source.stem, emit)
    target.with_name(f"{target.name}_data").write_text("new weights")
    return RewriteReport(
        versions={},
        graphs=[],
        parity=parity(passed=True),
        requires=Requirements(provider="cpu", opsets={}, min_onnxruntime="1.30"),
        files=[],
        notes=[json.dumps(options)],
    )


def parity(passed):
    error = 1e-6 if passed else 0.5
    case = ParityCase(name="one token", output="logits", error=error, bound=1e-4, passed=passed)
    return Parity(passed=passed, cases=[case])


def misbehave(name, emit):
    if name == "holds":
        hold(emit)
    elif name == "segfaults":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.kill(os.getpid(), signal.SIGSEGV)
    elif name == "exits":
        os._exit(0)
    elif name == "raises":
        raise RuntimeError(f"a bug, with {os.environ.get('HF_TOKEN')} in its message")
    elif name == "fills-the-disk":
        Path("/dev/full").write_text("weights")
    elif name == "eats-memory":  # In a process of its own, which must count too.
        eat = "import time; kept = b'x' * (400 << 20); time.sleep(300)"
        subprocess.run([sys.executable, "-S", "-c", eat])
    elif name == "takes-a-while":
        time.sleep(3)
    elif name == "counts-and-blocks":
        for number in range(1, 901):
            step = Step(name="case", number=number, total=900)
            emit(Log(message=str(step), step=step))
        ctypes.PyDLL(None).sleep(10)  # Unlike time.sleep, it keeps the interpreter's lock.
    elif name == "is-gated":
        raise KilnError(ErrorCode.MODEL_GATED, "Accept the licence.")
    elif name == "lists-its-environment":
        emit(Log(message=json.dumps(sorted(os.environ))))


def hold(emit):
    """Start a process of its own, tell the test who runs, and wait for SIGUSR1."""
    released = []
    signal.signal(signal.SIGUSR1, lambda *_: released.append(True))
    inner = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(300)"])
    emit(Log(message=f"holding {os.getppid()} {os.getpid()} {inner.pid}"))
    deadline = time.monotonic() + 300
    while not released and time.monotonic() < deadline:
        time.sleep(0.05)
