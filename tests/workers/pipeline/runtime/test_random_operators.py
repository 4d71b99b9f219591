import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from onnxkiln_workers.contract.graphs import PASS_NAMES
from onnxkiln_workers.passes.options import PassOptions
from onnxkiln_workers.passes.run import count_operators, run_passes
from onnxkiln_workers.pipeline.runtime.random_operators import make_repeatable

X = np.tile(np.float32([0.1, 0.2, 0.7]), (20_000, 1))
TRAINING = "ratio = Constant<value=float {0.25}>() on = Constant<value=bool {1}>()"


def model_of(body, opset=18, result="float", functions=""):
    head = f'<ir_version: 8, opset_import: ["": {opset}, "local": 1]>'
    text = f"{head} g (float[n, 3] x) => ({result}[a, b] y) {{ {body} }} {functions}"
    return ir.from_proto(onnx.parser.parse_model(text))


def session_of(model):
    return ort.InferenceSession(ir.to_proto(model).SerializeToString())


def draw(model):
    return session_of(model).run(None, {"x": X})[0]


@pytest.mark.parametrize(
    ("body", "opset", "result"),
    [
        ("y = RandomNormal<shape=[20000, 3], mean=2.0, scale=3.0>()", 18, "float"),
        ("y = RandomUniform<shape=[20000, 3], low=-4.0, dtype=11>()", 18, "double"),
        ("y = RandomUniformLike<high=5.0>(x)", 9, "float"),
        ("d = Cast<to=11>(x) y = RandomNormalLike(d)", 13, "double"),
        ("d = Cast<to=11>(x) y = RandomNormalLike(d)", 18, "double"),
        ("y = Bernoulli(x)", 18, "float"),
        ("logits = Log(x) y = Multinomial<sample_size=2>(logits)", 18, "int32"),
        (f"{TRAINING} y = Dropout(x, ratio, on)", 13, "float"),
        (f"{TRAINING} z, y = Dropout(x, ratio, on)", 18, "bool"),
    ],
)
def test_every_run_draws_the_same_from_the_same_distribution(body, opset, result):
    model = model_of(body, opset, result)
    random = draw(model)
    assert make_repeatable(model)
    session = session_of(model)
    first, second = (session.run(None, {"x": X})[0] for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert (first.shape, first.dtype) == (random.shape, random.dtype)
    for moment in (np.mean, np.std):
        np.testing.assert_allclose(moment(first, 0), moment(random, 0), atol=0.08 * random.std())


def test_dropout_outside_training_is_left_alone():
    off = "ratio = Constant<value=float {0.25}>() off = Constant<value=bool {0}>()"
    assert not make_repeatable(model_of(f"{off} h = Dropout(x, ratio, off) y = Dropout(h)"))


def test_the_passes_neither_merge_nor_fold_draws_and_each_keeps_its_numbers():
    body = """
        dead = RandomNormalLike(x)
        a = RandomNormal<shape=[3]>() b = RandomNormal<shape=[3]>() apart = Sub(a, b)
        c = local.Noise(x) d = local.Noise(x) also = Sub(c, d)
        yes = Constant<value=bool {1}>()
        e = If(yes) <then_branch = t () => (float[n, 3] u) { u = RandomUniformLike(x) },
                     else_branch = f () => (float[n, 3] v) { v = RandomUniformLike(x) }>
        sum = Sum(apart, also, e) y = Identity(sum)
    """
    noise = '<domain: "local", opset_import: ["": 18]> Noise (i) => (o) { o = RandomNormalLike(i) }'
    plain, rewritten = (model_of(body, functions=noise) for _ in range(2))
    run_passes(rewritten, PASS_NAMES, PassOptions(), "model.onnx")
    rewritten = ir.from_proto(ir.to_proto(rewritten))
    counts = count_operators(rewritten)
    assert (counts["RandomNormal"], counts["RandomNormalLike"], counts.get("If")) == (2, 2, None)
    assert make_repeatable(plain)
    assert make_repeatable(rewritten)
    np.testing.assert_allclose(draw(rewritten), draw(plain), atol=1e-5)
    assert draw(plain).std(0).min() > 1.3  # the two calls of the function drew apart


def test_each_turn_of_a_loop_draws_anew():
    model = model_of("""
        turns = Constant<value=int64 {4}>() go = Constant<value=bool {1}>()
        y = Loop(turns, go) <body = b (int64 i, bool c) => (bool d, float[5] r) {
            d = Identity(c) r = RandomUniform<shape=[5]>() }>
    """)
    make_repeatable(model)
    assert len(np.unique(draw(model))) == 20
