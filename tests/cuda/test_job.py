"""A whole job for CUDA's target, with the CPU as its provider."""

import onnx_ir as ir
import pytest

from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.pipeline import run
from onnxkiln_workers.pipeline.benchmark import measure
from onnxkiln_workers.targets import TARGETS
from tests.cuda.rules import flash_paths
from tests.cuda.test_on_a_gpu import sound_bounds
from tests.cuda.test_quantized import ON_THE_CPU, activation_types
from tests.workers.pipeline.test_search import timing
from tests.zoo import save_model


@pytest.mark.wide
def test_an_int8_job_times_its_passes_in_fp16_and_computes_in_it(tmp_path, monkeypatch):
    def benchmark(bundle, folder, *rest):
        timed.append((folder.name.rpartition("-")[2], flash_paths(ir.load(folder / "model.onnx"))))
        measured = real(bundle, folder, *rest)
        for part in (measured, *measured.workloads):
            part.speedup = timing(2).speedup
        return measured

    timed, real = [], run.benchmark
    monkeypatch.setattr(run, "benchmark", benchmark)
    monkeypatch.setattr(measure, "MAX_SECONDS", 0.05)
    monkeypatch.setitem(TARGETS, "cpu", ON_THE_CPU)
    request = OptimizeRequest(
        model_id=str(save_model("bert", tmp_path / "model")),
        precision="int8",
        accuracy=sound_bounds("bert", "int8"),
        samples=["The kiln is hot.", "A blue jug.", "Clay dries slowly in the shed.", "It runs."],
        workloads=[{"name": "short", "lengths": [8, 5]}],
    )
    report = run.run_pipeline(request, tmp_path / "out", tmp_path / "scratch", lambda event: None)

    guarded = ["key lengths"] * 2
    assert timed == [("fp16", []), ("fp16", guarded), ("int8", guarded)]
    assert report.accuracy.passed and not report.dropped_passes
    assert set(activation_types(ir.load(tmp_path / "out" / "model.onnx"))) == {"FLOAT16"}
