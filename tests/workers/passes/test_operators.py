"""The behaviour of onnxruntime's kernels that lowering relies on or steers around."""

import numpy as np
import pytest

from tests.workers.passes.graphs import normal, parse, run, session

LOWEST = np.finfo(np.float32).min
Q, K, V = (normal(1, 3, 4, seed=seed) for seed in range(3))
MULTI_HEAD = "com.microsoft.MultiHeadAttention<num_heads = 1{}>({})"
STANDARD = "Attention<q_num_heads = 1, kv_num_heads = 1{}>({})"


def call(node, **feed):
    feed = {"q": Q, "k": K, "v": V} | feed
    types = {"f": "float", "i": "int32"}
    inputs = ", ".join(f"{types[a.dtype.kind]}{list(a.shape)} {name}" for name, a in feed.items())
    model = parse(f"({inputs}) => (float[1,?,4] y) {{ y = {node} }}", 23)
    return run(session(model), feed)[0][0]


def expected(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ V[0]


def first_row_at(number):
    bias = np.zeros((1, 1, 3, 3), np.float32)
    bias[0, 0, 0] = number
    return bias


@pytest.mark.parametrize(
    ("node", "number", "row"),
    [
        (MULTI_HEAD.format("", 'q, k, v, "", "", bias'), LOWEST, V[0].mean(0)),
        (MULTI_HEAD.format("", 'q, k, v, "", "", bias'), -np.inf, np.nan),
        (STANDARD.format("", "q, k, v, bias"), -np.inf, 0),
        (STANDARD.format("", "q, k, v, bias"), LOWEST, 0),
        (STANDARD.format("", "q, k, v, bias"), np.nextafter(LOWEST, np.float32(0)), V[0].mean(0)),
    ],
)
def test_a_row_that_sees_no_key(node, number, row):
    np.testing.assert_allclose(call(node, bias=first_row_at(number))[0], row, atol=1e-6)


def test_a_causal_row_in_left_padding_averages_all_values():
    options = f", unidirectional = 1, mask_filter_value = {float(LOWEST)}"
    found = call(MULTI_HEAD.format(options, 'q, k, v, "", m'), m=np.array([[0, 1, 1]], np.int32))
    np.testing.assert_allclose(found[:2], [V[0].mean(0), V[0, 1]], atol=1e-6)


@pytest.mark.parametrize(
    "node", [MULTI_HEAD.format("", 'q, k, v, "", "", bias'), STANDARD.format("", "q, k, v, bias")]
)
def test_a_bias_is_not_broadcast_over_queries(node):
    with pytest.raises(Exception, match=r"attention_bias|attn_mask"):
        call(node, bias=normal(1, 1, 1, 3))


def test_the_soft_cap_comes_before_the_bias():
    bias = normal(1, 1, 3, 3) * 4
    found = call(STANDARD.format(", scale = 1.0, softcap = 1.0", "q, k, v, bias"), bias=bias)
    np.testing.assert_allclose(found, expected(np.tanh(Q[0] @ K[0].T) + bias[0, 0]), atol=1e-5)


def test_without_a_past_the_causal_flag_counts_from_the_first_key():
    found = call(STANDARD.format(", is_causal = 1", "q, k, v"), q=Q[:, 1:])
    np.testing.assert_allclose(found[0], V[0, 0], atol=1e-6)
