"""A service's pushes: who gets one, in which order, and what becomes of one that fails."""

import threading
from dataclasses import replace
from datetime import timedelta

import pytest
import sqlalchemy as sa

from onnxkiln_workers.contract.errors import ErrorCode, ErrorInfo, KilnError
from onnxkiln_workers.contract.job import Trigger
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.jobs.db import tables
from onnxkiln_workers.jobs.deployment import open_deployment
from onnxkiln_workers.jobs.notify.outbox import BACK_OFF_SECONDS
from onnxkiln_workers.jobs.publish import publisher, pushes
from onnxkiln_workers.jobs.publish.__main__ import carry_out
from onnxkiln_workers.jobs.publish.admission import check_publishing
from onnxkiln_workers.jobs.publish.orders import PushResult
from onnxkiln_workers.jobs.publish.own_commits import why_ignored
from onnxkiln_workers.jobs.storage.artifacts import artifact_key, pack
from onnxkiln_workers.jobs.storage.retention import enforce_retention
from onnxkiln_workers.jobs.submit.submission import Submission
from tests.workers.jobs.publish.artifacts import FILES, TOKEN, open_accounts, write_artifact
from tests.workers.jobs.runs import COMMIT, OTHER_COMMIT, begin, built, hire, submit

NAME = "acme/b-onnx"
RUN_APART = publisher._run_apart
on_one_backend = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)


@pytest.fixture
def git(hub, monkeypatch):
    """A push's work is done in the test's process, which saves starting one for each."""
    monkeypatch.setattr(publisher, "_run_apart", lambda order, *_: carry_out(order))
    return open_accounts(hub, monkeypatch)


@pytest.fixture
def home(backend, git):
    settings = backend.settings(publish_token=TOKEN, publish_repositories="Acme/*-onnx,acme/b")
    with open_deployment(settings) as home:
        hire(home)
        yield home


def build(home, job):
    """The artifact's graph is its source's commit."""
    attempt, request = begin(home, job), job.request
    folder, files = home.scratch / "made", FILES | {"model.onnx": request.revision.encode()}
    report = write_artifact(folder, files, request.model_id, request.revision)
    pack(folder, archive := home.scratch / "made.zip", lambda: None)
    home.artifacts.put(artifact_key(attempt.id), archive)
    attempt.succeed(report, artifact_key(attempt.id))
    return job


def passed(home, **fields):
    return build(home, submit(home, **{"publish": NAME} | fields))


def push_all(home):
    while publisher.push_next(home, threading.Event()):
        pass


def let_time_pass(home, column="due_at"):
    with home.engine.begin() as connection:
        is_set = tables.pushes.c[column].is_not(None)
        past = tables.now() - timedelta(seconds=1)
        connection.execute(sa.update(tables.pushes).where(is_set).values({column: past}))


def shown(home, job):
    return home.jobs.get(job.id).publication


def states(home, *jobs):
    return [shown(home, job).status for job in jobs]


def graph(git, name=NAME):
    return git.repos[name].files["model.onnx"].decode()


def test_shared_and_reused_results_go_where_each_job_says_if_it_passes(home, git):
    first, second = submit(home), submit(home, publish="acme/second-onnx")
    strict = submit(home, publish="acme/strict-onnx", gates={"min_speedup": 9.0})
    home.jobs.cancel((cancelled := submit(home, publish="acme/cancelled-onnx")).id)
    assert (first.publication, second.publication.status) == (None, "waiting")
    build(home, first)
    reused = submit(home, publish="ACME/reused-onnx")
    failed = submit(home, "a/c", publish="acme/failed-onnx")
    begin(home, failed).fail(ErrorInfo(code=ErrorCode.PARITY_FAILED, message="It disagrees."))
    assert (reused.reused_from, reused.publication.status) == (first.id, "pending")
    push_all(home)
    assert states(home, second, reused) == ["published"] * 2
    assert states(home, strict, cancelled, failed) == ["skipped"] * 3
    assert [graph(git, name) for name in git.repos] == [COMMIT] * 2
    assert shown(home, reused).commit == git.repos["acme/reused-onnx"].head
    assert list(home.scratch.glob("onnxkiln-*")) == []


