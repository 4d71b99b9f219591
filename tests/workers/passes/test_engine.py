"""The rewrite for a generation engine, on one layer whose mask and angles are written out."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxkiln_workers.passes.engine.decoder import Decoder
from onnxkiln_workers.passes.engine.rewrite import rewrite_for_engine
from tests.workers.passes.graphs import parse, run, session

LAYER = """
(int64[b, s] ids, int64[b, t] mask, int64[b, s] positions, float[b, 1, p, {size}] past_key,
 float[b, 1, p, {size}] past_value)
=> (float[b, s, 20] logits, float[b, 1, t, {size}] key, float[b, 1, t, {size}] value)
<int64 zero = {{0}}, int64 one = {{1}}, int64 two = {{2}}, int64 four = {{4}}, int64 far = {{4096}},
 int64[1] last = {{-1}}, int64[2] middle = {{1, 2}}, float open = {{0}}, float shut = {{-1e30}},
 float ajar = {{-10000}}, float slope = {{-0.3}}>
{{
    past_shape = Shape(past_key)
    past = Gather(past_shape, two)
    ids_shape = Shape(ids)
    tokens = Gather(ids_shape, one)
    keys = Add(past, tokens)
    queries = Range(past, keys, one)
    i = Unsqueeze(queries, last)
    j = Range(zero, keys, one)
    distance = Sub(i, j)
    row = Unsqueeze(mask, middle)
    real = Cast <to = 9> (row)
    before = GreaterOrEqual(distance, zero)
    causal = And(before, real)
    {bias}
    column = Unsqueeze(positions, last)
    place = Cast <to = 1> (column)
    {angles}
    cos = Cos(angles)
    sin = Sin(angles)
    x = Gather(table, ids)
    q = MatMul(x, wq)
    k = MatMul(x, wk)
    v = MatMul(x, wv)
    turned_q = RotaryEmbedding <num_heads = 2> (q, cos, sin)
    turned_k = RotaryEmbedding <num_heads = 1> (k, cos, sin)
    y, key, value = Attention <q_num_heads = 2, kv_num_heads = 1, scale = 0.3, softcap = 5.0>
        (turned_q, turned_k, v, bias, past_key, past_value)
    {result}
    logits = MatMul(result, head)
}}"""
USUAL = {
    "size": 16,
    "bias": "bias = Where(causal, open, shut)",
    "angles": "angles = Mul(place, frequencies)",
    "result": "result = Tanh(y)",
}
PROMPTS, LATER = [[3, 1, 4, 1, 5, 9, 2], [6, 5], [7]], [8, 2, 11, 13, 4]


def seeing(rule):
    return {"bias": f"{rule}\n sees = And(causal, also)\n bias = Where(sees, open, shut)"}


def layer(**changes):
    parts = USUAL | changes
    model, size = parse(LAYER.format(**parts), opset=23), parts["size"]
    shapes = {"table": (20, 8), "wq": (8, 2 * size), "wk": (8, size), "wv": (8, size)}
    shapes |= {"head": (2 * size, 20), "frequencies": (size // 2,)}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        weight = 0.5 * random.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model


def rewritten(proto):
    model = ir.from_proto(onnx.load_from_string(proto.SerializeToString()))
    (ids, mask, positions, *pasts), (logits, *presents) = model.graph.inputs, model.graph.outputs
    caches = dict(zip(pasts, presents, strict=True))
    form = rewrite_for_engine(Decoder(model, ids, mask, positions, caches, logits, 64))
    return form, ir.to_proto(model)


def generate(model, ids, mask):
    """The last logits of the prompts, and of each later token, which follows any padding."""
    loaded, found = session(model), []
    size = model.graph.output[1].type.tensor_type.shape.dim[3].dim_value
    key = value = np.zeros((len(ids), 1, 0, size), np.float32)
    for token in [*LATER, 0]:
        positions = mask.cumsum(1)[:, -ids.shape[1] :] - 1
        feed = {"ids": ids, "mask": mask, "positions": positions}
        logits, key, value = run(loaded, feed | {"past_key": key, "past_value": value})
        found.append(logits[:, -1])
        ids, mask = np.full((len(ids), 1), token), np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
    return np.stack(found, 1)


def assert_rows_come_out_as_alone(before, after, side="right"):
    ids = np.array([row + [0] * (7 - len(row)) for row in PROMPTS])
    if side == "left":
        ids = np.array([[0] * (7 - len(row)) + row for row in PROMPTS])
    alone = [generate(before, np.array([row]), np.ones((1, len(row)), int)) for row in PROMPTS]
    found = generate(after, ids, (ids > 0).astype(int))
    np.testing.assert_allclose(found, np.concatenate(alone), atol=2e-5)


def operators(model):
    return [node.op_type for node in model.graph.node]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    ("changes", "window"),
    [
        ({}, -1),
        (seeing("also = Less(distance, four)"), 4),
        (seeing("also = LessOrEqual(distance, four)"), 5),
        (seeing("also = Less(distance, far)"), 4096),
    ],
)
def test_a_causal_mask_or_window_becomes_one_product_and_one_operator(changes, window, side):
    form, after = rewritten(before := layer(**changes))
    assert (form.obstacle, form.windows) == (None, (window,))
    assert operators(after).count("MatMul") == 2
    assert not {"Attention", "RotaryEmbedding", "Cos", "Where"} & {*operators(after)}
    assert_rows_come_out_as_alone(before, after, side)


MORE_THAN_A_WINDOW = {
    "ALiBi": {
        "bias": "d = Cast <to = 1> (distance)\n a = Mul(d, slope)\n bias = Where(causal, a, shut)"
    },
    "a mask that may leak": {"bias": "bias = Where(causal, open, ajar)"},
    "one key that is skipped": seeing("skipped = Equal(distance, two)\n also = Not(skipped)"),
    "one far key that is skipped": seeing("skipped = Equal(distance, far)\n also = Not(skipped)"),
    "first tokens that stay in sight": seeing(
        "count = CumSum(mask, one)\n n = Unsqueeze(count, middle)\n first = Less(n, two)\n"
        "near = Less(distance, four)\n also = Or(near, first)"
    ),
}


@pytest.mark.parametrize("name", MORE_THAN_A_WINDOW)
def test_any_other_bias_keeps_its_operator_and_never_sees_the_gap(name):
    form, after = rewritten(before := layer(**MORE_THAN_A_WINDOW[name]))
    assert "more to the scores" in form.obstacle
    assert "GroupQueryAttention" not in operators(after)
    assert_rows_come_out_as_alone(before, after)


@pytest.mark.parametrize(
    "changes",
    [
        seeing("near = Less(distance, four)\n first = Less(j, two)\n also = Or(near, first)"),
        seeing("ours = Div(i, four)\n theirs = Div(j, four)\n also = Equal(ours, theirs)"),
        {"bias": "sees = Or(causal, real)\n bias = Where(sees, open, shut)"},
    ],
    ids=["first columns", "chunks", "the future"],
)
def test_a_mask_by_columns_is_not_taken_for_a_window(changes):
    assert "more to the scores" in rewritten(layer(**changes))[0].obstacle


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"size": 12}, "head size of 12"),
        ({"result": "n = Cast <to = 1> (past)\n result = Add(y, n)"}, "outside the attention"),
    ],
)
def test_the_reason_for_a_growing_cache_is_given(changes, reason):
    assert reason in rewritten(layer(**changes))[0].obstacle


@pytest.mark.parametrize(
    "changes",
    [
        {"size": 8},
        {
            "angles": "top = ReduceMax <keepdims = 0> (place)\n long = Greater(top, slope)\n"
            "rates = Where(long, frequencies, open)\n angles = Mul(place, rates)"
        },
    ],
    ids=["a small head", "angles that depend on the longest row"],
)
def test_a_rotation_that_the_operator_lacks_stays_outside(changes):
    form, after = rewritten(before := layer(**changes))
    assert form.obstacle is None
    assert operators(after).count("RotaryEmbedding") == 2
    assert_rows_come_out_as_alone(before, after)
