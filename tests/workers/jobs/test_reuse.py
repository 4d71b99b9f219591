import json
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta

import pytest

from onnxkiln_workers.contract.errors import ErrorCode, ErrorInfo
from onnxkiln_workers.contract.graphs import PASS_NAMES
from onnxkiln_workers.contract.progress import Log, StageFinished, StageStarted
from onnxkiln_workers.contract.report import Base
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.jobs.deployment import open_deployment
from onnxkiln_workers.jobs.queue.attempts import MAX_ATTEMPTS, Superseded, write_off_attempts
from onnxkiln_workers.jobs.queue.heartbeats import sign_off
from onnxkiln_workers.jobs.submit.reuse import recipe_of
from tests.mock_hub import Repo
from tests.service.scripted.scripted_figures import report
from tests.workers.jobs.runs import (
    COMMIT,
    OTHER_COMMIT,
    begin,
    built,
    content,
    finish,
    hire,
    status,
    submit,
)

ERROR = ErrorInfo(code=ErrorCode.PARITY_FAILED, message="It disagrees.")


@pytest.fixture(autouse=True)
def worker(request):
    if "home" in request.fixturenames:
        hire(request.getfixturevalue("home"))


def told(home, job):
    events = [json.loads(event.body) for event in home.jobs.events_after(job.id, 0)[0]]
    assert [event["id"] for event in events] == list(range(1, len(events) + 1))
    assert all(event["job"]["id"] == job.id for event in events if "job" in event)
    return [e.get("stage") or e["job"]["status"] for e in events if e["type"] != "log"]


def test_every_field_but_those_that_only_judge_or_tell_changes_the_recipe():
    shaping = {
        "model_id": "a/c",
        "subfolder": "small",
        "onnx_file": "model_q4.onnx",
        "benchmark": False,
        "task": "text-generation",
        "precision": "int8",
        "provider": "cuda",
        "target": "onnx",
        "min_onnxruntime": "1.20",
        "logits": "last",
        "outputs": ["attentions"],
        "exporter": "traced",
        "trust_remote_code": True,
        "passes": {"skip": [PASS_NAMES[0]]},
        "workloads": [{"name": "one", "lengths": [3]}],
        "samples": "f" * 64,
        "accuracy": {"kl_divergence": 0.1},
    }
    idle = {
        "revision": "main",
        "text_column": "review",
        "gates": {"min_speedup": 2.0},
        "callback_url": "https://example.com/",
        "publish": "a/b-onnx",
        "force": True,
    }
    assert shaping.keys() | idle.keys() == OptimizeRequest.model_fields.keys()

    def recipe(**fields):
        return recipe_of(OptimizeRequest(**{"model_id": "a/b"} | fields))

    assert len({recipe(), *(recipe(**{k: v}) for k, v in shaping.items())}) == 1 + len(shaping)
    assert recipe(**idle) == recipe(passes={"only": PASS_NAMES[::-1]}) == recipe()


def test_a_reused_result_is_judged_by_the_new_jobs_own_gates(home):
    first = built(home)
    second = submit(home, gates={"min_speedup": 9.0})
    assert (second.status, second.reused_from, second.attempts) == ("succeeded", first.id, 0)
    assert (first.verdict, second.verdict, second.summary) == ("passed", "failed", first.summary)
    assert home.jobs.report(second.id) == home.jobs.report(first.id)
    assert content(home, second) == content(home, first)
    assert told(home, second) == ["queued", "succeeded"]
    assert submit(home).reused_from == first.id


def test_force_runs_again_and_its_result_is_the_one_reused_from_then_on(home):
    first = built(home)
    forced = built(home, force=True)
    assert forced.reused_from is None
    assert content(home, submit(home)) == content(home, forced) != content(home, first)
    assert [submit(home, force=True).queue_position for _ in range(2)] == [1, 2]


def test_only_a_living_worker_of_the_same_kind_vouches_for_a_result(home):
    built(home)
    sign_off(home.engine, "worker")
    for abilities, reused in [
        ({"cpu": "another"}, False),
        ({"onnxruntime": "99"}, False),
        ({"memory": 2, "gpu": "any"}, True),
    ]:
        hire(home, "next", **abilities)
        job = submit(home)
        assert job.finished == reused, abilities
        if not reused:
            home.jobs.cancel(job.id)
        sign_off(home.engine, "next")


def test_a_worker_that_comes_later_reuses_the_result_for_all_who_wait(home):
    first = built(home)
    sign_off(home.engine, "worker")
    waiting = [submit(home), submit(home)]
    hire(home)
    assert begin(home, waiting[0]) is None
    assert [content(home, job) for job in waiting] == [content(home, first)] * 2


