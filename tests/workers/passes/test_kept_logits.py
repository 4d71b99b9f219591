import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxkiln_workers.passes.tokens.kept_logits import offer_logits_from, remove_logits_from
from tests.workers.passes.graphs import ints, nodes_of, normal, parse, run, session

WEIGHT = "w = Constant<value = float[2, 2] {1, 2, -3, 4}>()"
LAYER = "mixed = Softmax<axis = 1>(x)  inner = MatMul(mixed, w)  hidden = Add(inner, x)"
BRANCH = "g () => (float[b, s, 2] {0}) {{ {0}_in = {1}(x)  {0} = MatMul({0}_in, w) }}"
FEED = {"x": normal(2, 5, 2), "flag": np.array([True])}


def decoder(body, outputs=""):
    inputs = "float[b, s, 2] x, bool[1] flag"
    return parse(f"({inputs}) => (float[b, s, 2] logits{outputs}) {{ {WEIGHT} {body} }}")


def offered(source):
    model = ir.from_proto(onnx.load_from_string(source.SerializeToString()))
    offer_logits_from(model, "logits")
    assert offer_logits_from(model, "logits") == 0
    onnx.checker.check_model(result := ir.to_proto(model))
    return result


@pytest.mark.parametrize(
    ("body", "outputs", "cut"),
    [
        (f"{LAYER}  logits = MatMul(hidden, w)", "", {"mixed", "x"}),
        (f"{LAYER}  logits = MatMul(hidden, w)", ", float[b, s, 2] hidden", {"hidden"}),
        (f"{LAYER}  raw = MatMul(hidden, w)  logits = Tanh(raw)", "", {"mixed", "x"}),
        (
            f"logits = If(flag) <then_branch = {BRANCH.format('later', 'Relu')}, "
            f"else_branch = {BRANCH.format('first', 'Tanh')}>",
            "",
            {"x"},
        ),
    ],
)
def test_the_cut_goes_back_to_where_tokens_mix_and_is_optional(body, outputs, cut):
    result = offered(source := decoder(body, outputs))
    assert {node.inputs[0].name for node in nodes_of(result, "Slice")} == cut
    before, after = session(source), session(result)
    assert [each.name for each in after.get_inputs()] == ["x", "flag"]
    for feed in (FEED, FEED | {"flag": np.array([False])}):
        logits, *others = run(before, feed)
        for given, start in (
            ({}, 0),
            ({"logits_from": ints(-1)}, 4),
            ({"logits_from": ints(2)}, 2),
        ):
            found = run(after, feed | given)
            for ours, wanted in zip(found, [logits[:, start:], *others], strict=True):
                np.testing.assert_allclose(ours, wanted, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("raw = MatMul(x, w)  logits = Softmax<axis = 1>(raw)", ""),
        ("logits = MatMul(x, w)  shares = Softmax(logits)", ", float[b, s, 2] shares"),
        ("raw = MatMul(x, w)  logits = Tanh(raw)", ", float[b, s, 2] raw"),
    ],
)
def test_a_head_that_must_run_for_every_token_gains_no_input(body, outputs):
    assert [each.name for each in offered(decoder(body, outputs)).graph.input] == ["x", "flag"]


def test_it_can_be_taken_out_again():
    source = decoder(f"{LAYER}  logits = MatMul(hidden, w)")
    remove_logits_from(model := ir.from_proto(offered(source)))
    result = ir.to_proto(model)
    assert not result.graph.initializer and result.graph.input == source.graph.input
    np.testing.assert_array_equal(run(session(result), FEED), run(session(source), FEED))
