"""Graphs brought within a target's limits compute the same, or are refused with the cause."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxkiln_workers.contract.graphs import EXACT_PASSES
from onnxkiln_workers.passes.fit.limits import Unfit, seal, too_new
from tests.targets import OLDEST, PORTABLE, target_with
from tests.workers.passes.graphs import apply, normal, parse, run, session

AXES = "a = Constant <value = int64[1] {-1}> ()"
SCAN = """(float[b, s, 16] x, float[b, 2, 8, 8] past, float[b, s, %d] g, float[b, s, 2] beta)
    => (float[b, s, 16] y, float[b, 2, 8, 8] present) {
    k = Sin(x)
    v = Cos(x)
    y, present = com.microsoft.LinearAttention <q_num_heads = 2, kv_num_heads = 2, scale = 0.25,
        update_rule = "%s"> (x, k, v, past, %s)
}"""


def fitted(model, target, passes=()):
    graph = ir.from_proto(apply(model, passes, target=target)[0])
    seal(graph, target)
    return ir.to_proto(graph)


def of(body, opset):
    model = parse(f"(float[2, 5] x) => (float[?, ?] y) {{ {body} }}", opset)
    model.ir_version = 11
    return model


def assert_same(model, result, feed):
    onnx.checker.check_model(result, full_check=True)
    for found, wanted in zip(run(session(result), feed), run(session(model), feed), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("opset", "body", "reached"),
    [
        (18, f"{AXES} y = ReduceMean <noop_with_empty_axes = 0> (x, a)", 17),
        (18, "y = ReduceMax(x)", 17),
        (18, "z, y = Split <axis = 1, num_outputs = 2> (x)", 17),
        (20, "y = Gelu(x)", 17),
        (23, 'y = Gelu <approximate = "tanh"> (x)', 17),
        (21, "h = Cast <to = 11, saturate = 1> (x) y = Cast <to = 1> (h)", 17),
        (11, "y = ReduceSum <axes = [1]> (x)", 17),
        (21, "y = Mish(x)", 18),
        (21, "y = ReduceMax <noop_with_empty_axes = 1> (x)", 18),
        (21, 'p = Constant <value = int64[4] {0, 1, 0, 1}> () y = Pad <mode = "wrap"> (x, p)', 19),
        (21, "b = Cast <to = 9> (x) m = ReduceMax(b) y = Cast <to = 1> (m)", 20),
    ],
)
def test_the_opset_becomes_17_where_the_model_allows(opset, body, reached):
    result = fitted(model := of(body, opset), PORTABLE)
    assert [(each.domain, each.version) for each in result.opset_import] == [("", reached)]
    assert result.ir_version == (8 if reached < 19 else 9)
    assert bool(too_new(ir.from_proto(result), 17)) == (reached > 17)
    assert_same(model, result, {"x": normal(2, 5)})


@pytest.mark.parametrize(
    ("target", "body", "words"),
    [
        (PORTABLE, "y = com.microsoft.QuickGelu(x)", "QuickGelu, which standard ONNX lacks"),
        (PORTABLE, "y = SimplifiedLayerNormalization(x, x)", "SimplifiedLayerNormalization"),
        (OLDEST, "y = RMSNormalization(x, x)", "1.23, for RMSNormalization in opset 23"),
    ],
)
def test_an_operator_beyond_the_target_is_named(target, body, words):
    with pytest.raises(Unfit, match=words):
        fitted(of(body, 23), target)


@pytest.mark.parametrize(
    "target", [PORTABLE, target_with(min_onnxruntime="1.25")], ids=["onnx", "1.25"]
)
@pytest.mark.parametrize(
    ("gates", "rule", "rest"),
    [(2, "gated_delta", "g, beta"), (16, "gated_delta", "g, beta"), (16, "gated", "g")],
)
def test_a_recurrence_becomes_a_scan(target, gates, rule, rest):
    result = fitted(model := parse(SCAN % (gates, rule, rest)), target, EXACT_PASSES)
    assert "Scan" in {node.op_type for node in result.graph.node}
    for tokens in (1, 6):
        feed = {"x": normal(3, tokens, 16), "past": normal(3, 2, 8, 8)}
        feed |= {"g": -abs(normal(3, tokens, gates)), "beta": abs(normal(3, tokens, 2)) / 8}
        assert_same(model, result, feed)
