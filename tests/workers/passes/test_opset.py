from dataclasses import replace

import onnx
import onnx_ir as ir
import pytest
from onnxruntime.capi._pybind_state import get_all_opkernel_def

from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.passes.editing import opset
from onnxkiln_workers.targets import CPU
from tests.workers.passes.graphs import apply, normal, parse, run, session


@pytest.mark.parametrize(
    ("version", "body"),
    [
        (11, "u = Unsqueeze<axes = [0]>(x) y = Squeeze<axes = [0]>(u)"),
        (11, "y = ReduceSum<axes = [1]>(x)"),
        (11, "y, z = Split<axis = 1, split = [1, 3]>(x)"),
        (11, "y = Softmax(x)"),
        (11, "y = Dropout<ratio = 0.5>(x)"),
        (13, "y, z = Split<axis = 1>(x)"),
        (17, "y = ReduceMean<axes = [-1]>(x)"),
        (17, "y = ReduceL2(x)"),
    ],
)
def test_a_raised_model_computes_the_same(version, body):
    old = parse(f"(float[2,4] x) => (float[?,?] y) {{ {body} }}", version)
    model = ir.from_proto(old)
    facts = Facts(model)
    assert opset.obstacle(facts, CPU) is None
    opset.raise_to(facts)
    new, feed = ir.to_proto(model), {"x": normal(2, 4)}
    onnx.checker.check_model(new, full_check=True)
    assert new.opset_import[0].version == 23
    assert (run(session(new), feed)[0] == run(session(old), feed)[0]).all()


@pytest.mark.parametrize(
    ("version", "body", "words"),
    [
        (11, "y = Softmax<axis = 1>(x)", "Softmax"),
        (16, "y = GridSample(x, x)", "GridSample"),
        (17, "y = RandomNormalLike(x)", "cannot run"),
        (10, "y = Neg(x)", "older"),
    ],
)
def test_a_model_whose_meaning_would_change_is_not_raised(version, body, words):
    model = parse(f"(float[1,2,2,2] x) => (float[?,?,?,?] y) {{ {body} }}", version)
    assert words in opset.obstacle(Facts(ir.from_proto(model)), CPU)


def test_the_operators_that_lose_their_kernel_are_all_known():
    def runs(kernel, version):
        if not onnx.defs.has(kernel.op_name, version, ""):
            return False
        since, (first, last) = (
            onnx.defs.get_schema(kernel.op_name, version).since_version,
            kernel.version_range,
        )
        return since == first or first < since <= last < 2**31 - 1

    kernels = [k for k in get_all_opkernel_def() if not k.domain and k.provider.startswith("CPU")]
    before = {k.op_name for k in kernels if any(runs(k, v) for v in range(opset.OLDEST, 23))}
    assert before - {k.op_name for k in kernels if runs(k, 23)} <= CPU.old_opsets_only


def test_no_pass_raises_the_opset_past_the_targets():
    model = parse(
        """(float[n, 4] x) => (float[n, 4] y) <float tiny = {1e-6}> {
            square = Mul(x, x)  mean = ReduceMean<axes = [-1]>(square)  sum = Add(mean, tiny)
            root = Sqrt(sum)  y = Div(x, root) }""",
        opset=17,
    )
    targets = CPU, replace(CPU, max_opset=22)
    assert [apply(model, target=target)[1].opsets["ai.onnx"] for target in targets] == [23, 17]
