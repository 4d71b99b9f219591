"""The search is given its findings, so that no test depends on the machine's speed."""

from dataclasses import replace
from itertools import combinations, count
from pathlib import Path
from types import SimpleNamespace

import onnx_ir as ir
import pytest

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.graphs import GraphReport, PassReport
from onnxkiln_workers.contract.measurements import Benchmark, Interval, Parity, WorkloadResult
from onnxkiln_workers.contract.request import OptimizeRequest, Workload
from onnxkiln_workers.exporters.bundle.agreement import Finding, judge
from onnxkiln_workers.passes.run import PASSES as REAL_PASSES
from onnxkiln_workers.pipeline import run
from onnxkiln_workers.pipeline.benchmark.slowdown import slowdown
from onnxkiln_workers.pipeline.build import Build
from onnxkiln_workers.pipeline.package.report import speed_notes
from onnxkiln_workers.pipeline.search import Search, choose
from tests.checkpoints import optimized
from tests.zoo import save_model

CLEAN, FUSE, EXPAND, PADDING = PASSES = (
    "clean-up",
    "attention-fusion",
    "expand-removal",
    "skip-padding",
)
MISSED = KilnError(ErrorCode.ACCURACY_FAILED, "It missed.")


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


@pytest.fixture(autouse=True)
def builds_lie_in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Bench:
    """`speed` gives the speed-up of `timed`; `fault` says what is wrong with a set of passes."""

    def __init__(self, speed=None, idle=(), fault=lambda passes: None, precisions=("fp32",)):
        self.speed, self.idle, self.fault, self.precisions = speed, idle, fault, precisions
        self.made, self.measured, self._folders = [], [], (Path(f"build-{n}") for n in count())

    def optimize(self, passes):
        self.made.append(passes)
        (folder := next(self._folders)).mkdir()
        changes = {name: {} if name in self.idle else {"x": 1} for name in passes}
        reports = [PassReport(name=name, changes=changes[name], seconds=0) for name in passes]
        return Build(folder, passes, [GraphReport.model_construct(passes=reports)])

    def verify(self, build):
        fault = self.fault(set(build.passes))
        finding = Finding(None, str(fault)) if fault else Finding(0.0)
        return replace(build, parity=Parity.of([judge("a case", "logits", [finding])]))

    def quantize(self, base):
        lower = {"folder": Path("lower"), "benchmark": None}
        return [
            base if p == "fp32" else replace(base, precision=p, **lower) for p in self.precisions
        ]

    def benchmark(self, build):
        self.timed, self.built = build, build.passes
        self.measured.append(build.precision)
        speed = self.speed(self)
        return speed if isinstance(speed, Benchmark) else timing(speed)

    def may_be_slower(self, build):
        self.timed, self.built = build, build.passes
        return self.speed(self) < 0.97

    def search(self, named=False):
        stages = self.optimize, self.verify, self.quantize, self.benchmark, self.may_be_slower
        return Search(*stages, named)

    def verified(self, passes=PASSES):
        return self.search().verified(self.optimize(passes))

    def settle(self, named=False):
        base = self.verified()
        build = choose(self.search(named).timed(base, self.quantize(base)))
        assert build.precision != "fp32" or build.folder.is_dir()
        return build, [dropped.name for dropped in build.dropped]


def test_right_passes_are_built_once():
    bench = Bench()
    build = bench.verified()
    assert (build.passes, build.dropped, bench.made) == (PASSES, (), [PASSES])


@pytest.mark.parametrize(
    ("fault", "dropped"),
    [
        *((lambda passes, name=name: name in passes, [name]) for name in PASSES),
        (lambda passes: {CLEAN, EXPAND} & passes, [CLEAN, EXPAND]),
        (lambda passes: {FUSE, EXPAND} <= passes, [EXPAND]),
        (bool, list(PASSES)),
    ],
)
def test_only_faulty_passes_are_dropped_and_only_the_result_keeps_its_folder(fault, dropped):
    build = Bench(fault=fault).verified()
    assert build.parity.passed
    assert [entry.name for entry in build.dropped] == dropped
    assert build.passes == tuple(name for name in PASSES if name not in dropped)
    assert all("a case" in entry.reason for entry in build.dropped)
    assert list(Path().iterdir()) == [build.folder]


@pytest.mark.parametrize("faulty", list(combinations(PASSES, 2)))
def test_each_faulty_pass_is_blamed_for_its_own_fault(faulty):
    build = Bench(fault=lambda passes: " and ".join(passes & {*faulty})).verified()
    assert [entry.reason.rpartition(": ")[2] for entry in build.dropped] == [
        f"{n}." for n in faulty
    ]


@pytest.mark.parametrize("passes", [PASSES, ()])
def test_no_pass_is_blamed_for_a_wrong_input(passes):
    build = Bench(fault=lambda _: True).verified(passes)
    assert (build.parity.passed, build.dropped, build.passes) == (False, (), ())


def test_a_full_disk_is_not_blamed_on_a_pass(tmp_path, monkeypatch):
    def full(model, options):
        raise OSError(28, "No space left on device")

    monkeypatch.setitem(REAL_PASSES, CLEAN, full)
    with pytest.raises(OSError, match="No space"):
        optimized(save_model("bert", tmp_path / "bert"), tmp_path)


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
    assert (bench.settle()[1], len(bench.measured)) == ([], 1)


