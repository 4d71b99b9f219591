"""Processes that share a database and a storage, and no disk."""

import socket

import pytest

from onnxkiln_workers.jobs.queue.heartbeats import list_workers
from tests.service.processes import (
    assert_problem,
    assert_published_once,
    eventually,
    serving,
    working,
)

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.wide
def test_any_api_process_serves_a_job_that_another_took(tmp_path, shared_backend):
    backend, elsewhere = shared_backend, tmp_path / "elsewhere"
    elsewhere.mkdir()
    with (
        serving(tmp_path, "--workers=0", **backend.variables) as one,
        serving(elsewhere, "--workers=0", **backend.variables) as other,
        working(backend) as worker,
    ):
        job_id = one.submit("test/large-holds-at-the-end", samples=["A text.", "Another."])
        other.held(job_id).release()
        job = assert_published_once(other, job_id)
        assert list(one.events(job_id)) == list(other.events(job_id))
        # An upload's id is its hash: the pipeline had the very file that the API stored.
        messages = [event.get("message") for event in one.events(job_id)]
        assert f"samples {job['request']['samples']}" in messages

        whole = one.http.get(job["links"]["artifact"])
        resume = {"Range": "bytes=5000000-", "If-Range": whole.headers["etag"]}
        rest = other.http.get(job["links"]["artifact"], headers=resume)
        assert (rest.status_code, rest.content == whole.content[5_000_000:]) == (206, True)
        homes = (one.home, other.home, worker.home)
        assert [file for home in homes for file in home.rglob("*") if file.is_file()] == []

        before = len(backend.stored())
        assert other.http.delete(job["links"]["self"]).status_code == 204
        eventually(lambda: len(backend.stored()) == before - 1)


@pytest.mark.wide
def test_cuda_jobs_go_only_to_workers_that_have_it_and_one_at_a_time(tmp_path, backend):
    with (
        serving(tmp_path, "--workers=0", **backend.variables) as service,
        backend.engine() as engine,
        working(backend, "cpu", **NO_GPU) as cpu,
    ):
        refused = service.http.post("/optimize", json={"model_id": "a/b", "provider": "cuda"})
        assert_problem(refused, 422, "provider_unavailable")
        on_cpu = service.held(first := service.submit("test/holds"))
        with working(backend, "gpu") as gpu:
            # The worker with CUDA also takes jobs for CPUs.
            assert_published_once(service, service.submit("test/works"))
            on_gpu = service.held(second := service.submit("test/holds", provider="cuda"))
            assert (on_cpu.parent.pid, on_gpu.parent.pid) == (cpu.process.pid, gpu.process.pid)
            host = socket.gethostname()
            assert {w.id: (w.host, w.providers, w.job_id) for w in list_workers(engine)} == {
                cpu.id: (host, ("cpu",), first),
                gpu.id: (host, ("cpu", "cuda"), second),
            }

            for_cuda, for_cpu = (service.submit("test/works", provider=p) for p in ("cuda", "cpu"))
            passed_on = f"SELECT 1 FROM {backend.deliveries} WHERE workflow_uuid = '{for_cpu}:2'"
            eventually(lambda: backend.sql(passed_on))
            assert service.job(for_cpu)["status"] == "queued"
            on_cpu.release()
            assert assert_published_once(service, for_cpu)["attempts"] == 1
            assert service.job(for_cuda)["status"] == "queued"
            on_gpu.release()
            assert assert_published_once(service, for_cuda)["attempts"] == 1
        assert for_cuda not in cpu.log.read_text() and for_cpu not in gpu.log.read_text()


@pytest.mark.wide
def test_another_machine_takes_over_from_one_that_is_gone(tmp_path, shared_backend):
    backend = shared_backend
    with (
        serving(tmp_path, "--workers=0", **backend.variables) as service,
        working(backend, "dies") as dies,
    ):
        job_id = service.submit("test/holds")
        held = service.held(job_id)
        with working(backend, "takes-over") as other:
            dies.process.kill()
            held.wait_until_gone()
            service.held(job_id, nth=2).release()
            assert assert_published_once(service, job_id)["attempts"] == 2
            other.says(f"Worker {dies.id} is gone")
            assert service.http.get("/readyz").json()["workers"] == 1
        assert (len(backend.stored()), dies.scratch()) == (1, [])
