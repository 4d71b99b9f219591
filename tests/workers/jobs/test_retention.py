import io
from datetime import timedelta

import pytest
import sqlalchemy as sa

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.jobs.db.database import writing
from onnxkiln_workers.jobs.db.tables import jobs, now, uploads
from onnxkiln_workers.jobs.storage.artifacts import ArtifactStorage
from onnxkiln_workers.jobs.storage.retention import enforce_retention
from tests.workers.jobs.runs import built, content, hire, submit


def backdate(home, thing, days):
    table, column = (jobs, "finished_at") if hasattr(thing, "status") else (uploads, "used_at")
    then = now() - timedelta(days=days)
    with writing(home.engine) as connection:
        connection.execute(sa.update(table).where(table.c.id == thing.id).values({column: then}))
    return thing


def enforce(home, **settings):
    enforce_retention(home.engine, home.settings.model_copy(update=settings))
    home.artifacts.remove_discarded()


def kept(home, *jobs):
    return [home.jobs.get(job.id).links.artifact is not None for job in jobs]


def upload(home, text, days):
    return backdate(home, home.jobs.uploads.add([("a.txt", text.encode())]), days)


def test_by_default_no_artifact_expires(home):
    job = backdate(home, built(home), days=9999)
    enforce(home)
    assert content(home, job)


def test_an_old_artifact_goes_and_its_job_and_report_stay(home, backend):
    hire(home)
    old, recent = backdate(home, built(home), 8), backdate(home, built(home, "a/recent"), 6)
    report = home.jobs.report(old.id)
    enforce(home, artifact_retention_days=7)
    assert (kept(home, old, recent), len(backend.stored())) == ([False, True], 1)
    job = home.jobs.get(old.id)
    assert (job.status, job.summary, home.jobs.report(old.id)) == ("succeeded", old.summary, report)
    with pytest.raises(
        KilnError, match=f"expired on {job.artifact_expired_at:%Y-%m-%d}"
    ) as refusal:
        home.jobs.artifact(old.id)
    assert refusal.value.code == "artifact_expired"
    assert submit(home).status == "queued"


def test_reuse_renews_an_artifact_for_all_its_jobs(home):
    hire(home)
    first, second = backdate(home, built(home), 8), submit(home)
    enforce(home, artifact_retention_days=7)
    assert kept(home, first, second) == [True, True]
    backdate(home, second, 8)
    enforce(home, artifact_retention_days=7)
    assert kept(home, first, second) == [False, False]


def test_past_the_size_the_least_recently_used_go_but_never_the_latest(home):
    hire(home)
    made = [backdate(home, built(home, f"a/{days}"), days) for days in (4, 3, 2, 1)]
    submit(home, "a/4")
    for room, expected in [
        (4000, [True, True, True, True]),
        (2500, [True, False, False, True]),
        (1, [True, False, False, False]),
    ]:
        enforce(home, artifact_retention_bytes=room)
        assert kept(home, *made) == expected


def test_an_upload_goes_when_it_is_old_and_no_job_needs_it(home, backend):
    unused, recent = upload(home, "unused", 31), upload(home, "recent", 29)
    needed = [upload(home, text, 0) for text in ("queued", "built")]
    waiting, _ = submit(home, samples=needed[0].id), built(home, samples=needed[1].id)
    for one in needed:
        backdate(home, one, 31)
    enforce(home)
    assert [home.jobs.uploads.get(one.id) for one in (recent, *needed)] == [recent, *needed]
    with pytest.raises(KilnError, match="expired"):
        submit(home, samples=unused.id)
    assert len(backend.stored()) == 4

    home.jobs.cancel(waiting.id)
    fresh = upload(home, "fresh", 0)
    enforce(home, artifact_retention_bytes=1)
    assert [home.jobs.uploads.get(one.id) for one in (fresh, needed[1])] == [fresh, needed[1]]
    assert len(backend.stored()) == 3


@pytest.mark.parametrize(("end", "days"), [(SystemExit, 1e-12), (OSError, 30)])
def test_an_upload_that_was_stored_and_never_recorded_goes(home, backend, monkeypatch, end, days):
    put = ArtifactStorage.put

    def put_and_end(*arguments):
        put(*arguments)
        raise end

    monkeypatch.setattr(ArtifactStorage, "put", put_and_end)
    with pytest.raises(end):
        upload(home, "text", 0)
    assert len(backend.stored()) == 1
    enforce(home, upload_retention_days=days)
    assert (backend.stored(), backend.sql("SELECT id FROM uploads")) == ([], [])


def test_an_uploaded_model_expires_unless_a_job_waits_for_it(home, backend):
    add = home.jobs.uploads.add_model
    needed, unused = (add([(name, io.BytesIO(b"graph"))]) for name in ("a.onnx", "b.onnx"))
    submit(home, needed.id, revision=None)
    for model in (needed, unused):
        backdate(home, model, days=31)
    enforce(home)
    assert (home.jobs.uploads.get_model(needed.id), len(backend.stored())) == (needed, 1)
    with pytest.raises(KilnError, match="may have expired"):
        submit(home, unused.id, revision=None)
