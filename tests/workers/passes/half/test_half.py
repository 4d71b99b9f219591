"""Each rule on a small graph. ONNX's reference evaluator computes in real fp16, as a GPU does."""

import math

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from onnx.reference import ReferenceEvaluator

from onnxkiln_workers.passes.half.convert import HIDDEN
from tests.workers.passes import blocks as b
from tests.workers.passes.graphs import apply, nodes_of, normal, parse, run, session, trace
from tests.workers.passes.half.conversion import assert_close, halved, overflowing, values
from tests.workers.passes.test_attention_masks import MASKS

WIDTH = 40  # a square matrix of this is large enough to count as a weight
X = {"x": normal(2, 5, WIDTH)}


def times(x, seed, gain=1.0):
    return x @ torch.from_numpy(normal(WIDTH, WIDTH, seed=seed) * gain / WIDTH**0.5)


def export(function, feed=X):
    return trace(function, dict.fromkeys(feed, "b s"), feed)


def assert_same_in_fp16(model, converted, feed):
    (expected,), (found,) = (ReferenceEvaluator(m).run(None, feed) for m in (model, converted))
    assert found.dtype == np.float32
    assert_close(found, expected)


def weight_types(model):
    tensors = [
        v.const_value for g in ir.from_proto(model).graphs() for v in g.initializers.values()
    ]
    return sorted(tensor.dtype.name for tensor in tensors if tensor.size >= WIDTH**2)


def rms_norm(x, epsilon=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon)


def test_a_tame_graph_is_all_fp16_between_two_casts():
    model = export(lambda x: times(times(x, 1).relu() * 0.5, 2))
    result, left = halved(model, X)
    assert (left, len(nodes_of(result, "Cast"))) == ([], 2)
    assert weight_types(result) == ["FLOAT16"] * 2
    assert [*result.graph.input, *result.graph.output] == [*model.graph.input, *model.graph.output]
    assert_same_in_fp16(model, result, X)


def loud_stream(x):
    """As in T5: each block adds a huge output to the stream, and the next norm takes it away."""
    for seed in (1, 3):
        x = x + times(times(rms_norm(x), seed).relu(), seed + 1, gain=2e4) * 4
    return times(rms_norm(x), 5)


def test_a_stream_that_overflows_stays_in_fp32_and_the_rest_does_not():
    model, _ = apply(export(loud_stream))
    assert overflowing(halved(model)[0], X), "without samples this must overflow"

    result, left = halved(model, X)
    assert overflowing(result, X) == []
    assert weight_types(result) == ["FLOAT"] * 2 + ["FLOAT16"] * 3
    assert left.count("MatMul") == 2
    # Into and out of each of the three fp16 products.
    assert len(nodes_of(result, "Cast")) == 6
    assert_close(run(session(result), X)[0], run(session(model), X)[0])


def test_a_value_that_only_comes_near_the_limit_stays_in_fp32():
    model = export(lambda x: times(times(x, 1, gain=7e3) * 1e-4, 2))
    louder = {"x": 3.5 * X["x"]}
    assert_same_in_fp16(model, halved(model, X)[0], louder)


def with_an_outlier(x):
    weight = normal(WIDTH, WIDTH)
    weight[3, 3] = 1e5
    return times((x @ torch.from_numpy(weight)).tanh(), 1)


# Found in the graph, with no sample: the function, and the size of its input.
OUT_OF_RANGE = {
    "squares in an RMS norm": (lambda x: times(rms_norm(times(x, 1)), 2), 400),
    "squares as a product": (
        lambda x: times((h := times(x, 1)) / (h * h).sum(-1, keepdim=True).sqrt(), 2),
        400,
    ),
    "squares that vanish": (lambda x: times(rms_norm(times(x, 1), 1e-12), 2), 3e-4),
    "a length with an epsilon": (lambda x: torch.nn.functional.normalize(times(x, 1), dim=-1), 9e3),
    "an epsilon against zero": (lambda x: (h := times(x, 1).relu()) / (h + 1e-12), 1),
    "a sum over tokens": (lambda x: times(x, 1).abs().sum((1, 2)) / 200, 2e3),
    "a weight with an outlier": (with_an_outlier, 0.1),
    "a weight that is all but zero": (lambda x: times(x, 1, gain=1e-8) * 1e4, 1),
    "a huge factor": (lambda x: (times(x, 1) * 1e5) / 3e5, 1),
}


@pytest.mark.parametrize("case", OUT_OF_RANGE)
def test_what_fp16_cannot_hold_stays_in_fp32(case):
    function, size = OUT_OF_RANGE[case]
    model = export(function)
    result, left = halved(model)
    assert left
    assert_same_in_fp16(model, result, {"x": X["x"] * np.float32(size)})


def test_angles_keep_their_digits_at_positions_that_no_sample_reached():
    def rotated(x, positions):
        rates = torch.logspace(0, -3, WIDTH)[None, None].expand(x.shape[0], 1, -1)
        return times(x, 1) * (positions[..., None].float() @ rates).cos()

    near = X | {"positions": np.arange(10).reshape(2, 5)}
    model = export(rotated, near)
    result, _ = halved(model, near)
    assert weight_types(result) == ["FLOAT16"]
    assert_same_in_fp16(model, result, near | {"positions": near["positions"] + 3001})


