import io

import pytest

from onnxkiln_workers.contract.gates import Gates, verdict_of
from onnxkiln_workers.contract.job import Trigger
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.validation import InvalidInput, validate
from onnxkiln_workers.jobs.queue.attempts import begin_attempt
from onnxkiln_workers.jobs.submit.submission import Submission
from onnxkiln_workers.reporting.gates import Baseline, judge
from tests.service.scripted.scripted_figures import attention, benchmark, generation, report
from tests.workers.jobs.runs import hire

# Against a plain export of 10 ms. The noisy one has the worse median, and the better best case.
REPORT = report(benchmark=benchmark(fast=(2, 0.1), steady=(5, 0.1), noisy=(6, 2)))
EARLIER = Baseline("1", "c" * 40, report(benchmark=benchmark(fast=(2, 0.1), steady=(4, 0.1))))


@pytest.mark.parametrize(
    ("gates", "verdict", "measured", "workload"),
    [
        ({"min_speedup": 1.5}, "passed", 10 / 6, "noisy"),
        ({"min_speedup": 2.03}, "passed", 10 / 6, "noisy"),
        ({"min_speedup": 2.2}, "failed", 2, "steady"),
        ({"min_speedup": 2.2, "workload": "fast"}, "passed", 5, "fast"),
        ({"max_latency_ms": 4.95}, "passed", 6, "noisy"),
        ({"max_latency_ms": 4.5}, "failed", 5, "steady"),
        ({"max_latency_ms": 1}, "failed", 6, "noisy"),
        ({"max_regression": 0.2}, "passed", 0.25, "steady"),
        ({"max_regression": 0.19}, "failed", 0.25, "steady"),
        ({"max_regression": 0, "workload": "fast"}, "passed", 0, "fast"),
        ({"max_regression": 0, "workload": "noisy"}, "skipped", None, None),
        ({"max_size_bytes": 1000}, "passed", 1000, None),
        ({"max_size_bytes": 999}, "failed", 1000, None),
        ({"min_fused_share": 0.75}, "passed", 0.75, None),
        ({"min_fused_share": 0.76}, "failed", 0.75, None),
    ],
)
def test_a_gate_fails_only_beyond_its_interval(gates, verdict, measured, workload):
    [result] = judge(Gates(**gates), REPORT, EARLIER)
    assert (result.verdict, result.workload) == (verdict, workload)
    assert result.measured == pytest.approx(measured)


@pytest.mark.parametrize("gate", ["min_speedup", "max_latency_ms", "max_regression"])
def test_a_gate_on_a_workload_that_was_not_measured_fails(gate):
    [result] = judge(Gates(**{gate: 1}, workload="stedy"), REPORT)
    assert result.verdict == "failed" and "fast, steady, noisy" in result.message


@pytest.mark.parametrize(
    ("gate", "limit", "verdict", "measured"),
    [
        ("max_first_token_ms", 37, "passed", 40),
        ("max_first_token_ms", 35, "failed", 40),
        ("min_tokens_per_second", 54, "passed", 50),
        ("min_tokens_per_second", 56, "failed", 50),
    ],
)
def test_a_generations_gate_judges_the_artifact_and_needs_one(gate, limit, verdict, measured):
    timed, gates = report(), Gates(**{gate: limit})
    [untimed] = judge(gates, timed)
    assert (untimed.verdict, untimed.measured) == ("failed", None)
    timed.benchmark.generation = generation()
    [result] = judge(gates, timed)
    assert (result.verdict, result.measured) == (verdict, measured)


@pytest.mark.parametrize("fields", [{"benchmark": False}, {"target": "transformers.js"}])
def test_a_generations_gate_is_refused_where_none_is_timed(fields):
    body = {"model_id": "a/b", "gates": {"max_first_token_ms": 9}, **fields}
    with pytest.raises(InvalidInput, match="max_first_token_ms judges"):
        validate(OptimizeRequest, body)


