"""Whole jobs, and the facts that lowering relies on, on a real GPU."""

import numpy as np
import onnx
import pytest

from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.inputs.bounds import bounds_for
from onnxkiln_workers.exporters.optimum.torch_model import TorchModel
from onnxkiln_workers.pipeline.package.fallbacks import computed_on_the_cpu
from onnxkiln_workers.pipeline.run import run_pipeline
from onnxkiln_workers.pipeline.runtime.binding import run_once
from onnxkiln_workers.pipeline.runtime.gpu_memory import OutOfGpuMemory
from onnxkiln_workers.pipeline.runtime.other_runtimes import OUR_OWN, RemoteSession
from onnxkiln_workers.pipeline.runtime.sessions import open_session
from onnxkiln_workers.targets import TARGETS
from tests.cuda.test_flash import ROWS, Guarded, mask_of
from tests.cuda.test_lowering import cached, masked
from tests.workers.passes import blocks as b
from tests.workers.passes.graphs import apply, normal, parse, run, session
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


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "int4"])
@pytest.mark.parametrize(
    "name", ["bert", "albert", "gpt2", "llama", "bart", "flan-t5", "vit", "whisper", "wav2vec2"]
)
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
    assert not [each for each in report.dropped_passes if "cost time" not in each.reason]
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


@pytest.mark.parametrize("kv_heads", [b.HEADS, 1])
@pytest.mark.parametrize("case", ["padding", "causal and padding"])
def test_flash_attention_gives_what_the_bias_gives_also_at_padded_positions(case, kv_heads):
    block = Guarded(original := masked(case, kv_heads))
    for rows, *_ in (ROWS["no padding"], ROWS["right padding"], ROWS["a hole"]):
        mask = mask_of(rows).repeat(43, 1)  # past one tile of keys
        feed = {"x": normal(*mask.shape, b.WIDTH), "mask": mask}
        assert_close(on_the_gpu(block.model, feed)[0], run(session(original), feed)[0])


def test_flash_attention_appends_to_a_cache():
    original, feeds = cached(8, shapes=[(1, 6, 0), (1, 1, 5), (1, 3, 4), (1, 1, 300)])
    block = Guarded(original)
    for feed in feeds:
        pairs = zip(on_the_gpu(block.model, feed), run(session(original), feed), strict=True)
        for found, expected in pairs:
            assert_close(found, expected)


def apart(text, folder):
    onnx.save(parse(text), folder / "model.onnx")
    return RemoteSession(folder / "model.onnx", "cuda", OUR_OWN)


def test_a_full_gpu_is_told_from_a_wrong_graph(tmp_path):
    loaded = apart("(int64[1] size) => (float[n] y) { y = ConstantOfShape(size) }", tmp_path)
    with pytest.raises(OutOfGpuMemory):
        loaded.run(None, {"size": np.array([2**40])})


def test_an_illegal_access_spoils_no_later_call(tmp_path):
    """The memory-efficient kernel trusts a row's length, and where its queries and keys lie."""
    text = """(float16[1, 8, 64] x, int32[5] spans) => (float16[1, 8, 64] y) {
        y = com.microsoft.MultiHeadAttention<num_heads = 1>(x, x, x, "", spans)
    }"""

    loaded = apart(text, tmp_path)

    def attend(start):
        spans = np.array([8, start, start + 8, start, start + 8], np.int32)
        return loaded.run(None, {"x": np.ones((1, 8, 64), "f2"), "spans": spans})

    with pytest.raises(RuntimeError, match="illegal"):
        attend(2**30)
    assert_close(attend(0)[0], np.ones((1, 8, 64)))


def test_a_node_without_a_cuda_kernel_is_reported(tmp_path):
    model = parse("(float[n, 4, 4] x) => (float[n] y) { p = MatMul(x, x) [det] y = Det(p) }")
    onnx.save(model, tmp_path / "model.onnx")
    (found,) = computed_on_the_cpu(tmp_path / "model.onnx", "cuda")
    assert (found.file, found.node, found.operator) == ("model.onnx", "det", "Det")