@on_one_backend
def test_a_repository_must_be_listed_at_submission_and_still_be_at_the_push(home, git):
    for name in ("acme/other", "other/b-onnx", "acme/b-onnx2"):
        with pytest.raises(KilnError, match="ONNXKILN_PUBLISH_REPOSITORIES") as caught:
            submit(home, publish=name)
        assert caught.value.code == "publish_not_allowed"
    job = passed(home)
    for change in ({"publish_repositories": ("acme/b",)}, {"publish_token": None}):
        push_all(replace(home, settings=home.settings.model_copy(update=change)))
        assert "ONNXKILN_PUBLISH_" in shown(home, job).error
        let_time_pass(home)
    assert (shown(home, job).attempts, git.repos) == (2, {})


def test_a_failed_push_waits_keeps_its_artifact_and_is_tried_again(home, git):
    git.faults["commit"] = [(503, {"Retry-After": 600})]
    job = passed(home)
    push_all(home)
    waiting = shown(home, job)
    assert (waiting.status, waiting.error) == ("pending", "The Hub answered 503.")
    assert waiting.next_attempt_at - waiting.last_attempt_at == timedelta(seconds=600)
    built(home, "a/later")
    limits = [{"artifact_retention_bytes": 1}, {"artifact_retention_days": 1e-9}]
    for limit in limits:
        enforce_retention(home.engine, Settings(**limit))
    let_time_pass(home)
    push_all(home)
    done = shown(home, job)
    assert (done.status, done.attempts, done.error, graph(git)) == ("published", 2, None, COMMIT)
    enforce_retention(home.engine, Settings(**limits[1]))
    assert home.jobs.get(job.id).artifact_expired_at


def test_a_push_that_is_given_up_keeps_its_artifact_until_there_is_a_later_one(home, git):
    git.faults["create"] = [500] * (len(BACK_OFF_SECONDS) + 1)
    job = passed(home)
    while git.faults["create"]:
        assert states(home, job) == ["pending"]
        push_all(home), let_time_pass(home)
    enforce_retention(home.engine, short := Settings(artifact_retention_days=1e-9))
    assert states(home, job) == ["failed"] and home.jobs.get(job.id).links.artifact
    git.repo(NAME, {"model.onnx": b"mine"})
    later = passed(home, revision=OTHER_COMMIT)
    push_all(home), enforce_retention(home.engine, short)
    assert (states(home, later), shown(home, later).attempts) == (["failed"], 1)
    assert [bool(home.jobs.get(one.id).links.artifact) for one in (job, later)] == [False, True]


@pytest.mark.parametrize("fault", [None, "lose"])
def test_an_older_jobs_late_push_never_follows_a_newer_ones(home, git, fault):
    git.faults["commit"] = [503, fault]
    retried, slow = passed(home), submit(home, publish=NAME, revision="c" * 40)
    push_all(home)
    newer = passed(home, revision=OTHER_COMMIT, publish=NAME.upper())
    push_all(home)
    home.jobs.delete(newer.id)
    build(home, slow), let_time_pass(home), push_all(home)
    assert states(home, retried, slow) == ["superseded"] * 2
    assert (graph(git), len(git.repos[NAME].commits)) == (OTHER_COMMIT, 2)


