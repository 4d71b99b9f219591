"""The instants between two writes, which a killed process cannot be aimed at."""

import pytest

from onnxkiln_workers.contract.errors import ErrorCode, ErrorInfo
from onnxkiln_workers.contract.progress import Log
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.jobs.db.listing import JobFilter
from onnxkiln_workers.jobs.queue.attempts import MAX_ATTEMPTS, Superseded, begin_attempt
from onnxkiln_workers.jobs.queue.dbos_queue import Queue
from onnxkiln_workers.jobs.storage.artifacts import artifact_key
from onnxkiln_workers.jobs.storage.scratch import SCRATCH_PREFIX, claimed_folder
from onnxkiln_workers.jobs.worker.loop import reconcile

REQUEST = OptimizeRequest(model_id="a/b")


def test_only_the_latest_attempt_may_write(home):
    job = home.jobs.submit(REQUEST)
    old, new = (begin_attempt(home.engine, job.id, worker) for worker in ("one", "two"))
    error = ErrorInfo(code=ErrorCode.CRASHED, message="It broke.")
    for write in (lambda: old.record(Log(message="late")), lambda: old.fail(error), old.hand_back):
        with pytest.raises(Superseded):
            write()
    new.fail(error)
    assert (home.jobs.get(job.id).status, home.jobs.get(job.id).attempts) == ("failed", 2)
    assert begin_attempt(home.engine, job.id, "three") is None


def test_an_artifact_stored_by_a_worker_that_died_before_publishing_is_removed(
    home, backend, tmp_path
):
    job = home.jobs.submit(REQUEST)
    attempt = begin_attempt(home.engine, job.id, "dies")
    (tmp_path / "packed.zip").touch()
    home.artifacts.put(artifact_key(attempt.id), tmp_path / "packed.zip")
    reconcile(home)
    assert len(backend.stored()) == 1
    begin_attempt(home.engine, job.id, "takes over")
    reconcile(home)
    assert backend.stored() == []


def test_a_job_that_could_not_be_queued_is_not_stored(home, monkeypatch):
    monkeypatch.setattr(Queue, "enqueue", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        home.jobs.submit(REQUEST)
    assert home.jobs.page(JobFilter()).jobs == []


def test_only_abandoned_scratch_folders_are_swept(home):
    for name in (f"{SCRATCH_PREFIX}abandoned", "the-user's"):
        (home.scratch / name).mkdir()
    with claimed_folder(home.scratch / f"{SCRATCH_PREFIX}in-use") as in_use:
        reconcile(home)
        assert set(home.scratch.iterdir()) == {in_use, home.scratch / "the-user's"}


def test_a_run_is_retried_until_its_attempts_are_used_up(home):
    job = home.jobs.submit(REQUEST)
    error = ErrorInfo(code=ErrorCode.OUT_OF_MEMORY, message="It was killed.")
    for _ in range(MAX_ATTEMPTS):
        assert home.jobs.get(job.id).status == "queued"
        begin_attempt(home.engine, job.id, "worker").retry(error)
    assert home.jobs.get(job.id).error == error
