"""`kill -9`, of each process and in each stage: every job ends with one artifact, and no litter."""

import os
import random
import time
from contextlib import ExitStack

import pytest

from onnxkiln_workers.contract.progress import STAGES
from onnxkiln_workers.jobs.queue.attempts import MAX_ATTEMPTS
from onnxkiln_workers.jobs.queue.heartbeats import list_workers
from tests.service.processes import (
    PATIENCE_SECONDS,
    SCRIPTED,
    assert_published_once,
    eventually,
    serving,
    working,
)

pytestmark = pytest.mark.wide


@pytest.mark.parametrize("victim", ["parent", "child"])
def test_a_job_outlives_its_worker_or_its_child_in_every_stage(tmp_path, backend, victim):
    with serving(tmp_path, **backend.variables, **SCRIPTED) as service:
        for count, stage in enumerate(STAGES, 1):
            job_id = service.submit(f"test/holds-in-{stage}")
            held = service.held(job_id)
            assert service.job(job_id)["stage"] == stage
            getattr(held, victim).kill()
            held.wait_until_gone()
            service.held(job_id, nth=2).release()
            assert assert_published_once(service, job_id)["attempts"] == 2
            assert len(backend.stored()) == count
        eventually(lambda: service.stored("scratch") == [])


def test_a_job_goes_on_while_the_api_is_killed_in_every_stage(tmp_path, backend):
    with working(backend) as worker:
        job_id = None
        for nth, stage in enumerate(STAGES, 1):
            with serving(tmp_path, "--workers=0", **backend.variables) as service:
                job_id = job_id or service.submit("test/holds-in-each")
                held = service.held(job_id, nth)
                assert service.job(job_id)["stage"] == stage
                service.process.kill()
            held.release()
        with serving(tmp_path, "--workers=0", **backend.variables) as service:
            assert assert_published_once(service, job_id)["attempts"] == 1
        held.wait_until_gone()
        assert (len(backend.stored()), worker.scratch()) == (1, [])


def test_a_worker_killed_between_storing_and_publishing_leaves_no_orphan(tmp_path, backend):
    with serving(tmp_path, **backend.variables, **SCRIPTED) as service:
        job_id = service.submit("test/large-holds-at-the-end")
        held = service.held(job_id)
        with backend.jobs_locked():
            held.release()
            (orphan,) = eventually(backend.stored)
            held.parent.kill()
        service.held(job_id, nth=2).release()
        assert_published_once(service, job_id)
        eventually(lambda: orphan not in backend.stored())
        assert (len(backend.stored()), service.stored("scratch")) == (1, [])


def test_ten_jobs_succeed_while_two_workers_are_killed_at_random(tmp_path, shared_backend):
    """With TEST_PIPELINE=real the jobs export a tiny BERT, which takes many times as long."""
    backend, chance = shared_backend, random.Random(7)
    model, slowness, variables = "test/takes-a-while", 1, {}
    if os.environ.get("TEST_PIPELINE") == "real":
        from tests.zoo import save_model

        model, slowness = str(save_model("bert", tmp_path / "bert")), 5
        variables = {"ONNXKILN_MODEL_ROOTS": model, "PYTHONPATH": ""}
    with ExitStack() as stack:

        def start(machine):
            return stack.enter_context(working(backend, machine, wait=False, **variables))

        service = stack.enter_context(
            serving(tmp_path, "--workers=0", **backend.variables, **variables)
        )
        engine = stack.enter_context(backend.engine())
        workers = {machine: start(machine) for machine in ("a", "b")}
        jobs = [service.submit(model, force=True) for _ in range(10)]
        most_kills = {job_id: chance.randrange(MAX_ATTEMPTS) for job_id in jobs}
        deadline = time.monotonic() + slowness * 4 * PATIENCE_SECONDS
        while not all(service.job(job_id)["finished_at"] for job_id in jobs):
            assert time.monotonic() < deadline
            time.sleep(slowness * chance.uniform(0, 4))
            with backend.jobs_locked():  # So that the job that is looked at is the one that is hit.
                at_work = {worker.id: worker.job_id for worker in list_workers(engine)}
                for machine, worker in workers.items():
                    job_id = at_work.get(worker.id)
                    if job_id and service.job(job_id)["attempts"] <= most_kills[job_id]:
                        worker.process.kill()
                        worker.process.wait()
                        workers[machine] = start(machine)

        attempts = [assert_published_once(service, job_id)["attempts"] for job_id in jobs]
        print("attempts:", attempts)
        assert sum(attempts) > len(jobs), "no kill hit a job"
        published = sorted(key for (key,) in backend.sql("SELECT artifact_key FROM jobs"))
        eventually(lambda: backend.stored() == published)
        eventually(lambda: not any(worker.scratch() for worker in workers.values()))
