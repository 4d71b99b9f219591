"""The database, the storage or the disk fails under a running job."""

from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import psutil
import pytest

from tests.relay import relay_to
from tests.service.processes import (
    PATIENCE_SECONDS,
    SCRIPTED,
    assert_problem,
    assert_published_once,
    eventually,
    serving,
    working,
)

pytestmark = pytest.mark.wide


@pytest.fixture
def faulty(backend):
    """The backend, with ways to take its database and its storage away."""
    if backend.servers is None:

        @contextmanager
        def without_folder():
            folder = backend.home / "artifacts"
            aside = folder.rename(backend.home / "aside")
            yield
            aside.rename(folder)

        yield SimpleNamespace(backend=backend, no_database=no_room, no_storage=without_folder)
        return
    with (
        relay_to(backend.servers.database_port) as database,
        relay_to(backend.servers.storage_port) as storage,
    ):
        yield SimpleNamespace(
            backend=backend.through(database_port=database.port, storage_port=storage.port),
            no_database=lambda *_: database.cut(),
            no_storage=storage.cut,
        )


@contextmanager
def no_room(*pids):
    """As on a full disk, SQLite cannot add to its journal. The small files of a test still fit."""
    with ExitStack() as stack:
        for process in map(psutil.Process, pids):
            before = process.rlimit(psutil.RLIMIT_FSIZE)
            process.rlimit(psutil.RLIMIT_FSIZE, (128 << 10, before[1]))
            stack.enter_context(suppress(psutil.NoSuchProcess))
            stack.callback(process.rlimit, psutil.RLIMIT_FSIZE, before)
        yield


def test_a_job_works_on_without_the_database_and_ends_when_it_is_back(tmp_path, backend, faulty):
    with (
        serving(tmp_path, "--workers=0", **faulty.backend.variables) as service,
        working(faulty.backend) as worker,
    ):
        job_id = service.submit("test/holds")
        held = service.held(job_id)
        with faulty.no_database(service.process.pid, worker.process.pid):
            refused = service.http.post("/optimize", json={"model_id": "test/works"})
            assert_problem(refused, 503, "unavailable")
            if backend.servers:
                assert_problem(service.http.get("/readyz"), 503, "unavailable")
            assert service.http.get("/healthz").is_success
            held.release()
            worker.says("Waiting: the database failed")
        assert assert_published_once(service, job_id)["attempts"] == 1
        stages = [event["stage"] for event in service.events(job_id) if "stage" in event]
        assert stages == ["export", "export", "verify"]
        assert_published_once(service, service.submit("test/works"))
        assert len(backend.stored()) == 2
    if backend.servers:
        assert (
            backend.servers.password[-24:] not in service.log.read_text() + worker.log.read_text()
        )


def test_a_job_waits_for_the_storage_and_a_deletion_is_made_up_for(tmp_path, backend, faulty):
    with serving(tmp_path, **faulty.backend.variables, **SCRIPTED) as service:
        old = assert_published_once(service, service.submit("test/works"))
        with faulty.no_storage():
            assert_problem(service.http.get("/readyz"), 503, "unavailable")
            assert_problem(service.http.get(old["links"]["artifact"]), 503, "unavailable")
            assert service.http.delete(old["links"]["self"]).status_code == 204
            job_id = service.submit("test/large")
            eventually(lambda: "Waiting: the storage failed" in service.log.read_text())
        assert assert_published_once(service, job_id)["attempts"] == 1
        assert service.http.get("/readyz").is_success
        eventually(lambda: len(backend.stored()) == 1)


def test_a_storage_that_stays_away_fails_the_job_by_name(tmp_path, faulty):
    limit = {"ONNXKILN_JOB_TIMEOUT_SECONDS": 20}
    with serving(tmp_path, **faulty.backend.variables, **limit, **SCRIPTED) as service:
        with faulty.no_storage():
            error = service.ended(service.submit("test/works"))["error"]
        assert error["code"] == "unavailable"
        assert "storage" in error["message"] or "folder of artifacts" in error["message"]
        assert service.stored("scratch") == []


def test_a_full_disk_fails_the_job_and_the_next_one_runs(tmp_path, backend):
    with serving(tmp_path, **backend.variables, **SCRIPTED) as service:
        in_the_child, in_packing = map(service.submit, ["test/fills-the-disk", "test/holds"])
        held = service.held(in_packing)
        (scratch,) = service.stored("scratch")
        (scratch / "artifact.zip").symlink_to("/dev/full")
        held.release()
        for job_id in (in_the_child, in_packing):
            assert service.ended(job_id)["error"]["code"] == "disk_full"
        assert service.stored("scratch") == backend.stored() == []
        assert_published_once(service, service.submit("test/works"))


def test_a_worker_stops_when_told_to_while_the_database_is_away(tmp_path, backend, faulty):
    with serving(tmp_path, "--workers=0", **backend.variables) as service:
        job_id = service.submit("test/holds")
        with working(faulty.backend) as worker:
            held = service.held(job_id)
            with faulty.no_database(worker.process.pid):
                worker.process.terminate()
                held.wait_until_gone()
                assert worker.process.wait(PATIENCE_SECONDS) == 0
        assert worker.scratch() == []


def test_workers_that_all_lost_the_database_do_not_take_each_other_for_dead(
    tmp_path, shared_backend
):
    backend = shared_backend
    with (
        relay_to(backend.servers.database_port) as database,
        serving(tmp_path, "--workers=0", **backend.variables) as service,
        working(backend.through(database_port=database.port), "busy"),
    ):
        job_id = service.submit("test/holds")
        held = service.held(job_id)
        with ExitStack() as later, database.cut():
            # As after an hour's outage, when another worker is the first to be back.
            backend.sql("UPDATE workers SET heartbeat_at = heartbeat_at - interval '1 hour'")
            later.enter_context(working(backend, "first-back"))
            assert_published_once(service, service.submit("test/works"))
            assert service.job(job_id)["attempts"] == 1
        held.release()
        assert assert_published_once(service, job_id)["attempts"] == 1