def test_a_kept_node_keeps_the_weight_that_it_shares_stored_once():
    model = parse(
        """(int64[n] ids) => (float[n, 40] y) {
            rows = Gather(table, ids)
            hidden = MatMul(rows, other)
            head = Transpose(table)
            y = MatMul(hidden, head)
        }"""
    )
    for seed, name in enumerate(("table", "other")):
        weight = onnx.numpy_helper.from_array(normal(WIDTH, WIDTH, seed=seed), name)
        model.graph.initializer.append(weight)
    assert weight_types(halved(model)[0]) == ["FLOAT16"] * 2

    result, left = halved(model, keep=["y"])
    assert left == ["Gather", "MatMul", "Transpose"]
    assert weight_types(result) == ["FLOAT", "FLOAT16"]
    assert_same_in_fp16(model, result, {"ids": np.arange(4)})


@pytest.mark.parametrize("keep", [[], ["again"]])
def test_branches_share_a_weight_and_return_an_fp16_cache(keep):
    model = parse(
        """(float[n, 40] x, float[p, 40] past, bool flag) => (float[n, 40] y, float[t, 40] cache) {
            y, cache = If(flag) <
                then_branch = a () => (float[n, 40] again, float[t, 40] longer) {
                    again = MatMul(x, w)
                    longer = Concat <axis = 0> (past, again)
                },
                else_branch = b () => (float[n, 40] first, float[0, 40] nothing) {
                    first = MatMul(x, w)
                    nothing = Constant <value = float[0, 40] {}> ()
                }
            >
        }"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(WIDTH, WIDTH), "w"))
    named = ir.from_proto(model)
    named.graph.inputs[1].name, named.graph.outputs[1].name = "past_key_values.0", "present.0"
    model = ir.to_proto(named)

    result, _ = halved(model, keep=keep)
    assert weight_types(result) == ["FLOAT" if keep else "FLOAT16"]
    for flag in (True, False):
        past = normal(3, WIDTH).astype(np.float16)
        feed = {"x": normal(2, WIDTH), "past_key_values.0": past, "flag": np.array(flag)}
        y, cache = run(session(result), feed)
        expected = run(session(model), feed | {"past_key_values.0": past.astype(np.float32)})
        assert (y.dtype, cache.dtype, cache.shape) == (np.float32, np.float16, expected[1].shape)
        assert_close(y, expected[0])


def test_loops_coordinates_and_replaceable_weights_are_left_as_they_are():
    model = parse(
        """(float[1, 1, 2, 40] x, float[40, 40] w) => (float[1, 1, h, 40] y)
        <int64 turns = {2}, float[4] scales = {1, 1, 1.5, 1}> {
            product = MatMul(x, w)
            taller = Resize(product, "", scales)
            y = Loop(turns, "", taller) <body = b (int64 i, bool go, float[1, 1, h, 40] sum)
                => (bool on, float[1, 1, h, 40] more) {
                    on = Identity(go)
                    more = Add(sum, taller)
                }>
        }"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(WIDTH, WIDTH), "w"))
    result, left = halved(model)
    assert left == ["Add", "Loop"]
    feed = {"x": normal(1, 1, 2, WIDTH), "w": normal(WIDTH, WIDTH, seed=1)}
    assert_close(run(session(result), feed)[0], run(session(model), feed)[0])


def attention(edit, kv_heads=b.HEADS):
    return b.export(lambda x, m: b.attend(*b.qkv(x, kv_heads), lambda s: edit(s, m), b.guard))


@pytest.mark.parametrize("passes", [["clean-up"], ["clean-up", "attention-fusion"]], ids=len)
@pytest.mark.parametrize(
    "case", ["padding", "padding, subtracted", "both, one after the other", "a window at -inf"]
)
def test_masks_that_no_sample_used_give_no_infinity(case, passes):
    model, _ = apply(attention(MASKS[case][0]), passes)
    result, left = halved(model, b.feed(1, 1))
    assert "MatMul" not in left
    assert "MultiHeadAttention" not in left
    feed = b.feed(5, 13)
    assert overflowing(result, feed) == []
    real = feed["mask"].astype(bool)
    assert_close(run(session(result), feed)[0][real], run(session(model), feed)[0][real])
    for node in nodes_of(result, "MultiHeadAttention"):
        assert node.attributes["mask_filter_value"].value == HIDDEN


def test_a_bias_that_grows_with_the_position_still_tells_neighbours_apart():
    def alibi(scores, mask):
        slopes = torch.linspace(0.3, 1, b.HEADS)[:, None, None]
        far_on = (torch.arange(scores.shape[-1]) + 9000).float()
        return scores + slopes * far_on + b.additive(b.ahead(scores) <= 0, -math.inf)

    model, _ = apply(attention(alibi))
    result, _ = halved(model)
    feed = b.feed(2, 9)
    name = nodes_of(result, "MultiHeadAttention")[0].inputs[5].name
    bias = values(result, [name], feed)[name]
    assert bias.dtype == np.float16
    np.testing.assert_allclose(np.diff(bias[0, 0, -1]), 0.3, atol=0.01)


def test_attention_whose_scores_would_overflow_stays_in_fp32():
    model, _ = apply(attention(lambda scores, mask: scores))
    quiet = b.feed(2, 6)
    assert "MultiHeadAttention" not in halved(model, quiet)[1]
    assert halved(model, quiet | {"x": quiet["x"] * 100})[1] == ["MultiHeadAttention"]
