"""Gates on a busy machine. Only the graphs move the clock, by seeded amounts."""

import time
from types import SimpleNamespace

import numpy as np
import pytest

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.gates import Gates
from onnxkiln_workers.contract.orders import Goal
from onnxkiln_workers.contract.progress import Log, StageStarted
from onnxkiln_workers.contract.request import OptimizeRequest, Workload
from onnxkiln_workers.contract.workload_names import check_gate_workload, default_workload_names
from onnxkiln_workers.exporters.bundle.cases import Load
from onnxkiln_workers.exporters.bundle.generation import Prompt
from onnxkiln_workers.exporters.generation import onnx_generation
from onnxkiln_workers.exporters.inputs import workloads
from onnxkiln_workers.pipeline.benchmark import measure
from onnxkiln_workers.pipeline.benchmark.generation import race_in_loader
from onnxkiln_workers.pipeline.benchmark.overtime import BUDGET_SECONDS
from onnxkiln_workers.pipeline.build import Build
from onnxkiln_workers.pipeline.consumers.generation_speed import until_decided
from onnxkiln_workers.pipeline.run import run_pipeline
from onnxkiln_workers.pipeline.search import choose, settled
from onnxkiln_workers.reporting.gates import Baseline, judge
from onnxkiln_workers.targets import CPU
from tests.service.scripted.scripted_figures import benchmark, report
from tests.zoo import save_model

GAIN = 1.2
SHAPES = [Workload(name=name, lengths=[8]) for name in ("busy", "calm")]


class Host:
    """The artifact takes `seconds`. On the workload `busy`, a run may take many times that."""

    def __init__(self, monkeypatch, seed, seconds=0.1):
        self.now, self.seconds, self.random = 0.0, seconds, np.random.default_rng(seed)
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)

    def spend(self, seconds, noise=1.2):
        self.now += seconds * self.random.lognormal(0, noise)

    def replay(self, is_plain, load):
        seconds = self.seconds * (GAIN if is_plain else 1)
        return lambda: self.spend(seconds, 1.2 if load.workload.name == "busy" else 0.01), seconds


@pytest.fixture
def measured(monkeypatch, tmp_path):
    """The first benchmark, the longer one, and the seconds between the two."""
    loads = [Load(shape, [], False, 8, "tokens/s") for shape in SHAPES]
    bundle = SimpleNamespace(plain=None, manifest=SimpleNamespace(graphs=[]), loads=lambda: loads)
    monkeypatch.setattr(measure, "GraphRunner", lambda folder, *_, **__: folder is None)
    monkeypatch.setattr(measure, "release_free_memory", lambda: None)

    def measured(goal, seed=0, **speed):
        host, kept = Host(monkeypatch, seed, **speed), {}
        monkeypatch.setattr(measure, "_replay", host.replay)
        first = measure.benchmark(bundle, tmp_path, CPU, print, kept)
        start = host.now
        return first, measure.measure_longer(kept[tmp_path], first, [goal], print), host.now - start

    return measured


def runs(found):
    return [result.optimized.runs for result in found.workloads]


@pytest.mark.parametrize(
    ("gate", "limit", "verdict"),
    [
        ("min_speedup", 2.5, "failed"),
        ("min_speedup", 0.6, "passed"),
        ("max_latency_ms", 180, "passed"),
        ("max_regression", 0.8, "passed"),
    ],
)
def test_a_gate_that_noise_hid_is_decided_by_more_rounds(measured, gate, limit, verdict):
    gates, earlier = Gates(**{gate: limit}, workload="busy"), benchmark(busy=(100, 1))
    baseline, hidden = Baseline("1", "c" * 40, report(benchmark=earlier)), 0
    for seed in range(6):
        first, longer, _ = measured(Goal(gates=gates, baseline=earlier.workloads), seed)
        [before], [after] = (judge(gates, report(benchmark=b), baseline) for b in (first, longer))
        if before.undecided:
            hidden += 1
            assert (after.verdict, after.undecided) == (verdict, False)
            assert runs(longer)[0] > runs(first)[0] and runs(longer)[1] == runs(first)[1]
            assert longer.speedup != first.speedup
    assert hidden >= 3


def test_a_limit_at_the_true_value_stays_undecided_within_the_budget(measured):
    gates = Gates(min_speedup=GAIN, workload="busy")
    _, longer, seconds = measured(Goal(gates=gates))
    assert judge(gates, report(benchmark=longer))[0].undecided
    assert BUDGET_SECONDS / 2 < seconds < 1.1 * BUDGET_SECONDS


