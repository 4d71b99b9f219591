import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxkiln_workers.passes.half.convert import to_half
from onnxkiln_workers.passes.quantize.encoding import Format, encode
from onnxkiln_workers.passes.quantize.experts import Experts
from onnxkiln_workers.passes.quantize.rewrite import SWITCH, imitate_half, quantize
from onnxkiln_workers.passes.quantize.weights import find_weights
from onnxkiln_workers.targets import CPU, CUDA
from tests.workers.passes.experts import COUNT, experts_feed, experts_graph
from tests.workers.passes.graphs import ints, nodes_of, run, session

# Of the output's norm: about twice what rounding normal weights to that many bits costs.
BOUNDS = {16: 2e-3, 8: 0.03, 4: 0.25}
FORMS = ["fused", "loop"]


def experts_of(model, target=CPU):
    (experts,) = (each for each in find_weights(model, target) if isinstance(each, Experts))
    return experts


def error(source, model, feed):
    expected, found = (run(session(each), feed)[0] for each in (source, ir.to_proto(model)))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def stored_bytes(model):
    return sum(value.const_value.nbytes for value in model.graph.initializers.values())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("hidden", "inner"), [(64, 32), (64, 64), (64, 128), (96, 48)])
def test_experts_are_stored_in_few_bits_and_give_nearly_the_same(form, bits, hidden, inner):
    source = experts_graph(form, hidden, inner)
    model = ir.from_proto(experts_graph(form, hidden, inner))
    before, experts = stored_bytes(model), experts_of(model)
    assert experts.obstacle is None
    assert experts.parameters == COUNT * hidden * inner * (3 if form == "fused" else 2)
    quantize(model, {experts: encode(experts, Format(bits, True), None, None)})
    assert stored_bytes(model) < before * (bits + 4) / 32
    for tokens in (1, 9):
        assert 0 < error(source, model, experts_feed(tokens, hidden)) < BOUNDS[bits]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("bits", [16, 8])
def test_the_probe_lowers_experts_only_in_the_runs_that_name_them(form, bits):
    source, model = experts_graph(form), ir.from_proto(experts_graph(form))
    experts = experts_of(model)
    if bits == 16:
        imitate_half(model, {experts: 3})
    else:
        quantize(model, {experts: encode(experts, Format(bits, True), None, None)}, {experts: 3})
    off, on = (error(source, model, experts_feed(5) | {SWITCH: ints(n)}) for n in (-1, 3))
    assert off == 0
    assert 0 < on < BOUNDS[bits]


def test_a_router_stays_as_it_is():
    router, experts = find_weights(ir.from_proto(experts_graph("fused")))
    assert "chooses the experts" in router.obstacle
    assert experts.obstacle is None


def test_experts_that_no_kernel_takes_say_why():
    assert "multiples of 16" in experts_of(ir.from_proto(experts_graph("fused", 64, 24))).obstacle
    assert "CUDA" in experts_of(ir.from_proto(experts_graph("fused")), CUDA).obstacle

    model = ir.from_proto(experts_graph("fused"))
    model.graph[-1].attributes["swiglu_fusion"] = ir.AttrInt64("swiglu_fusion", 2)
    assert "interleaved" in experts_of(model).obstacle

    shared = experts_graph("fused")
    shared.graph.node.append(onnx.helper.make_node("ReduceMax", ["up"], ["peak"]))
    assert "share" in experts_of(ir.from_proto(shared)).obstacle


@pytest.mark.parametrize(("form", "stored"), [("fused", "FLOAT16"), ("loop", "FLOAT")])
def test_in_fp16_the_operator_is_halved_and_a_loop_is_not(form, stored):
    source, model = experts_graph(form), ir.from_proto(experts_graph(form))
    experts = experts_of(model)
    to_half(model)
    assert {stack.dtype.name for stack in experts.stacks} == {stored}
    assert len(nodes_of(ir.to_proto(model), "MoE")) == (form == "fused")
    assert error(source, model, experts_feed(9)) < BOUNDS[16]
