"""Pushes that the service cannot take, on a real server with no worker and one place to wait."""

import json

import pytest

from tests.service.hooks.senders import SETTINGS, ci, github, gitlab, huggingface, new_commit
from tests.service.processes import assert_problem, serving
from tests.service.receiver import receiving

REQUESTS = {
    "main": [{}],
    "gpu": [{"provider": "cuda"}],
    "expired": [{"samples": "0" * 64, "text_column": "review"}],
    "two": [{}, {"precision": "int8"}],
}
MODEL = {"model_id": "test/measured", "revision": "$commit"}
TRIGGERS = [
    {
        "sender": sender,
        "repository": "*",
        "branches": [branch],
        "request": request if sender == "huggingface" else request | MODEL,
    }
    for sender in ("huggingface", "github", "gitlab")
    for branch, requests in REQUESTS.items()
    for request in requests
]


@pytest.fixture(scope="module")
def receiver():
    with receiving() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def server(tmp_path_factory, receiver):
    folder = tmp_path_factory.mktemp("service")
    (folder / "triggers.yml").write_text(json.dumps({"triggers": TRIGGERS}))
    with serving(
        folder,
        "--workers=0",
        ONNXKILN_MAX_QUEUED_JOBS=1,
        ONNXKILN_TRIGGERS_FILE="triggers.yml",
        ONNXKILN_GITHUB_TOKEN="ghp_averysecrettoken",
        ONNXKILN_GITHUB_API_URL=receiver.url,
        HF_HUB_OFFLINE=1,
        no_proxy="127.0.0.1",
        **SETTINGS,
    ) as service:
        yield service


@pytest.fixture
def service(server):
    yield server
    for job in queued(server):
        server.http.post(f"/jobs/{job['id']}/cancel")


def queued(service):
    return service.http.get("/jobs", params={"status": "queued"}).json()["jobs"]


@pytest.mark.parametrize("sender", [huggingface, github, gitlab])
@pytest.mark.parametrize(
    ("branch", "code"),
    [("main", "queue_full"), ("gpu", "provider_unavailable"), ("expired", "samples_not_found")],
)
def test_a_push_that_cannot_start_is_a_failed_job(service, receiver, sender, branch, code):
    waiting, commit = service.submit("test/works"), new_commit()
    answer = service.http.post(**sender(commit, f"refs/heads/{branch}"))
    [job] = answer.json()["jobs"]
    assert (answer.status_code, job["status"], job["error"]["code"]) == (202, "failed", code)
    assert job["error"]["message"] in answer.json()["reason"]
    assert job["trigger"]["commit"] == commit
    assert [one["id"] for one in queued(service)] == [waiting]
    assert list(service.events(job["id"]))[-1]["job"]["status"] == "failed"
    assert job["error"]["code"] in service.http.get(f"/ui/jobs/{job['id']}").text
    if sender is github:
        [status] = receiver.wait_for(f"/repos/Acme/App/statuses/{commit}")
        assert status.json()["state"] == "failure" and code in status.json()["description"]


def test_a_redelivery_starts_only_what_was_turned_away_and_only_once(service, receiver):
    commit = new_commit()
    post = github(commit, "refs/heads/two")

    def deliver():
        answer = service.http.post(**post)
        return answer.status_code, [job["id"] for job in answer.json()["jobs"]]

    _, [first, refused] = deliver()
    assert [service.job(one)["status"] for one in (first, refused)] == ["queued", "failed"]
    assert deliver() == (200, [first, refused])

    service.http.post(f"/jobs/{first}/cancel")
    status, [kept, retried] = deliver()
    assert (status, kept, [job["id"] for job in queued(service)]) == (202, first, [retried])
    assert deliver() == (200, [first, retried])
    posted = [one.json() for one in receiver.wait_for(f"/repos/Acme/App/statuses/{commit}", 4)]
    assert {one["state"] for one in posted if "(2)" in one["context"]} == {"failure", "pending"}


def test_a_ci_system_reads_the_answer_so_it_is_refused(service):
    service.submit("test/works")
    assert_problem(service.http.post(**ci(new_commit())), 429, "queue_full")
    cuda = ci(new_commit(), provider="cuda")
    assert_problem(service.http.post(**cuda), 422, "provider_unavailable")
