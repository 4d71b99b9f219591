"""Real processes are stopped and killed; every accepted job still ends, and leaves nothing."""

import signal
import sqlite3
from contextlib import ExitStack, closing

import psutil
import pytest

from tests.service.processes import SCRIPTED, eventually, gone, running, serving


def worker_of(service, name):
    log = service.log.with_name(f"{name}.log")
    return running("worker", log=log, ONNXKILN_HOME=service.home, **SCRIPTED)


def test_a_clean_stop_hands_the_job_back_in_its_place_and_costs_no_attempt(tmp_path):
    with serving(tmp_path, **SCRIPTED) as service:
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

    with serving(tmp_path, **SCRIPTED) as service:
        assert service.job(done["id"]) == done
        assert service.http.get(done["links"]["artifact"]).is_success
        service.held(first, nth=2).release()
        job = service.ended(first)
        assert (job["status"], job["attempts"]) == ("succeeded", 1)
        assert service.ended(second)["status"] == "succeeded"


def test_jobs_outlive_kill_9_of_the_server_and_its_worker(tmp_path):
    with serving(tmp_path, **SCRIPTED) as service:
        first, second = service.submit("test/holds"), service.submit("test/works")
        held = service.held(first)
        held.parent.suspend()  # Or it would hand the job back on seeing the server go.
        service.process.kill()
        held.parent.kill()
        held.wait_until_gone()
        eventually(lambda: service.stored("scratch") == [])

    with serving(tmp_path, **SCRIPTED) as service:
        service.held(first, nth=2).release()
        job = service.ended(first)
        assert (job["status"], job["attempts"]) == ("succeeded", 2)
        assert service.ended(second)["status"] == "succeeded"
        assert (len(service.stored("artifacts")), service.stored("scratch")) == (2, [])

        (worker,) = psutil.Process(service.process.pid).children()
        service.process.kill()
        eventually(lambda: gone(worker))


def test_a_separate_worker_runs_what_the_api_queued_and_stops_a_job_past_its_time(tmp_path):
    with serving(tmp_path, "--workers=0") as service:
        slow = service.submit("test/holds")
        assert psutil.Process(service.process.pid).children() == []
        assert service.http.get("/readyz").json() == {"status": "ok", "workers": 0}
        limited = {"ONNXKILN_HOME": service.home, "ONNXKILN_JOB_TIMEOUT_SECONDS": 2, **SCRIPTED}
        with running("worker", log=tmp_path / "limited.log", **limited) as worker:
            assert service.ended(slow)["error"]["code"] == "timed_out"
            assert psutil.Process(worker.pid).children() == service.stored("scratch") == []
        assert worker.returncode == 0

        with worker_of(service, "worker"):
            job = service.ended(service.submit("test/works"))
            assert service.http.get(job["links"]["artifact"]).is_success


def test_a_job_that_kills_every_worker_fails_and_the_queue_moves_on(tmp_path):
    with serving(tmp_path, **SCRIPTED) as service:
        deadly, innocent = service.submit("test/holds"), service.submit("test/works")
        for nth in (1, 2, 3):
            service.held(deadly, nth).parent.kill()
        job = service.ended(deadly)
        assert (job["error"]["code"], job["attempts"]) == ("crashed", 3)
        assert service.ended(innocent)["status"] == "succeeded"
        eventually(lambda: service.stored("scratch") == [])


@pytest.mark.wide
def test_a_stalled_worker_that_wakes_publishes_nothing_and_works_on(tmp_path):
    with serving(tmp_path, "--workers=0") as service, worker_of(service, "stalls"):
        job_id = service.submit("test/holds")
        stalled = service.held(job_id)
        # Holding the database's lock makes sure that the worker does not stall with it.
        with closing(sqlite3.connect(service.home / "onnxkiln.sqlite", timeout=60)) as database:
            database.execute("BEGIN IMMEDIATE")
            stalled.parent.suspend()
        try:
            stalled.release()
            with worker_of(service, "takes-over"):
                service.held(job_id, nth=2).release()
                job = service.ended(job_id)
        finally:
            stalled.parent.resume()
        assert service.ended(service.submit("test/disagrees"))["status"] == "failed"
        assert (job["status"], service.job(job_id)) == ("succeeded", job)
        assert (len(service.stored("artifacts")), service.stored("scratch")) == (1, [])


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
def test_processes_that_start_together_on_a_new_folder_all_come_up(tmp_path):
    logs = [tmp_path / f"{number}.log" for number in range(3)]
    with ExitStack() as stack:
        for log in logs:
            stack.enter_context(running("worker", log=log, ONNXKILN_HOME=tmp_path / "home"))
        eventually(lambda: all(log.read_text().endswith("\n") for log in logs))
        assert ["is ready" in log.read_text() for log in logs] == [True] * 3
