"""The search is given timings, so that no test depends on the machine's speed."""

from itertools import combinations

import onnx_ir as ir
import pytest

from onnxkiln_workers.contract.graphs import GraphReport, PassReport
from onnxkiln_workers.contract.measurements import Benchmark, Interval, Parity, WorkloadResult
from onnxkiln_workers.contract.request import OptimizeRequest, Workload
from onnxkiln_workers.pipeline import run
from onnxkiln_workers.pipeline.benchmark.slowdown import keep_fast_passes, slowdown
from onnxkiln_workers.pipeline.search import Sound
from tests.zoo import save_model

PASSES = ("clean-up", "attention-fusion", "expand-removal", "skip-padding")


def timing(*speedups, noise=0.01):
    def interval(value):
        return Interval(value=value, low=value - noise, high=value + noise)

    results = [
        WorkloadResult.model_construct(
            workload=Workload(name=f"w{i}", lengths=[1]), speedup=interval(s)
        )
        for i, s in enumerate(speedups)
    ]
    overall = interval(sum(speedups) / len(speedups))
    return Benchmark.model_construct(workloads=results, speedup=overall)


class Bench:
    """`speed` gives the speed-up for the passes that were last built."""

    def __init__(self, speed, idle=(), right=lambda names: True):
        self.speed, self.idle, self.right, self.measured = speed, idle, right, 0
        self.sound = Sound(*self.attempt(PASSES), PASSES, [])

    def attempt(self, names):
        self.built = tuple(names)
        reports = [
            PassReport(name=name, changes={} if name in self.idle else {"x": 1}, seconds=0)
            for name in names
        ]
        parity = Parity(passed=self.right(names), cases=[])
        return [GraphReport.model_construct(passes=reports)], parity

    def measure(self):
        self.measured += 1
        speed = self.speed(self)
        return speed if isinstance(speed, Benchmark) else timing(speed)

    def settle(self, named=False):
        timed = keep_fast_passes(self.sound, self.attempt, self.measure, named)
        assert self.built == timed.sound.passes, "the folder must hold what is reported"
        return timed, [dropped.name for dropped in timed.sound.dropped]


@pytest.mark.parametrize(
    ("benchmark", "words"),
    [
        (timing(1.0, 0.98), None),
        (timing(2.0, 0.92), None),
        (timing(0.8, 0.8, noise=0.3), None),
        (timing(2.0, 0.85), "'w1' ran at 0.85x"),
        (timing(0.95, 0.95), "workloads ran at 0.95x"),
    ],
)
def test_slower_means_beyond_the_limit_and_the_interval(benchmark, words):
    assert words in slowdown(benchmark) if words else slowdown(benchmark) is None


def test_a_fast_artifact_is_measured_once():
    bench = Bench(lambda bench: 1.2)
    assert (bench.settle()[1], bench.measured) == ([], 1)


def test_one_slow_measurement_drops_nothing():
    timed, dropped = Bench(lambda bench: 0.5 if bench.measured == 1 else 1.1).settle()
    assert (dropped, timed.notes, timed.benchmark.speedup.value) == ([], (), 1.1)


@pytest.mark.parametrize(
    "costly", [list(names) for count in (1, 2, 3) for names in combinations(PASSES, count)]
)
def test_the_passes_that_cost_the_time_are_dropped_and_no_others(costly):
    timed, dropped = Bench(lambda bench: 0.7 if set(costly) & set(bench.built) else 1.3).settle()
    assert dropped == costly
    assert timed.benchmark.speedup.value == 1.3
    assert "0.70x" in timed.sound.dropped[0].reason


def test_two_measurements_that_are_slow_on_different_workloads_drop_nothing():
    bench = Bench(lambda bench: timing(0.8, 2.0) if bench.measured == 1 else timing(2.0, 0.8))
    timed, dropped = bench.settle()
    assert (dropped, timed.notes, bench.measured) == ([], (), 2)


def test_a_noisy_measurement_does_not_blame_a_pass():
    def speed(bench):
        noise = 0.01 if "skip-padding" in bench.built else 0.4
        return timing(0.7, noise=noise) if "expand-removal" in bench.built else 1.3

    assert Bench(speed).settle()[1] == ["expand-removal"]


def test_a_choice_of_passes_that_raises_does_not_end_the_job():
    def right(names):
        if "skip-padding" not in names:
            raise KeyError("a pass's fault")
        return True

    bench = Bench(lambda bench: 0.7 if "clean-up" in bench.built else 1.3, right=right)
    assert bench.settle()[1] == ["clean-up"]


def test_a_faster_choice_that_breaks_parity_is_not_taken():
    bench = Bench(
        lambda bench: 0.7 if "expand-removal" in bench.built else 1.3,
        right=lambda names: "skip-padding" not in names or "expand-removal" in names,
    )
    timed, dropped = bench.settle()
    assert (dropped, timed.sound.parity.passed) == (["expand-removal", "skip-padding"], True)


@pytest.mark.parametrize(("named", "words"), [(True, "named these passes"), (False, "No pass")])
def test_what_cannot_be_changed_is_reported_as_slower(named, words):
    timed, dropped = Bench(lambda bench: 0.7, idle=["clean-up"]).settle(named)
    assert dropped == []
    assert "0.70x" in timed.notes[0] and words in timed.notes[0]


def test_the_job_delivers_and_reports_the_artifact_without_the_costly_pass(tmp_path, monkeypatch):
    def skips_padding(folder):
        return any(node.op_type == "NonZero" for node in ir.load(folder / "model.onnx").graph)

    def rigged(subject, plain, artifact, *rest):
        measured, value = (
            real(subject, plain, artifact, *rest),
            0.5 if skips_padding(artifact) else 1,
        )
        for part in (measured, *measured.workloads):
            part.speedup = Interval(value=value, low=value, high=value)
        return measured

    real = run.benchmark
    monkeypatch.setattr(run, "benchmark", rigged)
    request = OptimizeRequest(model_id=str(save_model("bert", tmp_path / "bert")))
    report = run.run_pipeline(request, tmp_path / "out", tmp_path / "scratch", lambda event: None)

    assert [dropped.name for dropped in report.dropped_passes] == ["skip-padding"]
    assert not skips_padding(tmp_path / "out")
    assert report.benchmark.speedup.value == 1
    assert not any("padded positions" in note for note in report.notes)
