import numpy as np
import onnx_ir as ir
import pytest

from onnxkiln_workers.passes.quantize.encoding import Format
from onnxkiln_workers.passes.quantize.rescoring import (
    MIN_VOCABULARY,
    fits_beside_its_logits,
    is_head,
)
from onnxkiln_workers.passes.quantize.weights import find_weights
from tests.workers.passes.graphs import ints, normal, run, session
from tests.workers.passes.quantize.graphs import error, graph, large_tensors, quantized

TOKENS = MIN_VOCABULARY
HEAD = "(float[b, s, ?] x) => (float[b, s, ?] y) { y = MatMul(x, W) }"


@pytest.mark.parametrize("width", [64, 40])
@pytest.mark.parametrize("bits", [4, 8])
def test_the_likeliest_tokens_are_scored_more_exactly(bits, width):
    model, x = graph(HEAD, W=normal(width, TOKENS)), normal(2, 50, width, seed=1)
    (expected,) = run(session(model), {"x": x})
    top = np.argsort(expected)[..., -3:]

    def miss(is_rescored):
        loaded = session(quantized(model, Format(bits, True, is_rescored=is_rescored), x[0]))
        assert run(loaded, {"x": x[:, :0]})[0].shape == (2, 0, TOKENS)
        return np.take_along_axis(run(loaded, {"x": x})[0] - expected, top, -1).std()

    assert miss(True) < miss(False) / {4: 5, 8: 1.1}[bits]


def test_a_tied_head_in_4_bits_gives_rows_as_exact_as_8_in_as_many_bytes():
    text = """(int64[b, s] ids) => (float[b, s, 64] x, float[b, s, ?] y) {
        x = Gather(W, ids) head = Transpose<perm = [1, 0]>(W) y = MatMul(x, head)
    }"""
    model = graph(text, W=normal(TOKENS, 64))
    result = quantized(model, Format(4, True, is_rescored=True), normal(300, 64))
    assert sum(len(each.raw_data) for each in large_tensors(result, 8 * TOKENS)) == 64 * TOKENS
    for each in (model, result):
        del each.graph.output[1]
    assert error(model, result, {"ids": ints([0, 5, TOKENS - 1])}) < 0.012


@pytest.mark.parametrize(
    ("body", "outputs", "found"),
    [
        ("p = MatMul(x, W) y = Tanh(p)", TOKENS, True),
        ("y = MatMul(x, W)", TOKENS - 1, False),
        ("p = MatMul(x, W) t = Transpose(p) y = MatMul(p, t)", TOKENS, False),
    ],
)
def test_a_head_is_large_and_last(body, outputs, found):
    model = graph(f"(float[s, 16] x) => (float[s, ?] y) {{ {body} }}", W=normal(16, outputs))
    (weight,) = find_weights(ir.from_proto(model))
    assert is_head(weight) == found


@pytest.mark.parametrize(("width", "fits"), [(128, True), (256, False)])
def test_a_wide_head_is_not_rescored_for_the_memory_of_its_rows(width, fits):
    (weight,) = find_weights(ir.from_proto(graph(HEAD, W=np.ones((width, TOKENS), np.float32))))
    assert fits_beside_its_logits(weight) == fits
