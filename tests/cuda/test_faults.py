"""A full GPU and an illegal memory access, with the CPU's sessions standing in for CUDA's."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.exporters.bundle.cases import Case
from onnxkiln_workers.exporters.bundle.orders import Usage
from onnxkiln_workers.exporters.inputs.snippets import run_snippet
from onnxkiln_workers.pipeline.benchmark.measure import _replay
from onnxkiln_workers.pipeline.runtime.binding import BOUND_DEVICES
from onnxkiln_workers.pipeline.runtime.gpu_memory import OutOfGpuMemory, means_no_memory
from onnxkiln_workers.pipeline.runtime.process import explain
from onnxkiln_workers.pipeline.runtime.runner import GraphRunner
from onnxkiln_workers.pipeline.verify.parity import Verifier
from onnxkiln_workers.targets import CUDA
from tests.cuda.device.sitecustomize import ILLEGAL, Session
from tests.workers.passes.graphs import parse

GRAPH = SimpleNamespace(file="model.onnx", draws_random=False)
FITS, TOO_LARGE, OUT_OF_BOUNDS = (Case("", {"size": np.array([n])}) for n in (2, 2**58, -1))


@pytest.fixture
def runner(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("device")), prepend=os.pathsep)
    monkeypatch.setattr(ort, "InferenceSession", Session)
    monkeypatch.setattr(Session, "is_spoiled", False)
    monkeypatch.setitem(BOUND_DEVICES, "CUDAExecutionProvider", "cpu")
    graph = parse("(int64[1] size) => (float[n] y) { y = ConstantOfShape(size) }")
    onnx.save(graph, tmp_path / GRAPH.file)
    return lambda **how: GraphRunner(tmp_path, [GRAPH], CUDA, **how)


def test_an_illegal_access_is_named_and_spoils_no_later_call(runner):
    checked = runner()
    with pytest.raises(OutOfGpuMemory):
        list(checked.run(TOO_LARGE))
    with pytest.raises(RuntimeError, match=ILLEGAL):  # though the arena's message is the same
        list(checked.run(OUT_OF_BOUNDS))
    for later in (checked, runner(timed=True)):
        assert next(later.run(FITS)).outputs["y"].shape == (2,)


def test_a_full_gpu_is_no_finding_of_the_parity_check(runner):
    timed, reference = runner(timed=True), SimpleNamespace(case=TOO_LARGE, calls=[("", {})])
    bundle = SimpleNamespace(manifest=SimpleNamespace(graphs=[]), reference=lambda _: reference)
    with pytest.raises(KilnError, match="GPU is out of memory") as caught:
        Verifier(bundle, CUDA, None)._examine("", timed.run, True)
    assert caught.value.code == ErrorCode.OUT_OF_MEMORY

    with pytest.raises(KilnError) as caught:
        _replay(timed, SimpleNamespace(cases=[TOO_LARGE], workload=SimpleNamespace(name="w")))
    assert explain(caught.value).code == ErrorCode.OUT_OF_MEMORY


def test_nor_of_the_snippets(tmp_path):
    line, _ = run_snippet("raise RuntimeError('CUDA out of memory. Tried to allocate')", tmp_path)
    producer = SimpleNamespace(use=lambda *_: Usage([line], None))
    with pytest.raises(OutOfGpuMemory):
        Verifier(None, CUDA, producer).check_usage(tmp_path)


@pytest.mark.parametrize(
    ("message", "is_full"),
    [
        ("CUDA failure 2: out of memory ; GPU=0", True),
        ("CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED ; GPU=0", True),
        ("CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        (ILLEGAL, False),
    ],
)
def test_each_library_has_its_words_for_it(message, is_full):
    assert means_no_memory(message) == is_full
