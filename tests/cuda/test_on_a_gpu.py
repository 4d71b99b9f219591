"""Whole jobs, and the facts that lowering relies on, on a real GPU."""

import numpy as np
import onnx
import pytest

from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.inputs.bounds import bounds_for
from onnxkiln_workers.exporters.optimum.torch_model import TorchModel
from onnxkiln_workers.pipeline.package.fallbacks import cpu_fallbacks
from onnxkiln_workers.pipeline.run import run_pipeline
from onnxkiln_workers.pipeline.runtime.binding import run_once
from onnxkiln_workers.pipeline.runtime.sessions import open_session
from onnxkiln_workers.targets import TARGETS
from tests.cuda.test_lowering import cached, masked
from tests.workers.passes import blocks as b
from tests.workers.passes.graphs import apply, parse, run, session
from tests.workers.passes.half.conversion import assert_close, halved
from tests.workers.pipeline.quantize.test_precisions import SOUND
from tests.zoo import ZOO, build_model, save_model

pytestmark = pytest.mark.cuda


def sound_bounds(name, precision):
    metrics = bounds_for(TorchModel(build_model(name), ZOO[name].task), precision, None)
    return {metric: SOUND[precision].get(metric, 0) for metric in metrics}


def on_the_gpu(model, feed):
    loaded = open_session(model.SerializeToString(), "cuda")
    return run_once(loaded, {each.name: feed[each.name] for each in loaded.get_inputs()})


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "bart", "flan-t5", "vit", "whisper"])
def test_a_job_runs_wholly_on_the_gpu_and_names_it(tmp_path, name, precision):
    model = save_model(name, tmp_path / "model")
    request = OptimizeRequest(
        model_id=str(model),
        provider="cuda",
        precision=precision,
        accuracy=None if precision == "fp32" else sound_bounds(name, precision),
    )
    report = run_pipeline(request, tmp_path / "out", tmp_path / "scratch", lambda event: None)
    assert report.parity.passed
    assert not [each for each in report.dropped_passes if "slower" not in each.reason]
    assert report.benchmark.provider == report.requires.provider == "cuda"
    assert report.machine.gpu
    assert "onnxruntime-gpu" in report.versions
    assert "onnxruntime" not in report.versions
    assert report.fallbacks == []


@pytest.mark.parametrize("kv_heads", [b.HEADS, 1])
@pytest.mark.parametrize("case", ["padding", "causal", "causal and padding", "both at -inf"])
@pytest.mark.parametrize("length", [13, 256])  # the unfused kernel, and the memory-efficient one
def test_masks_hold_also_for_queries_that_see_no_key(case, kv_heads, length):
    model, feed = masked(case, kv_heads), b.feed(5, length)
    (expected,) = run(session(model), feed)
    lowered, _ = apply(model, target=TARGETS["cuda"])
    assert_close(on_the_gpu(lowered, feed)[0], expected, 1e-4)

    (half,) = on_the_gpu(halved(lowered, target=TARGETS["cuda"])[0], feed)
    real = feed["mask"].astype(bool)
    assert np.isfinite(half).all()
    assert_close(half[real], expected[real])


@pytest.mark.parametrize("size", [8, 6])
def test_a_cache_grows_at_any_head_size_and_alignment(size):
    model, feeds = cached(size, shapes=[*b.CACHED_SHAPES, (2, 16, 1), (2, 256, 3)])
    lowered, _ = apply(model, target=TARGETS["cuda"])
    for feed in feeds:
        for found, expected in zip(
            on_the_gpu(lowered, feed), run(session(model), feed), strict=True
        ):
            assert_close(found, expected, 1e-4)


def test_a_node_without_a_cuda_kernel_is_reported(tmp_path):
    model = parse("(float[n, 4, 4] x) => (float[n] y) { p = MatMul(x, x) [det] y = Det(p) }")
    onnx.save(model, tmp_path / "model.onnx")
    (found,) = cpu_fallbacks(tmp_path, "cuda")
    assert (found.file, found.node, found.operator) == ("model.onnx", "det", "Det")
