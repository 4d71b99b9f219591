import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxkiln_workers.passes.quantize.encoding import Format
from onnxkiln_workers.passes.quantize.rewrite import SWITCH, imitate_half
from onnxkiln_workers.passes.quantize.watching import watch
from onnxkiln_workers.passes.quantize.weights import find_weights
from tests.targets import OLDEST
from tests.workers.passes.graphs import ints, nodes_of, normal, run, session
from tests.workers.passes.quantize.graphs import error, graph, large_tensors, quantized

PER_TOKEN = Format(8, in_blocks=False)
# With the most that each may differ from fp32, relative to the output's norm.
FORMATS = {PER_TOKEN: 0.03, Format(8, in_blocks=True): 0.015, Format(4, in_blocks=True): 0.16}
PRODUCT = "(float[b, s, 64] x) => (float[b, s, 48] y) { y = MatMul(x, W) }"
TIED = """(int64[b, s] ids) => (float[b, s, 80] y) {
    x = Gather(W, ids)
    head = Transpose<perm = [1, 0]>(W)
    y = MatMul(x, head)
}"""
BRANCHES = """(float[b, 64] x, bool[1] flag) => (float[b, 48] y) {
    y = If(flag) <
        then_branch = a () => (float[b, 48] p) { n = Neg(x) p = MatMul(n, W) },
        else_branch = c () => (float[b, 48] q) { q = MatMul(x, W) }>
}"""


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize(
    ("text", "opset", "weights", "x"),
    [
        (PRODUCT, 18, {"W": normal(64, 48)}, normal(3, 7, 64)),
        (PRODUCT, 11, {"W": normal(64, 48)}, normal(1, 1, 64)),
        (PRODUCT.replace("64", "40"), 23, {"W": normal(40, 48)}, normal(2, 5, 40)),
        (
            "(float[b, 64] x) => (float[b, 48] y) { y = Gemm<transB = 1>(x, W, B) }",
            18,
            {"W": normal(48, 64), "B": 5 * normal(48)},
            normal(9, 64),
        ),
    ],
    ids=["MatMul", "one token in opset 11", "a width in no whole blocks", "Gemm"],
)
def test_a_product_stays_near_its_fp32_result(format, text, opset, weights, x):
    model = graph(text, opset, **weights)
    result = quantized(model, format, x.reshape(-1, x.shape[-1]).repeat(2, 0) + normal(1, 1))

    assert 0 < error(model, result, {"x": x}) < FORMATS[format]
    assert not nodes_of(result, "MatMul") + nodes_of(result, "Gemm")


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize("width", [64, 48, 40])
def test_a_tied_table_is_stored_once(format, width):
    model = graph(TIED, W=normal(80, width))
    result = quantized(model, format, normal(50, width) * np.linspace(0.5, 2, width, dtype="f"))

    assert error(model, result, {"ids": ints([0, 79, 5], [7, 7, 40])}) < 1.3 * FORMATS[format]
    assert len(large_tensors(result, 40 * width)) == 1


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_both_branches_read_one_copy(format):
    model = graph(BRANCHES, W=normal(64, 48))
    result = quantized(model, format, normal(200, 64))

    for flag in (True, False):
        assert (
            error(model, result, {"x": normal(5, 64), "flag": np.array([flag])}) < FORMATS[format]
        )
    assert len(large_tensors(result, 32 * 48)) == 1


def test_a_row_does_not_depend_on_its_neighbours():
    loaded = session(quantized(graph(PRODUCT, W=normal(64, 48)), PER_TOKEN))
    x = normal(3, 4, 64) * np.float32([1, 1000, 0])[:, None, None]

    (together,), (alone,) = run(loaded, {"x": x}), run(loaded, {"x": x[:1]})

    np.testing.assert_array_equal(together[:1], alone)
    assert not together[2].any()


def test_a_product_takes_no_tokens_at_all():
    loaded = session(quantized(graph(PRODUCT, W=normal(64, 48)), PER_TOKEN))
    assert run(loaded, {"x": normal(3, 0, 64)})[0].shape == (3, 0, 48)


@pytest.mark.parametrize("calibrated", [False, True])
def test_no_two_neighbouring_products_can_overflow_16_bits(calibrated):
    """x86 without VNNI saturates there; a CPU with it would never show the fault."""
    rows = normal(200, 8) @ normal(8, 64, seed=1) if calibrated else None
    for text, shape, axis in ((PRODUCT, (64, 48), 0), (TIED, (80, 64), 1)):
        (codes,) = large_tensors(quantized(graph(text, W=normal(*shape)), PER_TOKEN, rows), 64 * 48)
        pairs = np.moveaxis(onnx.numpy_helper.to_array(codes), axis, 0).reshape(32, 2, -1)
        assert 255 * np.abs(pairs.sum(1, dtype=int)).max() < 2**15
        assert np.abs(pairs.astype(int)).max() > 100