def test_a_model_too_slow_for_the_budget_gets_one_more_step(measured):
    first, longer, _ = measured(Goal(gates=Gates(min_speedup=GAIN)), seed=1, seconds=9)
    assert runs(longer)[0] == 2 * runs(first)[0]


@pytest.mark.parametrize("gates", [{}, {"min_speedup": 0.001}, {"min_speedup": 2}])
def test_nothing_more_is_measured_where_it_could_not_change_a_result(measured, gates):
    """The last has failed on the calm workload, whatever the busy one comes to."""
    first, longer, seconds = measured(Goal(gates=Gates(**gates)))
    assert (longer, seconds) == (first, 0)


@pytest.mark.parametrize(
    "gates",
    [Gates(max_first_token_ms=130), Gates(min_tokens_per_second=8.5)],
    ids=["first", "rate"],
)
def test_a_generation_is_timed_until_its_gate_is_decided(plain_export, monkeypatch, gates):
    folder, run, host = plain_export("gpt2")[1], onnx_generation.Graph.run, Host(monkeypatch, 0)

    def ticking(*arguments):
        host.spend(0.1, noise=0.4)
        return run(*arguments)

    monkeypatch.setattr(onnx_generation.Graph, "run", ticking)
    race = race_in_loader(folder, folder, "cpu", Prompt({"input_ids": np.array([[5]])}, 2))
    timed, events = report(), []
    timed.benchmark.generation = until_decided(race, 0, [Goal(gates=gates)], events.append)
    [result] = judge(gates, timed)
    assert (result.verdict, result.undecided) == ("passed", False)
    assert ["Measuring longer" in event.message for event in events] == [True]


@pytest.mark.parametrize(("gates", "runs"), [({}, 3), ({"max_first_token_ms": 1e6}, 6)])
def test_three_generations_decide_no_gate(plain_export, gates, runs):
    folder = plain_export("gpt2")[1]
    race = race_in_loader(folder, folder, "cpu", Prompt({"input_ids": np.array([[5]])}, 2))
    sittings = []

    def one_run_a_round(seconds, max_runs):
        sittings.append(found := race(seconds, max_runs))
        found.optimized.runs = 3 * len(sittings)
        return found

    found = until_decided(one_run_a_round, 0, [Goal(gates=Gates(**gates))], print)
    assert found.optimized.runs == runs


def test_a_candidate_whose_lead_was_noise_gives_way_and_the_other_is_measured_too(tmp_path):
    def build(name, ms):
        return Build(tmp_path / name, (), [], benchmark=benchmark(single=(ms, 0.1)))

    def longer(one):
        asked.append(one.folder.name)
        return build(one.folder.name, 5)

    asked = []
    assert choose(settled([build("fp32", 5), build("int8", 2)], longer)).folder.name == "fp32"
    assert asked == ["int8", "fp32"]


def test_a_job_reports_the_longer_measurement(tmp_path, monkeypatch):
    host, events = Host(monkeypatch, 0), []
    monkeypatch.setattr(measure, "_replay", lambda _, load: host.replay(False, load))
    request = OptimizeRequest(
        model_id=str(save_model("bert", tmp_path / "bert")),
        passes={"only": []},
        workloads=SHAPES[:1],
        gates={"max_latency_ms": 150},
    )
    made = run_pipeline(request, tmp_path / "out", tmp_path / "scratch", events.append)
    assert any("Measuring longer" in event.message for event in events if isinstance(event, Log))
    [result] = judge(request.gates, made)
    assert (result.verdict, result.undecided) == ("passed", False)


def test_another_kind_of_models_workload_is_refused_right_after_the_export(tmp_path):
    gates, events = {"min_speedup": 1, "workload": "decode"}, []
    request = OptimizeRequest(model_id=str(save_model("bert", tmp_path / "bert")), gates=gates)
    with pytest.raises(KilnError, match="The workloads are: single, padded-batch") as raised:
        run_pipeline(request, tmp_path / "out", tmp_path / "scratch", events.append)
    assert raised.value.code == ErrorCode.INVALID_WORKLOAD
    assert [each.stage for each in events if isinstance(each, StageStarted)][-1] == "export"


def test_no_default_workload_is_refused():
    kinds = [
        SimpleNamespace(reads=reads, decoder=decoder, max_length=None, max_decoder_length=None)
        for reads in ("text", "image", "audio", "dummy", "text and image")
        for decoder in (None, "causal")
    ]
    names = {workload.name for kind in kinds for workload in workloads._defaults(kind)}
    assert names | {"sample"} == {*default_workload_names()}
    for name in (*names, "1 x 8, no padding", "a scalar", "no input"):
        gates = {"min_speedup": 1, "workload": name}
        check_gate_workload(OptimizeRequest(model_id="a/b", gates=gates))
