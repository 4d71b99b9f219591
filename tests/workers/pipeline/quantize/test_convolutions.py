"""Static int8 for convolutions, on bare graphs, through calibration and the search."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.bundle.accuracy import AccuracySet, Reading, Trial
from onnxkiln_workers.exporters.bundle.cases import Case
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.pipeline.quantize.accuracy import AccuracyCheck
from onnxkiln_workers.pipeline.quantize.mixed_precision import Quantizer
from onnxkiln_workers.targets import CPU, CUDA, target_for
from tests.targets import OLDEST
from tests.workers.passes.graphs import normal, parse, run, session

IMAGE = "float[b, 32, h, w] x"
SAME = "<pads = [1, 1, 1, 1]>"
RESIDUAL = f"""({IMAGE}) => (float[b, 32, p, q] y) {{
    [A] a = Conv{SAME}(x, A, bias) r = Relu(a)
    m = MaxPool<kernel_shape = [2, 2]>(r)
    [B] c = Conv{SAME}(m, B) s = Relu(c)
    [C] d = Conv{SAME}(s, C, bias) e = Add(d, m) t = Relu(e)
    [D] y = Conv{SAME}(t, D)
}}"""
INVERTED = f"""({IMAGE}) => (float[b, 32, p, q] y)
<float zero = {{0}}, float six = {{6}}, int64[8] edges = {{0, 0, 0, 1, 0, 0, 2, 1}}> {{
    [A] a = Conv{SAME}(x, A, bias) r = Clip(a, zero, six)
    padded = Pad(r, edges)
    [B] c = Conv<group = 32, strides = [2, 2]>(padded, B) s = Clip(c, zero, six)
    [C] y = Conv{SAME}(s, C)
}}"""
SPEECH = """(float[b, 32, t] x) => (float[b, 32, u] y) {
    [A] a = Conv<auto_pad = "SAME_UPPER">(x, A, bias) g = Relu(a)
    [B] y = Conv<dilations = [2], group = 2>(g, B)
}"""
BRANCHING = f"""({IMAGE}) => (float[b, 32, h, w] a, float[b, 32, h, w] y) {{
    [A] a = Conv<pads = [2, 2, 2, 2]>(x, A, bias) r = Relu(a)
    [B] c = Conv{SAME}(r, B) e = Add(c, x)
    [C] d = Conv{SAME}(e, C) y = Mul(d, r)
}}"""
ALONE = f"({IMAGE}) => (float[b, 32, p, q] y) {{ [A] y = Conv(x, A) }}"


def kernel(*shape, seed=0):
    return normal(*shape, seed=seed) / np.float32(np.prod(shape[1:]) ** 0.5)


DENSE = {name: kernel(32, 32, 3, 3, seed=n) for n, name in enumerate("ABCD")}
GRAPHS = {
    "residual": (RESIDUAL, DENSE),
    "inverted": (INVERTED, {"A": 4 * DENSE["A"], "B": kernel(32, 1, 3, 3), "C": DENSE["C"]}),
    "speech": (SPEECH, {"A": kernel(32, 32, 13), "B": kernel(32, 16, 13)}),
    "branching": (BRANCHING, {"A": kernel(32, 32, 5, 5), "B": DENSE["B"], "C": DENSE["C"]}),
}


def quantizer(folder, text, kernels, bound=0, target=CPU, inputs=None):
    model = parse(text, 17)
    for name, value in (kernels | {"bias": normal(32)}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    onnx.save(model, folder / "model.onnx")
    size = (12, 12) if IMAGE in text else (80,)
    inputs = inputs or [normal(2, 32, *size, seed=100 + n) for n in range(6)]
    cases = [Case("images", {"x": x}) for x in inputs]
    judged, probe = [Trial(case) for case in cases[4:]], [Trial(cases[0])]
    bounds = {"mean_cosine": bound, "min_cosine": 0}
    samples = AccuracySet(
        Reading("vectors", "rows"), bounds, [judged], cases[:4], probe, 4, 8, "request"
    )
    (scratch := folder / "scratch").mkdir()
    check = AccuracyCheck(samples, folder, (Graph("model.onnx", "model", ()),), target, scratch)
    return Quantizer(folder, check, lambda _: None)


def error(folder, x):
    paths = folder / "model.onnx", folder / "out/model.onnx"
    pairs = zip(*(run(session(onnx.load(path)), {"x": x}) for path in paths), strict=True)
    return max(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) for theirs, ours in pairs)


def kernels_run(folder):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "run.onnx"), 3
    ort.InferenceSession(folder / "out/model.onnx", options)
    return Counter(node.op_type for node in onnx.load(folder / "run.onnx").graph.node)


def unseen(text):
    """Of another size than calibration's."""
    return normal(3, 32, *((9, 14) if IMAGE in text else (50,)), seed=7)


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("consumer", ["onnxruntime", "onnx"])
def test_convolutions_stay_near_their_fp32_result(name, consumer, tmp_path):
    target = target_for(OptimizeRequest(model_id="/", target=consumer))
    layers, _ = quantizer(tmp_path, *GRAPHS[name], target=target).lower("int8", tmp_path / "out")

    assert {(layer.precision, layer.reason) for layer in layers} == {("int8", None)}
    assert 0 < error(tmp_path, unseen(GRAPHS[name][0])) < 0.06
    onnx.checker.check_model(model := onnx.load(tmp_path / "out/model.onnx"), full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    is_unsigned = any(each.data_type == onnx.TensorProto.UINT8 for each in model.graph.initializer)
    assert is_unsigned == (consumer != "onnx")


@pytest.mark.parametrize("name", ["residual", "inverted"])
def test_the_default_session_stays_in_integers_from_the_first_to_the_last(name, tmp_path):
    quantizer(tmp_path, *GRAPHS[name]).lower("int8", tmp_path / "out")

    found = kernels_run(tmp_path)
    assert found["QLinearConv"] == len(GRAPHS[name][1])
    assert (found["QuantizeLinear"], found["DequantizeLinear"], found["Transpose"]) == (1, 1, 2)


@pytest.mark.parametrize("raised", "ABCD")
def test_any_convolution_can_be_left_in_fp32(raised, tmp_path):
    converter = quantizer(tmp_path, RESIDUAL, DENSE).converter
    plan = {key: "fp32" if key[1] == raised else "int8" for key in converter.sizes}
    (tmp_path / "out").mkdir()
    converter.build("int8", plan, tmp_path / "out")

    assert kernels_run(tmp_path)["QLinearConv"] == 3
    assert error(tmp_path, unseen(RESIDUAL)) < 0.06


def test_the_search_raises_the_sensitive_convolution_alone(tmp_path):
    """Two huge inputs of C cancel out, and rounding them drowns the others."""
    b, c = DENSE["B"].copy(), DENSE["C"].copy()
    b[1], c[:, 0], c[:, 1] = b[0], 3000, -3000
    text = RESIDUAL.replace("s = Relu(c)", "s = Tanh(c)")
    lowering = quantizer(tmp_path, text, DENSE | {"B": b, "C": c}, bound=0.998)
    layers, accuracy = lowering.lower("int8", tmp_path / "out")

    assert accuracy.passed
    assert [layer.name for layer in layers if layer.precision == "fp32"] == ["C"]


def test_loud_and_dead_channels_cost_no_accuracy(tmp_path):
    loudness = np.float32([100] * 4 + [1] * 24 + [1e-30, 1e-30, 0, 0]).reshape(32, 1, 1)
    kernels = {"B": DENSE["B"] * loudness[:, None], "C": DENSE["C"] / loudness.clip(1)}
    kernels["D"] = DENSE["D"] * np.minimum(loudness, 1)[:, None]
    text = RESIDUAL.replace("(t, D)", "(t, D, bias)")
    quantizer(tmp_path, text, DENSE | kernels).lower("int8", tmp_path / "out")

    assert error(tmp_path, unseen(RESIDUAL)) < 0.06


@pytest.mark.parametrize("name", ["residual", "inverted"])
def test_the_largest_codes_do_not_saturate_without_vnni(name, tmp_path):
    text, kernels = GRAPHS[name]
    ones = {key: np.full_like(value, 1 / value[0].size) for key, value in kernels.items()}
    x = np.ones((2, 32, 12, 12), np.float32)
    quantizer(tmp_path, text, ones, inputs=[x] * 6).lower("int8", tmp_path / "out")

    assert error(tmp_path, x) < 0.02
    stored = map(
        onnx.numpy_helper.to_array, onnx.load(tmp_path / "out/model.onnx").graph.initializer
    )
    assert max(np.abs(each).max() for each in stored if each.shape == (32, 32, 3, 3)) == 64


def test_int4_has_them_in_8_bits_and_says_so(tmp_path):
    layers, _ = quantizer(tmp_path, RESIDUAL, DENSE).lower("int4", tmp_path / "out")
    assert all(each.precision == "int8" and "no 4-bit" in each.reason for each in layers)


def test_without_finite_samples_they_stay_in_fp32(tmp_path):
    inputs = [np.full((1, 32, 12, 12), np.nan, np.float32)] * 4 + [unseen(RESIDUAL)]
    layers, _ = quantizer(tmp_path, RESIDUAL, DENSE, inputs=inputs).lower("int8", tmp_path / "out")
    assert {(each.precision, "no range" in each.reason) for each in layers} == {("fp32", True)}


@pytest.mark.parametrize(
    ("text", "kernels", "reason"),
    [
        (ALONE.replace("Conv", "Conv<group = 32>"), {"A": kernel(32, 1, 7, 7)}, "costs what"),
        (ALONE, {"A": kernel(32, 32, 5, 5)}, "stands alone"),
        (RESIDUAL.replace("t, D", "t, A"), DENSE, "share it"),
        (
            RESIDUAL.replace("y = Conv", "z = Conv").replace("(t, D)", "(t, D) y = MatMul(z, W)"),
            DENSE | {"W": normal(512, 1024)},
            "too little of the work",
        ),
    ],
    ids=["a depthwise one", "a lone one", "a shared kernel", "a front end"],
)
def test_what_would_not_gain_stays_in_fp32_with_the_reason(text, kernels, reason, tmp_path):
    converter = quantizer(tmp_path, text, kernels).converter
    assert ("model.onnx", "A") not in converter.sizes
    (tmp_path / "out").mkdir()
    first, *_ = converter.build("int8", {}, tmp_path / "out")
    assert (first.precision, reason in first.reason) == ("fp32", True)


def test_cuda_has_no_kernel_for_them(tmp_path):
    assert not quantizer(tmp_path, RESIDUAL, DENSE, target=CUDA).converter.sizes


@pytest.mark.wide
@pytest.mark.parametrize("name", ["residual", "inverted"])
def test_the_oldest_release_runs_them(name, tmp_path):
    lowering = quantizer(tmp_path, *GRAPHS[name], bound=0.998, target=OLDEST)
    layers, accuracy = lowering.lower("int8", tmp_path / "out")
    assert (accuracy.passed, {layer.precision for layer in layers}) == (True, {"int8"})
