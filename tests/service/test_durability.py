"""Real processes are stopped and stalled; every accepted job still ends, and leaves nothing."""

import signal
import time
from contextlib import ExitStack

import psutil
import pytest

from tests.service.processes import (
    SCRIPTED,
    assert_published_once,
    eventually,
    gone,
    running,
    serving,
    working,
)

CANCEL_SECONDS = 5


def test_a_clean_stop_hands_the_job_back_in_its_place_and_costs_no_attempt(tmp_path, backend):
    with serving(tmp_path, **backend.variables, **SCRIPTED) as service:
        done = service.ended(service.submit("test/works"))
        first, second = service.submit("test/holds"), service.submit("test/works")
        held = service.held(first)
        stream = service.events(first)  # An open stream must not keep the server up.
        next(stream)
        service.process.send_signal(signal.SIGINT)
        assert service.process.wait(120) == 0
        assert gone(held.parent) and gone(held.child)
        assert service.stored("scratch") == service.stored("workers") == []
        assert "Traceback" not in service.log.read_text()

    with serving(tmp_path, **backend.variables, **SCRIPTED) as service:
        assert service.job(done["id"]) == done
        assert service.http.get(done["links"]["artifact"]).is_success
        held = service.held(first, nth=2)
        held.parent.terminate()
        held.wait_until_gone()
        service.held(first, nth=3).release()
        assert assert_published_once(service, first)["attempts"] == 1
        assert service.ended(second)["started_at"] >= service.job(first)["finished_at"]


def test_jobs_outlive_kill_9_of_the_server_and_its_worker(tmp_path, backend):
    with serving(tmp_path, **backend.variables, **SCRIPTED) as service:
        first, second = service.submit("test/holds"), service.submit("test/works")
        held = service.held(first)
        held.parent.suspend()  # Or it would hand the job back on seeing the server go.
        service.process.kill()
        held.parent.kill()
        held.wait_until_gone()
        eventually(lambda: service.stored("scratch") == [])

    with serving(tmp_path, **backend.variables, **SCRIPTED) as service:
        service.held(first, nth=2).release()
        assert assert_published_once(service, first)["attempts"] == 2
        assert_published_once(service, second)
        assert (len(backend.stored()), service.stored("scratch")) == (2, [])

        (worker,) = psutil.Process(service.process.pid).children()
        service.process.kill()
        eventually(lambda: gone(worker))


def test_a_separate_worker_stops_a_job_that_is_cancelled_or_past_a_limit(tmp_path, backend):
    with serving(tmp_path, "--workers=0", **backend.variables) as service:
        slow = service.submit("test/holds")
        assert psutil.Process(service.process.pid).children() == []
        assert service.http.get("/readyz").json() == {"status": "ok", "workers": 0}
        with working(backend, ONNXKILN_JOB_TIMEOUT_SECONDS=2) as worker:
            assert service.ended(slow)["error"]["code"] == "timed_out"
            assert psutil.Process(worker.process.pid).children() == worker.scratch() == []
        assert worker.process.returncode == 0

        with working(backend, ONNXKILN_JOB_MEMORY_BYTES="300MB") as worker:
            error = service.ended(service.submit("test/eats-memory"))["error"]
            assert error["code"] == "out_of_memory"
            assert "limit of 300 MB" in error["message"]

            held = service.held(unwanted := service.submit("test/holds"))
            assert service.http.post(f"/jobs/{unwanted}/cancel").is_success
            asked = time.monotonic()
            held.wait_until_gone()
            assert time.monotonic() - asked < CANCEL_SECONDS

            assert_published_once(service, service.submit("test/works"))
            assert (len(backend.stored()), worker.scratch()) == (1, [])


@pytest.mark.parametrize("victim", [pytest.param("parent", marks=pytest.mark.wide), "child"])
def test_a_job_that_is_killed_every_time_fails_and_the_queue_moves_on(tmp_path, backend, victim):
    with serving(tmp_path, **backend.variables, **SCRIPTED) as service:
        deadly, innocent = service.submit("test/holds"), service.submit("test/works")
        for nth in (1, 2, 3):
            held = service.held(deadly, nth)
            getattr(held, victim).kill()
            held.wait_until_gone()
        job = service.ended(deadly)
        assert (job["error"]["code"], job["attempts"]) == ("crashed", 3)
        assert "memory" in job["error"]["message"]
        assert_published_once(service, innocent)
        eventually(lambda: service.stored("scratch") == [])


@pytest.mark.wide
def test_a_stalled_worker_that_wakes_publishes_nothing_and_works_on(tmp_path, backend):
    with (
        serving(tmp_path, "--workers=0", **backend.variables) as service,
        working(backend, "stalls") as first,
    ):
        job_id = service.submit("test/holds-at-the-end")
        stalled = service.held(job_id)
        # At the worst moment: its artifact is stored, and it is about to publish it. On
        # PostgreSQL it then gets the job's lock, and stalls with that.
        with backend.jobs_locked():
            stalled.release()
            (unpublished,) = eventually(backend.stored)
            eventually(lambda: first.scratch() == [])
            if backend.servers:
                waiting = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'transactionid'"
                eventually(lambda: backend.sql(f"{waiting} AND datname = current_database()"))
            stalled.parent.suspend()
        try:
            with working(backend, "takes-over"):
                service.held(job_id, nth=2).release()
                job = assert_published_once(service, job_id)
        finally:
            stalled.parent.resume()
        assert service.ended(service.submit("test/disagrees"))["status"] == "failed"
        assert assert_published_once(service, job_id) == job
        assert (len(backend.stored()), first.scratch()) == (1, [])
        assert unpublished not in backend.stored()


@pytest.mark.wide
def test_a_stalled_worker_that_wakes_leaves_the_job_to_the_one_that_runs_it(tmp_path, backend):
    with (
        serving(tmp_path, "--workers=0", **backend.variables) as service,
        working(backend, "stalls") as first,
    ):
        job_id = service.submit("test/holds")
        stalled = service.held(job_id)
        with backend.jobs_locked():  # On SQLite, a stall within a write would stop all others.
            stalled.parent.suspend()
        with ExitStack() as stack:
            try:
                stack.enter_context(working(backend, "takes-over"))
                held = service.held(job_id, nth=2)
            finally:
                stalled.parent.resume()
            stalled.wait_until_gone()
            first.says("its work is dropped")
            assert service.ended(service.submit("test/works"))["status"] == "succeeded"
            held.release()
            assert assert_published_once(service, job_id)["attempts"] == 2


@pytest.mark.wide
def test_two_workers_run_two_jobs_at_once(tmp_path):
    with serving(tmp_path, "--workers=2", **SCRIPTED) as service:
        jobs = [service.submit("test/holds") for _ in range(2)]
        both = [service.held(job_id) for job_id in jobs]
        assert both[0].parent != both[1].parent
        for held in both:
            held.release()
        assert [service.ended(job_id)["attempts"] for job_id in jobs] == [1, 1]


@pytest.mark.wide
def test_processes_that_start_together_on_a_new_database_all_come_up(tmp_path, backend):
    logs = [tmp_path / f"{number}.log" for number in range(3)]
    with ExitStack() as stack:
        for log in logs:
            stack.enter_context(running("worker", log=log, **backend.machine(log.stem), **SCRIPTED))
        eventually(lambda: all(log.read_text().endswith("\n") for log in logs))
        assert ["is ready" in log.read_text() for log in logs] == [True] * 3
