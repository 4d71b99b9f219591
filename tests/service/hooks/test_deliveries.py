"""Callbacks and commit statuses, from a real server to a receiver on loopback."""

import pytest
from standardwebhooks import Webhook

from tests.service.hooks.senders import SETTINGS, github, huggingface, new_commit
from tests.service.processes import SCRIPTED, eventually, serving
from tests.service.receiver import CALLBACK_SECRET, receiving

TOKEN = "ghp_averysecrettoken"
TRIGGERS = """
triggers:
  - sender: github
    repository: acme/app
    branches: main
    name: speed
    request: {model_id: test/measured, revision: $commit, gates: {max_latency_ms: 6}}
"""


@pytest.fixture(scope="module")
def receiver():
    with receiving() as receiver:
        yield receiver


def start(folder, receiver, *arguments):
    (folder / "triggers.yml").write_text(TRIGGERS)
    return serving(
        folder,
        *arguments,
        ONNXKILN_CALLBACK_SECRET=CALLBACK_SECRET,
        ONNXKILN_CALLBACK_HOSTS="127.0.0.1",
        ONNXKILN_TRIGGERS_FILE="triggers.yml",
        ONNXKILN_GITHUB_TOKEN=TOKEN,
        ONNXKILN_GITHUB_API_URL=f"{receiver.url}/api/v3/",
        ONNXKILN_PUBLIC_URL="https://kiln.example.com",
        no_proxy="127.0.0.1",
        **SETTINGS | SCRIPTED,
    )


@pytest.fixture(scope="module")
def service(tmp_path_factory, receiver):
    with start(tmp_path_factory.mktemp("service"), receiver) as service:
        yield service


def settled(service, job_id):
    service.ended(job_id)
    eventually(lambda: all(d["status"] != "pending" for d in service.job(job_id)["deliveries"]))
    return service.job(job_id)


def verified(request):
    return Webhook(CALLBACK_SECRET).verify(request.body, request.headers)


@pytest.mark.parametrize(("model", "status"), [("measured", "succeeded"), ("is-gated", "failed")])
def test_a_callback_is_the_ended_job_and_verifies(service, receiver, model, status):
    job_id = service.submit(f"test/{model}", callback_url=f"{receiver.url}/{model}?build=7")
    job = settled(service, job_id)
    [request] = receiver.at(f"/{model}?build=7")
    assert verified(request) == list(service.events(job_id))[-1]["job"]
    assert verified(request) | {"deliveries": job["deliveries"]} == job
    [delivery] = job["deliveries"]
    assert (job["status"], delivery["id"]) == (status, request.headers["webhook-id"])
    assert (delivery["status"], delivery["attempts"]) == ("delivered", 1)
    assert (delivery["response_status"], delivery["next_attempt_at"]) == (200, None)


def test_a_cancelled_jobs_callback_outlasts_a_kill_and_needs_no_worker(tmp_path, receiver):
    receiver.answers["/late"] = receiver.answers["/deleted"] = answers = [503]
    with start(tmp_path, receiver, "--workers=0") as service:
        kept, deleted = (
            service.submit("test/works", callback_url=f"{receiver.url}/{name}")
            for name in ("late", "deleted")
        )
        for job_id in (kept, deleted):
            service.http.post(f"/jobs/{job_id}/cancel")
        eventually(lambda: all(service.job(j)["deliveries"][0]["error"] for j in (kept, deleted)))
        [waiting] = service.job(kept)["deliveries"]
        assert (waiting["status"], waiting["response_status"]) == ("pending", 503)
        service.http.delete(f"/jobs/{deleted}")
        service.process.kill()
    refused, answers[0] = len(receiver.at("/deleted")), 204
    with start(tmp_path, receiver, "--workers=0") as service:
        [delivery] = settled(service, kept)["deliveries"]
        assert verified(receiver.wait_for("/deleted", refused + 1)[-1])["id"] == deleted
    assert (delivery["status"], delivery["error"]) == ("delivered", None)
    attempts = receiver.at("/late")
    assert len(attempts) >= delivery["attempts"] >= 2
    assert len({(request.headers["webhook-id"], request.body) for request in attempts}) == 1
    assert verified(attempts[-1])["status"] == "cancelled"


@pytest.mark.parametrize(
    ("latency", "state", "words"),
    [
        ("5", "success", "Gates: 1 passed."),
        ("6", "success", "Undecided: max_latency_ms."),
        ("9", "failure", "Missed max_latency_ms."),
    ],
)
def test_a_github_push_gets_a_pending_status_and_then_its_verdict(
    service, receiver, latency, state, words
):
    commit = new_commit(latency)
    job_id = service.http.post(**github(commit)).json()["jobs"][0]["id"]
    deliveries = settled(service, job_id)["deliveries"]
    assert [(d["state"], d["status"]) for d in deliveries] == [
        ("pending", "delivered"),
        (state, "delivered"),
    ]
    first, last = receiver.at(f"/api/v3/repos/Acme/App/statuses/{commit}")
    assert (first.json()["state"], last.json()["state"]) == ("pending", state)
    assert first.json()["context"] == last.json()["context"] == "onnxkiln/speed"
    assert last.json()["target_url"] == f"https://kiln.example.com/ui/jobs/{job_id}"
    assert words in last.json()["description"] and len(last.json()["description"]) <= 140
    assert last.headers["authorization"] == f"Bearer {TOKEN}"


def test_other_senders_set_no_status_and_no_secret_is_written_down(service):
    job_id = service.http.post(**huggingface(new_commit())).json()["jobs"][0]["id"]
    assert (job := settled(service, job_id))["deliveries"] == [] and job["verdict"] == "passed"
    files = [service.log, *service.home.glob("onnxkiln.sqlite*")]
    written = b"".join(file.read_bytes() for file in files)
    assert TOKEN.encode() not in written and CALLBACK_SECRET[6:].encode() not in written