def test_a_failure_and_a_result_whose_file_is_gone_are_not_reused(home, backend):
    begin(home, submit(home)).fail(ERROR, report(commit=COMMIT))
    built(home)
    home.artifacts.backend.remove(*backend.stored())
    again = built(home)
    assert (again.reused_from, again.attempts) == (None, 1)


def test_a_worker_that_comes_later_does_not_reuse_a_result_whose_file_is_gone(home, backend):
    built(home)
    home.artifacts.backend.remove(*backend.stored())
    sign_off(home.engine, "worker")
    job = submit(home)
    hire(home)
    assert begin(home, job) is not None


@pytest.mark.wide
def test_a_forced_result_replaces_one_from_a_machine_whose_clock_is_ahead(
    shared_backend, monkeypatch
):
    class Ahead(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + timedelta(hours=3)

    with open_deployment(shared_backend.settings()) as home:
        hire(home)
        with monkeypatch.context() as patch:
            patch.setattr("onnxkiln_workers.jobs.db.tables.datetime", Ahead)
            first = built(home)
        forced = built(home, force=True)
        assert submit(home).reused_from == forced.id
        assert first.created_at < first.started_at < first.finished_at < forced.created_at


def test_an_artifact_goes_with_the_last_job_that_has_it(home, backend):
    first, second = built(home), submit(home)
    artifact = content(home, first)
    home.jobs.delete(first.id)
    third = submit(home)
    home.jobs.delete(second.id)
    assert (content(home, third), third.reused_from) == (artifact, first.id)
    home.jobs.delete(third.id)
    assert backend.stored() == []
    assert submit(home).status == "queued"


def test_a_branch_is_reused_until_it_moves(home, hub, tmp_path):
    hub.repos["a/b"] = Repo(tmp_path, COMMIT)
    first = built(home, revision=None)
    assert {submit(home, revision=one).reused_from for one in (None, "main", COMMIT)} == {first.id}
    hub.repos["a/b"].commit = OTHER_COMMIT
    assert submit(home, revision=None).status == "queued"


def test_while_the_hub_fails_every_job_runs_and_its_result_serves_later(home, hub, tmp_path):
    hub.repos["a/b"] = Repo(tmp_path, COMMIT, status=500)
    first, second = submit(home, revision=None), submit(home, revision=None)
    assert (second.reused_from, second.queue_position) == (None, 2)
    finish(home, begin(home, first))
    hub.repos["a/b"].status = None
    assert submit(home, revision=None).reused_from == first.id


@pytest.mark.parametrize("succeeds", [True, False])
def test_a_pinned_job_never_gets_the_outcome_of_a_branch_that_moved(home, hub, tmp_path, succeeds):
    hub.repos["a/b"] = Repo(tmp_path, COMMIT)
    first, alike, pinned = submit(home, revision=None), submit(home, revision=None), submit(home)
    attempt = begin(home, first)
    assert status(home, alike, pinned) == ["running", "running"]
    finish(home, attempt, OTHER_COMMIT) if succeeds else attempt.fail(ERROR)
    ended = "succeeded" if succeeds else "failed"
    assert status(home, first, alike, pinned) == [ended, ended, "queued"]
    attempt = begin(home, first)
    assert attempt.request.revision == COMMIT
    finish(home, attempt)
    job = home.jobs.get(pinned.id)
    assert (job.summary.commit, job.reused_from, job.attempts) == (COMMIT, None, 1)
    assert submit(home).reused_from == pinned.id


def test_an_adapter_is_reused_until_its_base_has_another_commit(home, hub, tmp_path):
    base = hub.repos["a/base"] = Repo(tmp_path, OTHER_COMMIT)
    first = submit(home)
    finish(home, begin(home, first), base=Base(model_id="a/base", commit=base.commit))
    assert submit(home).reused_from == first.id
    base.status = 500
    assert submit(home).reused_from is None
    base.status, base.commit = None, "c" * 40
    assert submit(home).reused_from is None


def test_an_adapter_is_reused_until_its_base_on_disk_changes(home, tmp_path):
    adapter, base = tmp_path / "adapter", tmp_path / "base"
    for folder in (adapter, base):
        folder.mkdir()
    (base / "weights").write_text("one")
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    first = submit(home, str(adapter))
    finish(home, begin(home, first), None, Base(model_id="base", commit=None))
    assert submit(home, str(adapter)).reused_from == first.id
    (base / "weights").write_text("two")
    assert submit(home, str(adapter)).reused_from is None


def test_a_folder_is_reused_by_its_content_unless_that_changed_during_the_run(home, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "weights").write_text("one")
    attempt = begin(home, submit(home, str(folder)))
    (folder / "weights").write_text("two")
    finish(home, attempt, commit=None)
    jobs = {}
    for text in ("one", "two"):
        (folder / "weights").write_text(text)
        jobs[text] = built(home, str(folder))
        assert jobs[text].reused_from is None
    (folder / "weights").write_text("one")
    assert submit(home, str(folder)).reused_from == jobs["one"].id


def test_a_job_that_joins_late_never_gets_what_its_folder_held_before_it_came(home, tmp_path):
    weights = tmp_path / "model" / "weights"
    weights.parent.mkdir()
    weights.write_text("one")
    first = submit(home, str(weights.parent))
    weights.write_text("another")
    attempt = begin(home, first)
    weights.write_text("one")
    late = submit(home, str(weights.parent))
    assert late.reused_from == first.id
    finish(home, attempt, commit=None)
    assert status(home, first, late) == ["succeeded", "queued"]
    again = begin(home, first)
    finish(home, again, commit=None)
    assert content(home, late) == again.id.encode()


def test_a_job_whose_path_reads_back_differently_still_ends(home, tmp_path):
    (tmp_path / "model ").mkdir()
    job = submit(home, f"{tmp_path}/model /")
    begin(home, job).fail(ERROR)
    assert status(home, job) == ["failed"]


def test_jobs_that_share_a_run_each_hear_all_of_it(home):
    first, early = submit(home), submit(home)
    other = submit(home, "a/other")
    assert [job.queue_position for job in (first, early, other, submit(home))] == [1, 1, 2, 1]
    attempt = begin(home, first)
    attempt.record(StageStarted(stage="export"))
    late = submit(home, gates={"min_speedup": 9.0})
    assert (late.status, late.stage, late.reused_from) == ("running", "export", first.id)
    attempt.record(StageFinished(stage="export", seconds=1))
    finish(home, attempt)
    for job in (first, early, late):
        assert told(home, job) == ["queued", "running", "export", "export", "succeeded"]
        assert content(home, job) == attempt.id.encode()
    assert [home.jobs.get(job.id).verdict for job in (early, late)] == ["passed", "failed"]


def test_a_run_outlasts_the_job_that_began_it(home):
    first, second = submit(home), submit(home)
    attempt = begin(home, first)
    home.jobs.cancel(first.id)
    home.jobs.delete(first.id)
    attempt.record(Log(message="It goes on."))
    finish(home, attempt)
    home.artifacts.remove_discarded()
    assert content(home, second) == attempt.id.encode()


def test_a_run_ends_with_the_last_of_its_jobs(home):
    first, second = submit(home), submit(home)
    attempt = begin(home, first)
    home.jobs.cancel(second.id)
    attempt.require_current()
    home.jobs.cancel(first.id)
    with pytest.raises(Superseded):
        attempt.require_current()
    assert submit(home).reused_from is None


def test_a_shared_run_that_loses_its_workers_fails_for_all(home):
    jobs = [submit(home), submit(home)]
    for _ in range(MAX_ATTEMPTS):
        assert status(home, *jobs) == ["queued", "queued"]
        begin(home, jobs[0])
        write_off_attempts(home.engine, "worker")
    assert [home.jobs.get(job.id).error.code for job in jobs] == ["crashed", "crashed"]


def test_identical_requests_in_one_instant_make_one_run(home):
    with ThreadPoolExecutor(8) as pool:
        jobs = list(pool.map(lambda _: submit(home), range(16)))
    [first] = [job for job in jobs if job.reused_from is None]
    attempt = begin(home, first)
    with ThreadPoolExecutor(8) as pool:  # And none falls between the run and its result.
        late = [pool.submit(submit, home) for _ in range(16)]
        finish(home, attempt)
    jobs += [future.result() for future in late]
    assert {content(home, job) for job in jobs} == {attempt.id.encode()}


def test_a_reuse_that_races_the_deletion_of_its_source_has_its_artifact_or_runs(home):
    with ThreadPoolExecutor(1) as pool:
        for number in range(8):
            first = built(home, f"a/{number}")
            second = pool.submit(submit, home, f"a/{number}")
            home.jobs.delete(first.id)
            job = second.result()
            assert job.status == "queued" or content(home, job).startswith(first.id.encode())


def test_a_forced_job_has_the_same_baseline_as_any_other(home):
    earlier = submit(home, revision=OTHER_COMMIT)
    finish(home, begin(home, earlier), OTHER_COMMIT)
    gates = {"max_regression": 0.5}
    for job in (built(home, force=True, gates=gates), submit(home, gates=gates)):
        assert (job.gates[0].verdict, job.gates[0].baseline_job_id) == ("passed", earlier.id)
