"""Valid graphs that a first guess at their inputs does not suit."""

import numpy as np
import onnx
import pytest

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.exporters.onnx_source import probing
from onnxkiln_workers.passes.options import Outcome
from onnxkiln_workers.passes.run import PASSES
from tests.bundles import rewrite
from tests.workers.pipeline import faults
from tests.workers.pipeline.foreign import parsed, run

ATTENTION = """(float[batch, 8, height, width] x) => (float[batch, n, 8] y) {
    flat = Constant<value_ints=[0, 8, -1]>() keys = Reshape(x, flat)
    rows = Transpose<perm=[0, 2, 1]>(keys) scores = MatMul(rows, keys)
    weights = Softmax(scores) y = MatMul(weights, rows) }"""


def rewritten(tmp_path, text):
    report = rewrite(parsed(tmp_path / "in.onnx", text), tmp_path / "out.onnx")
    assert (report.parity.passed, report.dropped_passes) == (True, [])
    return report


def names(report):
    return {case.name for case in report.parity.cases}


def is_caught(tmp_path, monkeypatch, name="x"):
    def fault(model, _):
        faults.on_input(name, lambda op, x: op("Mul", x, 1.01))(model)
        return Outcome()

    monkeypatch.setitem(PASSES, "clean-up", fault)
    report = rewrite(tmp_path / "in.onnx", tmp_path / "bad.onnx", passes=["clean-up"])
    return [each.name for each in report.dropped_passes] == ["clean-up"]


@pytest.mark.parametrize("operator", ["Pow(x, z)", "Log(x)", "Sqrt(x)", "Acos(x)", "Acosh(x)"])
def test_values_are_found_that_give_numbers(tmp_path, monkeypatch, operator):
    text = f"(float[n, 8] x, float[n, 8] z) => (float[n, 8] y) {{ y = {operator} }}"
    assert rewritten(tmp_path, text).notes == []
    assert is_caught(tmp_path, monkeypatch)


def test_a_nan_that_the_input_graph_gives_too_is_no_difference(tmp_path, monkeypatch):
    text = """(float[n, 8] x) => (float[n, 16] y) {
        less = Neg(x) both = Concat<axis=1>(x, less) y = Log(both) }"""
    assert "some NaN" in rewritten(tmp_path, text).notes[0]
    assert is_caught(tmp_path, monkeypatch)


def test_nan_alone_checks_nothing(tmp_path):
    with pytest.raises(KilnError, match=r"gives NaN.*--samples"):
        rewritten(tmp_path, "(float[n, 8] x) => (float[n, 8] y) { z = Sub(x, x) y = Div(z, z) }")


@pytest.mark.parametrize(
    ("dims", "body", "case"),
    [
        ("n", "s = Constant<value_ints=[3, 4]>() y = Expand(x, s)", "4"),
        ("a, b, c", "s = Constant<value_ints=[2, 20, 5]>() y = Expand(x, s)", " x 20 x 5"),
        ("n", "c = Constant<value=float[1, 5] {1, 2, 3, 4, 5}>() y = Add(x, c)", "5"),
    ],
)
def test_a_free_axis_is_tried_at_the_graphs_constants(tmp_path, dims, body, case):
    rank = ", ".join("?" * max(2, dims.count(",") + 1))
    report = rewritten(tmp_path, f"(float[{dims}] x) => (float[{rank}] y) {{ {body} }}")
    assert any(name.endswith(case) for name in names(report))


def test_sequences_and_optionals_are_fed(tmp_path):
    text = """(seq(float[n, 4]) parts, optional(float[4]) shift) => (float[m, 4] y) {
        x = ConcatFromSequence<axis=0>(parts) has = OptionalHasElement(shift)
        y = If(has) <then_branch = t () => (float[m, 4] u) {
                         s = OptionalGetElement(shift) u = Add(x, s) },
                     else_branch = e () => (float[m, 4] v) { v = Neg(x) }> }"""
    assert {"3 x 4", "3 x 4, no shift"} <= names(rewritten(tmp_path, text))


def test_inputs_shrink_until_a_run_fits_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(probing, "WORKING_BYTES", 60_000_000)
    sides = {int(name.split(" x ")[2]) for name in names(rewritten(tmp_path, ATTENTION))}
    assert 33 in sides
    assert max(sides) ** 4 * 4 < 60_000_000  # the scores


def test_a_graph_that_takes_only_large_inputs_is_given_the_room(tmp_path, monkeypatch):
    monkeypatch.setattr(probing, "WORKING_BYTES", 2_000_000)
    fixed = ATTENTION.replace("batch, 8, height, width", "1, 8, 32, 32")
    assert names(rewritten(tmp_path, fixed)) == {"1 x 8 x 32 x 32"}


def test_a_random_graph_is_checked_and_stays_random(tmp_path, monkeypatch):
    text = """(float[n, 8] x) => (float[n, 8] y) {
        same = Identity(x) noise = RandomNormalLike(same) y = Add(same, noise) }"""
    assert "draws random numbers" in rewritten(tmp_path, text).notes[0]
    kinds = [node.op_type for node in onnx.load(tmp_path / "out.onnx").graph.node]
    assert kinds == ["RandomNormalLike", "Add"]
    assert run(tmp_path / "out.onnx", {"x": np.zeros((99, 8), np.float32)})[0].std() > 0.8
    assert is_caught(tmp_path, monkeypatch)
