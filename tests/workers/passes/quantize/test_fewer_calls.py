"""Folded divisors, shared calls and static scales."""

from dataclasses import replace

import numpy as np
import pytest

from onnxkiln_workers.passes.quantize.encoding import Format
from onnxkiln_workers.passes.quantize.rounding import Activations
from tests.workers.passes.graphs import nodes_of, normal, run, session
from tests.workers.passes.quantize.graphs import error, graph, large_tensors, quantized

BLOCKS, INTEGERS = Format(8, in_blocks=True), Format(8, in_blocks=False)
ROWS = normal(300, 64) * np.geomspace(1, 4, 64, dtype="f")
FEED = {"x": normal(2, 5, 64, seed=9)}


def layer(body, outputs="y"):
    declared = ", ".join(f"float[b, s, 64] {name}" for name in outputs)
    shapes = dict.fromkeys("ABC", (64, 64)) | dict.fromkeys("gh", (64,))
    used = {k: normal(*v, seed=ord(k)) / 8 for k, v in shapes.items() if f" {k}" in body}
    return graph(f"(float[b, s, 64] x) => ({declared}) {{ {body} }}", 23, **used)


@pytest.mark.parametrize(
    ("body", "outputs", "divisions"),
    [
        ("n = LayerNormalization(x, g, h) y = MatMul(n, A) z = MatMul(n, B)", "yz", 0),
        ("n = RMSNormalization(x, g) y = MatMul(n, A)", "y", 0),
        ("n = RMSNormalization(x, g) y = MatMul(n, A) z = RMSNormalization(y, g)", "yz", 0),
        ("n = RMSNormalization(x, g) p = MatMul(n, A) y = Add(p, n)", "y", 1),
        ("n = RMSNormalization(x, g) y = MatMul(n, A)", "yn", 1),
        ("p = MatMul(x, A) r = Relu(p) y = MatMul(r, B)", "y", 1),
        ("p = MatMul(x, A) r = Relu(p) y = MatMul(r, B)", "yp", 2),
        ("p = MatMul(x, A) r = Tanh(p) y = MatMul(r, B)", "y", 2),
        ("p = MatMul(x, A) q = Add(p, h) r = Relu(q) y = MatMul(r, B)", "y", 2),
        ("p = MatMul(x, A) r = Mul(p, p) y = MatMul(r, B)", "y", 2),
        ("p = MatMul(x, A) q = MatMul(x, C) t = Tanh(p) r = Mul(t, q) y = MatMul(r, B)", "y", 1),
    ],
)
def test_a_division_is_folded_only_where_nothing_else_sees_it(body, outputs, divisions):
    result = quantized(model := layer(body, outputs), BLOCKS, ROWS)
    assert len(nodes_of(result, "Mul")) - len(nodes_of(model, "Mul")) == divisions
    assert error(model, result, FEED) < 0.03


def test_a_norm_stays_for_a_reader_in_fp32():
    model = layer("n = RMSNormalization(x, g) y = MatMul(n, A) z = MatMul(n, B)", "yz")
    assert error(model, quantized(model, BLOCKS, ROWS, but=["B"]), FEED) < 0.03


@pytest.mark.parametrize("format", [BLOCKS, INTEGERS, Format(4, in_blocks=True)], ids=str)
def test_products_of_one_input_share_a_call_and_keep_their_results(format):
    model = layer("p = MatMul(x, A) y = Add(p, h) z = MatMul(x, B) w = MatMul(z, C)", "yzw")
    shared = quantized(model, replace(format, shares_calls=True), ROWS)
    assert len(nodes_of(shared, "MatMulNBits") + nodes_of(shared, "MatMulIntegerToFloat")) == 2
    assert error(quantized(model, format, ROWS), shared, FEED) < 1e-6


def test_both_branches_read_one_joined_weight():
    text = """(float[b, s, 64] x, bool[1] flag) => (float[b, s, 64] y) {
        y = If(flag) <
            then_branch = t () => (float[b, s, 64] p) {
                n = Neg(x) i = MatMul(n, A) j = MatMul(n, B) p = Sub(i, j) },
            else_branch = e () => (float[b, s, 64] q) {
                k = MatMul(x, B) l = MatMul(x, A) q = Mul(k, l) }>
    }"""
    model = graph(text, A=normal(64, 64), B=normal(64, 64, seed=1))
    result = quantized(model, replace(BLOCKS, shares_calls=True), ROWS)
    assert len(large_tensors(result, 64 * 64)) == 1
    for flag in (True, False):
        assert error(model, result, FEED | {"flag": np.array([flag])}) < 0.03


@pytest.mark.parametrize("switched", [False, True])
def test_a_static_product_takes_its_bias_and_measures_no_token(switched):
    model, x = layer("p = MatMul(x, A) y = Add(p, h)"), np.abs(ROWS) - 0.2
    result = quantized(model, INTEGERS, x, switched, static=True)
    assert not nodes_of(result, "ReduceMax") and len(nodes_of(result, "Add")) == switched
    if not switched:
        assert 0 < error(model, result, {"x": x.reshape(3, -1, 64)}) < 0.02
        (together,), (alone,) = (run(session(result), {"x": x[None, :n]}) for n in (9, 2))
        np.testing.assert_array_equal(together[:, :2], alone)


def test_one_loud_token_makes_a_static_scale_coarse():
    def coarseness(rows):
        (seen := Activations()).add(rows)
        return seen.span(np.ones(64)).coarseness

    loud = ROWS.copy()
    loud[17] *= 100
    assert 1 < coarseness(ROWS) < 3 and coarseness(loud) > 50