@on_one_backend
def test_between_webhooks_the_sources_history_decides(home, git):
    source = git.repo("a/b")
    first, second, third = (source.add({"n": bytes([n])}) for n in range(3))

    def hooked(commit):
        request = OptimizeRequest(model_id="a/b", revision=commit, publish=NAME)
        trigger = Trigger(sender="huggingface", ref="refs/heads/main", commit=commit)
        return home.jobs.submit_all([Submission(request, trigger)]).jobs[0]

    jobs = [hooked(commit) for commit in (third, second, first)]  # They arrive in reverse.
    for job in (jobs[1], jobs[0], jobs[2]):
        build(home, job), push_all(home)
    assert (states(home, *jobs), graph(git)) == (["published", "published", "superseded"], third)
    del source.commits[-1]  # A forced push takes the branch back.
    hooked(second), push_all(home)
    assert graph(git) == second
    submit(home, revision=first, publish=NAME), push_all(home)  # So may anyone, by asking.
    assert graph(git) == first


def test_a_repository_has_one_push_at_a_time_and_a_lost_claim_settles_nothing(home, git):
    first, second = passed(home), passed(home, revision=OTHER_COMMIT)
    elsewhere = submit(home, publish="acme/other-onnx")
    lost = pushes.claim_due(home.engine)
    push_all(home)
    assert states(home, first, second, elsewhere) == ["pending", "pending", "published"]
    assert pushes.renew(home.engine, lost)
    let_time_pass(home, "claimed_until")
    assert not pushes.renew(home.engine, lost)
    push_all(home)
    pushes.settle(home.engine, lost, PushResult(error="It woke up."))
    assert (states(home, first, second), graph(git)) == (["published"] * 2, OTHER_COMMIT)


@on_one_backend
@pytest.mark.parametrize(
    "cause", ["stop", pytest.param("delete", marks=pytest.mark.wide), "time limit"]
)
def test_a_push_that_hangs_is_ended(home, git, monkeypatch, cause):
    monkeypatch.setattr(publisher, "_run_apart", RUN_APART)
    monkeypatch.setattr(publisher, "_RENEW_SECONDS", 0.1)
    job, stopping, over = passed(home), threading.Event(), threading.Event()
    causes = {"stop": stopping.set, "delete": lambda: home.jobs.delete(job.id)}
    git.faults["create"] = [lambda: (causes.get(cause, int)(), over.wait(60))]
    limit = {"job_timeout_seconds": 60 if cause in causes else 0.5}
    publisher.push_next(replace(home, settings=home.settings.model_copy(update=limit)), stopping)
    assert (git.repos, list(home.scratch.glob("onnxkiln-*"))) == ({}, [])
    over.set()
    if cause == "time limit":
        assert "ran past 0.5 seconds" in shown(home, job).error
    elif cause == "stop":
        assert shown(home, job).attempts == 0
    assert bool(pushes.claim_due(home.engine)) == (cause == "stop")


def test_our_commits_are_known_before_their_push_has_ended_and_others_are_not(home, git):
    source, heard = git.repo("acme/b"), []
    git.on_commit = lambda *news: heard.append(why_ignored(home, *news))
    passed(home, model_id="acme/b", publish="acme/b"), passed(home), push_all(home)
    assert ["onnxkiln made this commit" in reason for reason in heard] == [True] * 3

    before, ours = (commit.id for commit in source.commits)
    assert why_ignored(home, "acme/b", ours, source.add({"model.safetensors": b"new"})) is None
    copy = git.repos[NAME]
    assert "holds an artifact of a/b" in why_ignored(home, NAME, copy.head, copy.add({"n": b"1"}))

    git.faults["resolve"] = [503] * 3
    assert why_ignored(home, "acme/b", before, ours)
    assert why_ignored(home, "acme/b", ours, source.head) is None
    submit(home, "acme/b", publish="acme/b"), pushes.claim_due(home.engine)
    with pytest.raises(KilnError, match="Deliver the webhook again"):
        why_ignored(home, "acme/b", ours, source.head)


def test_the_write_token_may_not_be_one_that_the_pipeline_reads(monkeypatch):
    settings = Settings(publish_token=TOKEN, publish_repositories=NAME)
    check_publishing(settings)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with pytest.raises(KilnError, match="also HF_TOKEN"):
        check_publishing(settings)
