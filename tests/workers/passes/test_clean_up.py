import re

import numpy as np
import onnx
import onnxruntime
import pytest

from onnxkiln_workers.contract.graphs import PASS_NAMES
from tests.workers.passes.graphs import apply, ints, normal, parse, rewrite, run, session

ALONE = ["clean-up"]
XS = [{"x": normal(1, 4)}, {"x": normal(3, 4)}]

CASES = {
    "constants fold": (
        "(float[n,4] x) => (float[n,4] y) <float c = {4}> { r = Sqrt(c) y = Mul(x, r) }",
        ["Mul"],
    ),
    "a fixed size folds, through floats": (
        "(float[n,4] x) => (float[n,4] y) "
        "{ s = Shape<start = 1>(x) f = Cast<to = 1>(s) r = Sqrt(f) y = Div(x, r) }",
        ["Div"],
    ),
    "equal nodes merge": (
        "(float[n,4] x) => (float[n,4] y) { a = Exp(x) b = Exp(x) y = Sub(a, b) }",
        ["Exp", "Sub"],
    ),
    "nodes with other attributes do not": (
        "(float[n,4] x) => (float[n,4] y) "
        "{ a = Softmax<axis = 0>(x) b = Softmax<axis = 1>(x) y = Sub(a, b) }",
        ["Softmax", "Softmax", "Sub"],
    ),
    "no-ops go": (
        "(float[n,4] x) => (float[n,4] y) <int64[1] zero = {0}, float one = {1}> "
        "{ a = Cast<to = 1>(x) n = Shape<end = 1>(x) b = Slice(a, zero, n, zero) c = Mul(one, b) "
        "d = Exp(c) y = Identity(d) }",
        ["Exp"],
    ),
    "a reversing Slice stays": (
        "(float[n,4] x) => (float[n,4] y) "
        "<int64[1] last = {-1}, int64[1] far = {-99}, int64[1] axis = {1}> "
        "{ b = Slice(x, last, far, axis, last) y = Exp(b) }",
        ["Slice", "Exp"],
    ),
    "a factor of 1 that broadcasts stays": (
        "(float[n,4] x) => (float[1,n,4] y) <float[1,1,1] one = {1}> "
        "{ b = Mul(x, one) y = Exp(b) }",
        ["Mul", "Exp"],
    ),
    "a Reshape target becomes constant": (
        "(float[n,4] x) => (float[n,2,2] y) <int64[2] rest = {-1, 2}> "
        "{ n = Shape<end = 1>(x) s = Concat<axis = 0>(n, rest) y = Reshape(x, s) }",
        ["Reshape"],
    ),
    "an input that is also the output keeps a node": (
        "(float[n,4] x) => (float[n,4] y) { y = Identity(x) }",
        ["Identity"],
    ),
    "an If on a fixed size is inlined": (
        """(float[n,4] x) => (float[n,4] y) <int64[1] four = {4}> {
            s = Shape<start = 1>(x)  c = Equal(s, four)
            y = If(c) <then_branch = a () => (float[n,4] t) <float k = {3}> { t = Mul(x, k) },
                       else_branch = b () => (float[n,4] u) { u = Neg(x) }> }""",
        ["Mul"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_clean_up(case):
    text, expected = CASES[case]
    result, _ = rewrite(parse(text), XS, ALONE)
    assert [node.op_type for node in result.graph.node] == expected


def test_equal_weights_are_stored_once_and_unequal_ones_are_not():
    model = parse(
        "(float[n,200] x) => (float[n,200] y) "
        "{ p = MatMul(x, a) q = MatMul(p, b) y = MatMul(q, c) }"
    )
    weight, almost = normal(200, 200), normal(200, 200)
    almost[-1, -1] += 1
    for name, array in zip("abc", (weight, weight, almost), strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    result, _ = rewrite(model, [{"x": normal(2, 200)}], ALONE)
    assert [each.name for each in result.graph.initializer] == ["a", "c"]


def test_a_default_that_a_caller_may_replace_is_no_constant():
    model = parse("(float[n,4] x, float k) => (float[n,4] y) <float k = {1}> { y = Mul(x, k) }")
    rewrite(model, [XS[0] | {"k": np.array(3, np.float32)}], ALONE)


@pytest.mark.parametrize("source", ["x", "half"])
@pytest.mark.parametrize(
    "draw",
    [
        "Bernoulli(@)",
        "Dropout(@, rate, training)",
        "RandomNormalLike(@)",
        "RandomUniformLike<seed = 1.0>(@)",
        "RandomUniform<shape = [1, 2]>()",
        "Multinomial<sample_size = 2>(@)",
    ],
)
def test_every_pass_keeps_each_draw_and_leaves_it_runnable(draw, source):
    """The norm invites a pass to raise the opset, where most of these have no kernel."""
    call = draw.replace("@", source)
    model = parse(
        f"""(float[1, 2] x) => (float[1, 2] y) <float[1, 2] half = {{0.5, 0.5}},
            float rate = {{0.5}}, bool training = {{1}}> {{
            a = {call}  b = {call}  d = Sub(a, b)  noise = Cast<to = 1>(d)
            square = Mul(x, x)  mean = ReduceMean<axes = [-1]>(square)  sum = Add(mean, rate)
            root = Sqrt(sum)  normed = Div(x, root)  y = Add(normed, noise) }}""",
        opset=17,
    )
    result, report = apply(model, PASS_NAMES)
    assert report.operators_after[re.match(r"\w+", draw)[0]] == 2
    assert run(session(result), {"x": np.full((1, 2), 0.5, np.float32)})[0].shape == (1, 2)


def test_random_nodes_are_neither_folded_nor_merged():
    model = parse(
        "() => (float[4] y) "
        "{ a = RandomNormal<shape = [4]>() b = RandomNormal<shape = [4]>() y = Sub(a, b) }"
    )
    assert apply(model, ALONE)[1].operators_after == {"RandomNormal": 2, "Sub": 1}


def test_a_length_declared_as_one_more_than_another_is_not_believed():
    model = parse(
        """(float[p] past, float["p + 1"] mask) => (int64[1] y)
        { a = Shape(mask) b = Shape(past) d = Sub(a, b) y = Neg(d) }"""
    )
    rewrite(model, [{"past": normal(2), "mask": normal(7)}], ALONE)


@pytest.mark.parametrize("name", ["-1", "None", "unk", "dynamic", "*"])
def test_a_placeholder_name_does_not_make_two_sizes_equal(name):
    model = parse(
        f"""(float["{name}", "{name}"] x) => (int64[1] y)
        {{ a = Shape<end = 1>(x) b = Shape<start = 1>(x) d = Sub(a, b) y = Neg(d) }}"""
    )
    rewrite(model, [{"x": normal(2, 7)}], ALONE, optimize=False)


def test_one_name_on_axes_that_never_meet_is_not_believed():
    model = parse(
        """(float[b,n] mask, float[b,n,2] states) => (float[?,?,?] y, float[1,1] total) {
        total = ReduceSum(mask)  e = Exp(states)  s = Shape(e)  y = ConstantOfShape(s) }"""
    )
    result, _ = rewrite(
        model, [{"mask": normal(2, 12), "states": normal(2, 3, 2)}], ALONE, optimize=False
    )
    assert result.graph.input == model.graph.input


def test_the_name_of_an_output_that_a_broadcast_widens_is_not_believed():
    model = parse(
        """(float[b,4,4] x, float[b,4,4] w) => (float[b,4,4] y, float[?,?,?] z) {
        same = Identity(x)  e = Exp(same)  y = Add(e, w)
        s = Shape(y)  v = Reshape(y, s)  t = Sin(v)  u = Cos(t)  z = Concat<axis = 1>(u, t) }"""
    )
    rewrite(model, [{"x": normal(1, 4, 4), "w": normal(3, 4, 4)}], ALONE)


def test_a_branch_reads_sizes_only_from_inputs_that_it_uses():
    model = parse(
        """(bool c, float[n] unused, float[n] x) => (int64[1] y) {
        y = If(c) <then_branch = a () => (int64[1] t) { e = Exp(x) s = Shape(e) t = Neg(s) },
                   else_branch = b () => (int64[1] u) { u = Shape(unused) }> }"""
    )
    rewrite(model, [{"c": np.array(True), "unused": normal(1), "x": normal(5)}], ALONE)


def test_a_loop_body_is_cleaned_without_fixing_what_it_carries():
    model = parse(
        """(int64 n, float[2] x) => (float[?] y) <bool go = {1}> {
        y = Loop(n, go, x) <body = b (int64 i, bool on, float[?] v) => (bool more, float[?] w) {
            more = Identity(on)  same = Cast<to = 1>(v)  w = Concat<axis = 0>(same, x) }> }"""
    )
    _, report = rewrite(model, [{"n": ints(3).reshape(()), "x": normal(2)}], ALONE)
    assert "Cast" not in report.operators_after


def test_a_size_is_not_folded_from_an_annotation():
    model = parse(
        """(int64 n, float[2] x) => (float[?] y, int64[?,1] sizes) <bool go = {1}> {
        y, sizes = Loop(n, go, x) <body = b (int64 i, bool on, float[2] v)
            => (bool more, float[?] w, int64[1] twice) {
            more = Identity(on)  s = Shape(v)  twice = Add(s, s)  w = Concat<axis = 0>(v, x) }> }"""
    )
    assert "Shape" in apply(model, ALONE)[1].operators_after


def test_a_default_session_makes_no_skip_layer_norm_of_the_result(tmp_path):
    def loaded_operators(model):
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
        onnxruntime.InferenceSession(model.SerializeToString(), options)
        return {node.op_type for node in onnx.load(tmp_path / "loaded.onnx").graph.node}

    model = parse(
        "(float[b,s,2] x) => (float[b,s,2] y) <float[2] w = {1, 2}, float[2] c = {3, 4}> "
        "{ e = Exp(x) r = Add(x, e) y = LayerNormalization(r, w, c) }"
    )
    result, _ = rewrite(model, [{"x": normal(2, 3, 2)}], ALONE)
    assert "SkipLayerNormalization" in loaded_operators(model)
    assert "SkipLayerNormalization" not in loaded_operators(result)


@pytest.mark.parametrize(("width", "tiles"), [(1, 0), (2, 1)])
def test_a_mask_that_is_tiled_along_an_axis_of_one_is_expanded(width, tiles):
    model = parse(
        f"(bool[b, {width}] mask) => (bool[b, n] y) <int64[2] times = {{1, 3}}> "
        "{y = Tile(mask, times)}"
    )
    _, report = rewrite(model, [{"mask": normal(4, width) > 0}])
    assert report.operators_after.get("Tile", 0) == tiles
