from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from onnxkiln.api.optimize import submit_once
from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.jobs.db.listing import JobFilter
from onnxkiln_workers.jobs.submit.submission import Submission
from onnxkiln_workers.samples import load
from tests.workers.jobs.runs import begin, built, hire, submit


def limited(home, **settings):
    return replace(
        home, jobs=replace(home.jobs, settings=home.settings.model_copy(update=settings))
    )


def code_of(call, *arguments, **fields):
    try:
        call(*arguments, **fields)
    except KilnError as error:
        return error.code
    return None


def stored(home):
    return home.jobs.page(JobFilter(limit=99)).jobs


def test_a_key_sent_many_times_at_once_starts_one_job_and_is_never_refused(home):
    home = limited(home, max_queued_jobs=1)
    body = {"model_id": "a/b", "force": True}
    with ThreadPoolExecutor(8) as pool:
        receipts = list(pool.map(lambda _: submit_once(home.jobs, body, "key\0"), range(16)))
    assert [receipt.repeated for receipt in receipts].count(False) == 1
    assert {receipt.jobs[0].id for receipt in receipts} == {job.id for job in stored(home)}


def test_a_key_with_another_body_never_answers_with_the_wrong_job(home):
    names = ["a/b", "a/c", "a/b", "a/c"]
    jobs = [submit_once(home.jobs, {"model_id": name}, "key").jobs[0] for name in names]
    assert [job.request.model_id for job in jobs] == names
    assert len(stored(home)) == 2


def test_a_full_queue_takes_no_more_however_many_ask_at_once(home):
    hire(home)
    built(home, "a/built")
    home = limited(home, max_queued_jobs=3)
    with ThreadPoolExecutor(8) as pool:
        codes = list(pool.map(lambda n: code_of(submit, home, f"a/{n}"), range(8)))
    assert (codes.count(None), codes.count("queue_full")) == (3, 5)
    assert submit(home, "a/built").status == "succeeded"

    running = stored(home)[1]
    begin(home, running)
    two = [Submission(OptimizeRequest(model_id=name)) for name in ("a/x", "a/y")]
    assert (code_of(home.jobs.submit_all, two, "key"), len(stored(home))) == ("queue_full", 5)
    same = running.request.model_id
    assert [code_of(submit, home, same) for _ in range(2)] == [None, "queue_full"]


def test_cuda_is_refused_until_a_worker_has_it(home):
    hire(home)
    assert (code_of(submit, home, provider="cuda"), stored(home)) == ("provider_unavailable", [])
    hire(home, "second", gpu="any")
    assert submit(home, provider="cuda").status == "queued"


def test_texts_in_a_request_become_the_same_upload_as_a_file_of_them(home, backend, tmp_path):
    texts = [f"Sentence number {number}." for number in range(500)]
    job = submit(home, samples=texts)
    upload = home.jobs.uploads.add([("mine.txt", "\r\n".join(texts).encode("utf-16"))])
    assert (job.request.samples, upload.kind, upload.count) == (upload.id, "text", 500)
    assert submit(home, samples=upload.id).reused_from == job.id
    assert submit(home, samples=texts[1:]).reused_from is None
    assert len(backend.stored()) == 2
    fetched = load(home.jobs.uploads.fetch(upload.id, tmp_path / "samples.zip"))
    assert [text for (text,) in fetched.texts] == texts


def test_an_upload_sent_many_times_is_stored_once_and_again_if_its_file_is_lost(home, backend):
    def send(_=None):
        return home.jobs.uploads.add([("a.txt", b"one\ntwo\n")]).id

    with ThreadPoolExecutor(4) as pool:
        [upload_id] = set(pool.map(send, range(8)))
    home.artifacts.remove_discarded()
    [key] = backend.stored()
    home.artifacts.backend.remove(key)
    with pytest.raises(KilnError, match="POST /samples"):
        home.jobs.uploads.fetch(upload_id, home.scratch / "lost.zip")
    assert len(load(home.jobs.uploads.fetch(send(), home.scratch / "found.zip"))) == 2


def test_samples_that_find_the_disk_full_are_refused_as_such(home, monkeypatch):
    write = Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", lambda _, data: write(Path("/dev/full"), data))
    assert (code_of(submit, home, samples=["one"]), stored(home)) == ("disk_full", [])


def test_an_unknown_upload_is_refused_at_once(home):
    assert (code_of(submit, home, samples="f" * 64), stored(home)) == ("samples_not_found", [])
