"""The code that runs a GPU's sessions, with the CPU as the device."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from onnxkiln_workers.pipeline.benchmark import measure as benchmark
from onnxkiln_workers.pipeline.build import Build
from onnxkiln_workers.pipeline.package.fallbacks import computed_on_the_cpu, cpu_fallbacks
from onnxkiln_workers.pipeline.runtime import binding
from onnxkiln_workers.pipeline.runtime.sessions import CPU
from tests.bundles import Bundled
from tests.workers.passes.graphs import normal, parse, session


@pytest.fixture
def calls(monkeypatch):
    """Binds the CPU's sessions, and lists what is then called."""
    monkeypatch.setitem(binding.BOUND_DEVICES, CPU, "cpu")
    made = []

    def spy(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (made.append(name), method(*args))[1])

    for name in ("run", "run_with_iobinding"):
        spy(ort.InferenceSession, name)
    for name in ("bind_cpu_input", "synchronize_outputs", "copy_outputs_to_cpu"):
        spy(ort.IOBinding, name)
    return made


@pytest.mark.parametrize("name", ["gpt2", "bart"])
def test_parity_and_the_benchmark_work_through_a_binding(plain_export, calls, monkeypatch, name):
    source, folder = plain_export(name)
    monkeypatch.setattr(benchmark, "MAX_SECONDS", 0.05)
    calls.clear()
    parity = Bundled(source, folder).verify(folder)
    result = Bundled(source, folder).benchmark(folder)
    assert parity.passed, parity.failure
    assert all(workload.optimized.runs for workload in result.workloads)
    assert "run" not in calls


def test_a_timed_call_copies_nothing_and_waits_for_the_device(calls):
    loaded = session(parse("(float[n, m] x, float by) => (float[n, m] y) { y = Mul(x, by) }"))
    x = normal(3, 4).T  # not contiguous
    call = binding.repeatable(loaded, {"x": x, "by": np.array(2, np.float32)})
    calls.clear()
    call()
    call()
    assert calls == ["run_with_iobinding", "synchronize_outputs"] * 2
    np.testing.assert_array_equal(call.outputs()[0], 2 * x)


def test_a_sequence_is_run_without_a_binding(calls):
    loaded = session(parse("(float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x, x) }"))
    assert len(binding.run_once(loaded, {"x": normal(2)})[0]) == 2


def test_nodes_on_the_cpu_are_listed_by_branch_without_arithmetic_on_sizes(tmp_path):
    model = parse(
        """(float[n, 4] x, bool flag) => (float[n, 4] y) {
            y = If(flag) <
                then_branch = a () => (float[n, 4] doubled) { [same] doubled = Add(x, x) },
                else_branch = b () => (float[n, 4] ones) {
                    sizes = Shape(x)
                    [same] twice = Add(sizes, sizes)
                    [fill] ones = ConstantOfShape(twice)
                }
            >
        }"""
    )
    onnx.save(model, tmp_path / "model.onnx")
    found = computed_on_the_cpu(tmp_path / "model.onnx", "cpu")
    assert sorted((each.node, each.operator) for each in found) == [
        ("else_branch:fill", "ConstantOfShape"),
        ("then_branch:same", "Add"),
        ("y", "If"),
    ]
    assert cpu_fallbacks(Build(tmp_path, (), [SimpleNamespace(file="model.onnx")]), "cpu") == []
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