def test_one_slow_measurement_drops_nothing():
    timed, dropped = Bench(lambda bench: 0.5 if len(bench.measured) == 1 else 1.1).settle()
    assert (dropped, timed.notes, timed.benchmark.speedup.value) == ([], (), 1.1)


@pytest.mark.parametrize(
    "costly", [list(names) for count in (1, 2, 3) for names in combinations(PASSES, count)]
)
def test_the_passes_that_cost_the_time_are_dropped_and_no_others(costly):
    timed, dropped = Bench(lambda bench: 0.7 if set(costly) & set(bench.built) else 1.3).settle()
    assert dropped == costly
    assert timed.benchmark.speedup.value == 1.3
    assert "0.70x" in timed.dropped[0].reason


def test_two_measurements_that_are_slow_on_different_workloads_drop_nothing():
    bench = Bench(lambda bench: timing(0.8, 2.0) if len(bench.measured) == 1 else timing(2.0, 0.8))
    timed, dropped = bench.settle()
    assert (dropped, timed.notes, len(bench.measured)) == ([], (), 2)


def test_a_noisy_measurement_does_not_blame_a_pass():
    def speed(bench):
        noise = 0.01 if "skip-padding" in bench.built else 0.4
        return timing(0.7, noise=noise) if "expand-removal" in bench.built else 1.3

    assert Bench(speed).settle()[1] == ["expand-removal"]


def test_a_choice_of_passes_that_raises_does_not_end_the_job():
    bench = Bench(lambda bench: 0.7 if "clean-up" in bench.built else 1.3)
    optimize = bench.optimize
    bench.optimize = lambda passes: replace(
        optimize(passes), error=None if PADDING in passes else MISSED
    )
    assert bench.settle()[1] == ["clean-up"]


def test_a_faster_choice_that_breaks_parity_is_not_taken():
    bench = Bench(
        lambda bench: 0.7 if "expand-removal" in bench.built else 1.3,
        fault=lambda passes: PADDING in passes and EXPAND not in passes,
    )
    timed, dropped = bench.settle()
    assert (dropped, timed.parity.passed) == (["expand-removal", "skip-padding"], True)


@pytest.mark.parametrize(("named", "words"), [(True, "named these passes"), (False, "No pass")])
def test_what_cannot_be_changed_is_reported_as_slower(named, words):
    timed, dropped = Bench(lambda bench: 0.7, idle=["clean-up"]).settle(named)
    assert dropped == []
    assert "0.70x" in timed.notes[0] and words in timed.notes[0]


def test_the_job_delivers_and_reports_the_artifact_without_the_costly_pass(tmp_path, monkeypatch):
    def skips_padding(folder):
        return any(node.op_type == "NonZero" for node in ir.load(folder / "model.onnx").graph)

    def rigged(bundle, artifact, *rest):
        measured, value = (
            real(bundle, artifact, *rest),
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


def test_fp32_is_not_timed_where_a_lower_precision_is_delivered():
    bench = Bench(lambda bench: 2.0, precisions=["int8"])
    assert (bench.settle()[0].precision, bench.measured) == ("int8", ["int8"])


def test_a_lower_precision_is_made_again_without_a_pass_that_is_slow_in_fp32():
    bench = Bench(lambda bench: 0.7 if FUSE in bench.built else 1.3, precisions=["int8"])
    build, dropped = bench.settle()
    assert (build.precision, dropped, build.benchmark.speedup.value) == ("int8", [FUSE], 1.3)


def test_a_slow_precision_is_not_blamed_on_a_pass():
    bench = Bench(
        lambda bench: 1.2 if bench.timed.precision == "fp32" else 0.6, precisions=["int4"]
    )
    build, dropped = bench.settle()
    assert dropped == [] and "named int4, so it stays" in speed_notes(build)[0]
    assert bench.measured == ["int4"]


def build(precision, speedup, worst=None, passes=True):
    def around(value):
        return Interval(value=value, low=value - 0.05, high=value + 0.05)

    result = SimpleNamespace(workload=SimpleNamespace(name="w"), speedup=around(worst or speedup))
    error = None if passes else MISSED
    benchmark = SimpleNamespace(speedup=around(speedup), workloads=[result])
    return Build(Path("none"), (), [], precision=precision, benchmark=benchmark, error=error)


@pytest.mark.parametrize(
    ("others", "chosen"),
    [
        ([build("int8", 2), build("int4", 3)], "int4"),
        ([build("int8", 2), build("int4", 3, passes=False)], "int8"),
        ([build("int8", 2), build("int4", 2.03)], "int8"),
        ([build("int8", 2, worst=0.7)], "fp32"),
    ],
    ids=["the fastest", "of those that pass", "beyond the noise", "and never slower"],
)
def test_auto_chooses(others, chosen):
    assert choose([build("fp32", 1.2), *others]).precision == chosen


def test_a_candidate_that_missed_its_bounds_cannot_fail_the_job_in_the_benchmark():
    def speed(_):
        raise RuntimeError("it does not run at this shape")

    search, passing = Bench(speed).search(), replace(build("int4", 1), benchmark=None)
    missed = replace(passing, accuracy=SimpleNamespace(passed=False), error=MISSED)
    assert search.timed(None, [missed])[0].benchmark is None
    with pytest.raises(RuntimeError):
        search.timed(None, [passing])


def test_the_report_says_when_there_is_no_gain():
    assert "within the noise" in speed_notes(build("int8", 1.02))[0]
    assert not speed_notes(build("int8", 2))
