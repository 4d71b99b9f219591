"""Shared and reused runs, with a real server and worker."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.service.hooks.senders import SETTINGS, huggingface, new_commit
from tests.service.processes import SCRIPTED, assert_problem, serving
from tests.service.receiver import CALLBACK_SECRET, receiving


@pytest.fixture
def service(backend, tmp_path):
    (tmp_path / "holds").mkdir()
    with serving(
        tmp_path,
        ONNXKILN_MODEL_ROOTS=tmp_path,
        ONNXKILN_MAX_QUEUED_JOBS=2,
        ONNXKILN_CALLBACK_SECRET=CALLBACK_SECRET,
        ONNXKILN_CALLBACK_HOSTS="127.0.0.1",
        **backend.variables | SETTINGS | SCRIPTED,
    ) as service:
        yield service


def test_a_shared_run_outlasts_its_first_job_and_its_worker(service, backend, tmp_path):
    model = str(tmp_path / "holds")
    with receiving() as receiver:

        def submit(name):
            return service.submit(model, callback_url=f"{receiver.url}/{name}")

        first = submit("first")
        held = service.held(first)
        second, third = submit("second"), submit("third")
        assert service.held(second) == held
        full = service.http.post("/optimize", json={"model_id": "test/works"})
        assert "ONNXKILN_MAX_QUEUED_JOBS" in assert_problem(full, 429, "queue_full")["detail"]
        assert int(full.headers["retry-after"]) > 0

        service.http.post(f"/jobs/{first}/cancel").raise_for_status()
        service.http.delete(f"/jobs/{first}").raise_for_status()
        held.parent.kill()
        held = service.held(third, nth=2)
        with ThreadPoolExecutor(20) as pool:
            streams = [pool.submit(list, service.events(third)) for _ in range(20)]
            held.release()
        told = list(service.events(third))
        assert all(stream.result() == told for stream in streams)

        fourth = submit("fourth")
        assert service.job(fourth)["status"] == "succeeded"
        names = ("first", "second", "third", "fourth")
        heard = [receiver.wait_for(f"/{name}")[0].json() for name in names]
    assert [(job["id"], job["status"], job["reused_from"]) for job in heard] == [
        (first, "cancelled", None),
        (second, "succeeded", None),
        (third, "succeeded", second),
        (fourth, "succeeded", second),
    ]
    artifacts = {service.http.get(job["links"]["artifact"]).content for job in heard[1:]}
    assert len(artifacts) == len(backend.stored()) == 1


def test_a_tag_of_a_commit_that_was_built_is_reused_by_its_webhook(service):
    commit = new_commit()
    [first] = service.http.post(**huggingface(commit)).json()["jobs"]
    service.ended(first["id"])
    [tagged] = service.http.post(**huggingface(commit, ref="refs/tags/v1")).json()["jobs"]
    assert (tagged["status"], tagged["reused_from"]) == ("succeeded", first["id"])
    assert tagged["trigger"]["ref"] == "refs/tags/v1"

    body = {"model_id": "test/measured", "revision": commit}
    for headers, status in [({}, 202), ({"Prefer": "wait=1"}, 200)]:
        response = service.http.post("/optimize", json=body, headers=headers)
        assert (response.status_code, response.json()["reused_from"]) == (status, first["id"])