def test_the_released_client_is_sent_no_gate_that_it_would_refuse():
    assert not {"max_first_token_ms", "min_tokens_per_second"} & {*Gates().model_dump()}


def test_a_gate_with_nothing_to_judge_is_skipped_and_fails_nothing():
    results = judge(Gates(min_fused_share=1, max_regression=0), report(graphs=attention(0, 0)))
    assert ([r.verdict for r in results], verdict_of(results)) == (["skipped"] * 2, "passed")


@pytest.mark.parametrize(
    "gates",
    [
        {"min_speedup": 0},
        {"min_speedup": float("nan")},
        {"min_speedup": True},
        {"max_latency_ms": float("inf")},
        {"max_size_bytes": 1.5},
        {"min_fused_share": 90},
        {"max_regression": -0.1},
        {"max_size_bytes": 1, "workload": "one"},
        {"min_speedup": 1, "workload": "two"},
    ],
)
def test_a_gate_that_makes_no_sense_is_refused_at_once(gates):
    body = {"model_id": "a/b", "workloads": [{"name": "one", "lengths": [1]}], "gates": gates}
    with pytest.raises(InvalidInput, match="gates"):
        validate(OptimizeRequest, body)


@pytest.fixture
def run(home):
    hire(home, "another", gpu="any")

    def run(commit, ms=5, request=None, trigger=None, **facts):
        fields = {"model_id": "a/b", "gates": {"max_regression": 0.1}} | (request or {})
        [job] = home.jobs.submit_all([Submission(OptimizeRequest(**fields), trigger)]).jobs
        measured = report(commit=commit, benchmark=benchmark(single=(ms, 0.01)), **facts)
        begin_attempt(home.engine, job.id, "worker").succeed(measured, "key")
        return home.jobs.get(job.id)

    return run


def test_the_baseline_is_the_latest_comparable_job_that_passed_for_another_commit(run):
    assert run("1").gates[0].verdict == "skipped"
    spelled_otherwise = {"model_id": "A/B", "task": "fill-mask", "passes": {"skip": []}}
    baseline = run("2", request=spelled_otherwise | {"gates": None}, memory=2)
    slower = run("3", ms=8)
    assert (slower.status, slower.verdict) == ("succeeded", "failed")
    run("4", request={"model_id": "a/other"})
    run("4", request={"provider": "cuda"})
    run("4", request={"passes": {"skip": ["clean-up"]}})
    run("4", request={"workloads": [{"name": "single", "lengths": [8]}]})
    run("4", task="feature-extraction")
    run("4", cpu="another")
    run("5", ms=7, request={"gates": None})
    [result] = run("5", ms=7).gates
    assert (result.baseline_job_id, result.verdict) == (baseline.id, "failed")
    assert result.measured == pytest.approx(0.4)


def test_a_local_folder_has_the_commit_of_its_push_or_none(run, tmp_path):
    local = {"model_id": str(tmp_path)}
    first = run(None, request=local, trigger=Trigger(sender="gitlab", commit="1"))
    assert run(None, request=local).gates[0].verdict == "skipped"
    second = run(None, request=local, trigger=Trigger(sender="gitlab", commit="2"))
    assert second.gates[0].baseline_job_id == first.id


def test_uploads_of_one_telling_name_are_versions_of_one_model(run, home):
    def upload(name, content):
        model = home.jobs.uploads.add_model([(name, io.BytesIO(content))])
        return run(None, request={"model_id": model.id})

    first = upload("ranker.onnx", b"1")
    upload("other-ranker.onnx", b"2")
    assert upload("ranker.onnx", b"3").gates[0].baseline_job_id == first.id
    upload("model.onnx", b"4")
    assert upload("model.onnx", b"5").gates[0].verdict == "skipped"


@pytest.mark.parametrize("field", [{"subfolder": "small"}, {"onnx_file": "model_q4.onnx"}])
def test_another_part_of_the_repository_is_another_model(run, field):
    first = run("1", request=field)
    assert run("2").gates[0].verdict == "skipped"
    assert run("3", request=field).gates[0].baseline_job_id == first.id