@pytest.mark.parametrize("width", [63, 64, 777])
@pytest.mark.parametrize("tokens", [1, 7])
def test_the_kernel_adds_no_other_two_in_16_bits(width, tokens):
    """Every activation is 255, and of four weights in a row any two but neighbours overflow."""
    text = f"(float[s, {width}] x) => (float[s, 48] y) {{ y = MatMul(x, W) }}"
    patterns = np.float32([[1, 0, 1, 0], [0, 1, 1, 0], [1, 0, 0, 1], [0, -1, 0, -1]])
    model = graph(text, W=np.tile(patterns.T, (width, 12))[:width])
    feed = {"x": np.ones((tokens, width), np.float32)}
    assert error(model, quantized(model, PER_TOKEN), feed) < 1e-5


def test_outliers_are_moved_into_the_weights():
    loud = np.where(np.arange(64) == 9, 200, 1).astype(np.float32)
    model, feed = graph(PRODUCT, W=normal(64, 48) / loud[:, None]), {"x": normal(2, 30, 64) * loud}

    blind = error(model, quantized(model, PER_TOKEN), feed)
    calibrated = error(model, quantized(model, PER_TOKEN, normal(500, 64) * loud), feed)

    assert calibrated < blind / 5


@pytest.mark.parametrize(
    ("body", "shape", "cause"),
    [
        ("p = MatMul(x, W) s = ReduceSum(W) y = Add(p, s)", (64, 48), "ReduceSum reads it"),
        ("y = Gemm<alpha = 2.0>(x, W)", (64, 48), "Gemm reads it"),
        ("y = MatMul(x, W)", (64, 2), "too small"),
        ("y = MatMul(x, W)", (3, 64, 48), "one matrix"),
    ],
)
def test_a_weight_that_must_stay_says_why(body, shape, cause):
    model = graph(f"(float[b, 64] x) => (float[] y) {{ {body} }}", W=normal(*shape))
    (weight,) = find_weights(ir.from_proto(model))
    assert cause in weight.obstacle


def test_a_switch_lowers_one_weight_at_a_time():
    text = (
        "(float[b, 64] x) => (float[b, 48] y, float[b, 48] z) { y = MatMul(x, W) z = MatMul(x, V) }"
    )
    model = graph(text, W=normal(64, 48), V=normal(64, 48, seed=1))
    halved = ir.from_proto(onnx.load_from_string(model.SerializeToString()))
    imitate_half(halved, {weight: n for n, weight in enumerate(find_weights(halved))})
    expected = run(session(model), {"x": normal(5, 64)})

    for switched in (quantized(model, PER_TOKEN, switched=True), ir.to_proto(halved)):
        for number in (-1, 0, 1):
            found = run(session(switched), {"x": normal(5, 64), SWITCH: ints(number)})
            moved = [np.abs(a - b).max() > 1e-4 for a, b in zip(found, expected, strict=True)]
            assert moved == [number == 0, number == 1]


@pytest.mark.parametrize("peaks", [False, True])
def test_a_value_in_a_branch_can_be_watched(peaks):
    model, x = ir.from_proto(graph(BRANCHES, W=normal(64, 48))), normal(2, 64)
    x[0, 0] = -np.inf
    inner = [node.outputs[0] for node in model.graph.all_nodes() if node.op_type == "Neg"]

    assert list(watch(model, inner, "seen", peaks).values()) == inner

    loaded = session(ir.to_proto(model))
    taken, passed_by = (run(loaded, {"x": x, "flag": np.array([f])})[1] for f in (True, False))
    np.testing.assert_array_equal(taken, np.abs(x.flat[1:]).max() if peaks else -x.ravel())
    assert passed_by.size == 0


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("width", [64, 40])
def test_a_table_gives_the_same_rows_without_its_operator(bits, width):
    text = "(int64[b, s] ids) => (float[b, s, ?] y) { y = Gather(W, ids) }"
    model, format = graph(text, W=normal(2048, width)), Format(bits, in_blocks=True)
    older = quantized(model, format, target=OLDEST)
    assert not nodes_of(older, "GatherBlockQuantized")
    assert error(quantized(model, format), older, {"ids": ints([0, 2047, 5], [5, 9, 1000])}) < 1e-6


@pytest.mark.parametrize(("qdq", "pairs", "most"), [("both", 1, 0.03), ("weights", 0, 0.01)])
def test_qdq_is_standard_symmetric_and_near_fp32(qdq, pairs, most):
    model, x = (
        graph(PRODUCT, 17, W=normal(64, 48)),
        normal(3, 70, 64) * np.geomspace(1, 30, 64, dtype="f"),
    )
    result = quantized(model, Format(8, False, qdq), x.reshape(-1, 64))
    onnx.checker.check_model(result, full_check=True)
    assert len(nodes_of(result, "QuantizeLinear")) == pairs
    zeros = [node.inputs[2].const_value.numpy() for node in nodes_of(result, "DequantizeLinear")]
    assert [(each.dtype, each.any()) for each in zeros] == [(np.int8, False)] * (1 + pairs)
    assert error(model, result, {"x": x}) < most
