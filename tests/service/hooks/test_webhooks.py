"""Incoming webhooks, on a real server with no worker."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from tests.service.hooks.senders import (
    MAIN,
    OTHER_SECRET,
    SECRETS,
    SETTINGS,
    ZEROS,
    ci,
    github,
    gitlab,
    huggingface,
    new_commit,
)
from tests.service.processes import assert_problem, serving
from tests.service.receiver import CALLBACK_SECRET

TRIGGERS = """
triggers:
  - sender: github
    repository: acme/app
    branches: [main]
    tags: [v*]
    request: {model_id: test/measured, revision: $commit, gates: {min_speedup: 1}}
  - sender: gitlab
    repository: acme/*
    request: {model_id: test/measured, revision: $commit}
"""
KEY = "the-api-key"
each_sender = pytest.mark.parametrize("sender", [huggingface, github, gitlab, ci])


def start(folder):
    (folder / "triggers.yml").write_text(TRIGGERS)
    return serving(
        folder,
        "--workers=0",
        key=KEY,
        ONNXKILN_API_KEYS=KEY,
        ONNXKILN_TRIGGERS_FILE="triggers.yml",
        ONNXKILN_CALLBACK_SECRET=CALLBACK_SECRET,
        **SETTINGS,
    )


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with start(tmp_path_factory.mktemp("service")) as service:
        yield service


def send(service, post):
    """As a sender does: without an API key."""
    request = httpx.Request("POST", **post | {"url": service.http.base_url.join(post["url"])})
    return service.http.send(request)


def count(service, **wanted):
    return len(service.http.get("/jobs", params={"limit": 500, **wanted}).json()["jobs"])


@each_sender
def test_a_webhook_starts_exactly_one_job_for_its_commit_however_often_it_comes(service, sender):
    commit = new_commit()
    post = sender(commit)
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda _: send(service, post), range(6)))
    assert sorted(answer.status_code for answer in answers) == [200] * 5 + [202]
    assert len({answer.json()["jobs"][0]["id"] for answer in answers}) == 1
    assert count(service, q=commit) == 1
    [job] = answers[0].json()["jobs"]
    assert (job["request"]["model_id"], job["request"]["revision"]) == ("test/measured", commit)
    assert job["trigger"]["sender"] == sender.__name__
    pushed = (None, None) if sender is ci else (MAIN, commit)
    assert (job["trigger"]["ref"], job["trigger"]["commit"]) == pushed
    assert job["deliveries"] == []


def test_a_redelivery_starts_nothing_after_a_restart_or_a_deletion(tmp_path):
    posts = [sender(new_commit()) for sender in (huggingface, github, gitlab, ci)]
    with start(tmp_path) as service:
        ids = [send(service, post).json()["jobs"][0]["id"] for post in posts]
        service.http.post(f"/jobs/{ids[0]}/cancel")
        service.http.delete(f"/jobs/{ids[0]}")
        service.process.kill()
    with start(tmp_path) as service:
        answers = [send(service, post).json() for post in posts]
        assert [job["id"] for answer in answers for job in answer["jobs"]] == ids[1:]
        assert all("delivered before" in answer["reason"] for answer in answers)
        assert count(service) == 3


@each_sender
@pytest.mark.parametrize("secret", [None, OTHER_SECRET, CALLBACK_SECRET])
def test_a_missing_or_wrong_proof_is_401_and_does_not_use_up_the_delivery(service, sender, secret):
    commit = new_commit()
    assert_problem(send(service, sender(commit, secret=secret)), 401, "unauthorized")
    assert count(service, q=commit) == 0
    assert send(service, sender(commit)).status_code == 202


@pytest.mark.parametrize("sender", [github, ci])
def test_a_signature_holds_only_for_its_own_body(service, sender):
    post = sender(new_commit())
    post["content"] += b" "
    assert_problem(send(service, post), 401, "unauthorized")


def test_an_old_or_garbled_signature_is_401(service):
    old = ci(new_commit(), time=datetime.now(UTC) - timedelta(hours=1))
    assert "too old" in assert_problem(send(service, old), 401, "unauthorized")["detail"]
    for post, header in [
        (ci(new_commit()), "webhook-signature"),
        (ci(new_commit()), "webhook-timestamp"),
        (github(new_commit()), "X-Hub-Signature-256"),
    ]:
        post["headers"][header] = b"\xff,\xfe"
        assert_problem(send(service, post), 401, "unauthorized")


def test_only_the_ci_route_takes_an_api_key_for_proof(service):
    assert service.http.post(**ci(new_commit(), secret=None)).status_code == 202
    for sender in (huggingface, github, gitlab):
        assert_problem(service.http.post(**sender(new_commit(), secret=None)), 401, "unauthorized")


@pytest.mark.parametrize(
    ("post", "reason"),
    [
        (huggingface(None), "deleted"),
        (huggingface(new_commit(), ref="refs/pr/3"), "pull request"),
        (huggingface(new_commit(), ref="refs/convert/parquet"), "No branch or tag"),
        (huggingface(new_commit(), kind="dataset"), "not a model"),
        (huggingface(new_commit(), event={"scope": "discussion"}), "'discussion'"),
        (huggingface(new_commit(), event={"scope": "repo.config"}), "'repo.config'"),
        (github(None, event="ping"), "ping"),
        (github(None, event="pull_request"), "'pull_request'"),
        (github(ZEROS, deleted=True), "deleted"),
        (github(new_commit(), ref="refs/heads/v2"), "refs/heads/v2 of Acme/App"),
        (github(new_commit(), ref="refs/tags/main"), "No rule"),
        (github(new_commit(), repository={"full_name": "other/app"}), "No rule"),
        (gitlab(ZEROS, checkout_sha=None), "deleted"),
        (gitlab(None, kind="merge_request"), "'merge_request'"),
    ],
    ids=lambda value: value if isinstance(value, str) else value["url"],
)
def test_an_event_that_starts_nothing_is_200_with_the_reason(service, post, reason):
    before, response = count(service), send(service, post)
    assert (response.status_code, response.json()["jobs"], count(service)) == (200, [], before)
    assert reason in response.json()["reason"]


def revisions(response):
    return [job["request"]["revision"] for job in response.json()["jobs"]]


def test_a_hub_push_of_several_refs_starts_one_job_for_each_commit(service):
    one, two = new_commit(), new_commit()
    pushed = {MAIN: one, "refs/tags/v1": one, "refs/heads/dev": two, "refs/heads/gone": None}
    refs = [{"ref": ref, "oldSha": None, "newSha": sha} for ref, sha in pushed.items()]
    assert revisions(send(service, huggingface(None, updatedRefs=refs))) == [one, two]


def test_an_old_gitlab_is_judged_by_what_was_pushed_and_not_by_its_event_id(service):
    def status(commit, event_id, **fields):
        post = gitlab(commit, **fields)
        del post["headers"]["Idempotency-Key"]
        post["headers"]["X-Gitlab-Event-UUID"] = event_id
        return send(service, post).status_code

    commit = new_commit()
    assert status(commit, "first") == 202
    assert status(commit, "resent", user_email="[REDACTED]") == 200
    assert status(new_commit(), "first") == 202
    assert status(commit, "reverted", before=new_commit()) == 202


def test_an_annotated_tag_stands_for_its_commit(service):
    tag, commit = new_commit(), new_commit()
    for post in (
        github(tag, ref="refs/tags/v1", head_commit={"id": commit}),
        gitlab(tag, ref="refs/tags/v1", kind="tag_push", checkout_sha=commit),
    ):
        assert revisions(send(service, post)) == [commit]


def test_github_may_send_a_form_of_megabytes(service):
    commit = new_commit()
    post = github(commit, signature=True, commits=[{"message": "a+b & c=ü " + "x" * 2_000_000}])
    assert revisions(send(service, post)) == [commit]


@pytest.mark.parametrize(("sender", "limit"), [(github, 25), (gitlab, 25), (ci, 8)])
def test_a_body_over_the_limit_is_413(service, sender, limit):
    post = sender(new_commit(), padding="x" * (limit << 20))
    assert_problem(send(service, post), 413, "request_too_large")


@pytest.mark.parametrize(
    "post",
    [
        huggingface("main"),
        huggingface(new_commit()) | {"content": b"[" * 100_000},
        gitlab(new_commit()) | {"content": b"\xff"},
        gitlab(new_commit(), project=None),
        github(new_commit(), repository={"full_name": "acme/.."}),
    ],
    ids=lambda post: post["url"],
)
def test_a_proven_body_of_the_wrong_shape_is_400(service, post):
    assert_problem(send(service, post), 400, "malformed_request")


def test_the_ci_route_judges_a_request_as_optimize_does(service, tmp_path):
    assert_problem(send(service, ci(new_commit(), tsk="x")), 422, "unknown_field")
    assert_problem(send(service, ci(None, model_id=str(tmp_path))), 403, "path_not_allowed")


def test_an_idempotency_key_repeats_only_its_own_request(service):
    def submit(model_id):
        headers = {"Idempotency-Key": "build-7"}
        return service.http.post("/optimize", json={"model_id": model_id}, headers=headers)

    first = submit("test/one").json()["id"]
    assert submit("test/one").json()["id"] == first != submit("test/two").json()["id"]


def test_no_secret_is_logged_or_stored(service):
    post = huggingface(new_commit(), secret=None)
    post["url"] += "?secret=in-the-query"
    assert_problem(send(service, post), 401, "unauthorized")
    files = [service.log, *service.home.glob("onnxkiln.sqlite*")]
    written = b"".join(file.read_bytes() for file in files)
    assert b"POST /webhooks/huggingface" in written
    for secret in (*SECRETS.values(), KEY, CALLBACK_SECRET, "in-the-query"):
        assert secret.encode() not in written


def test_without_secrets_every_sender_is_off(tmp_path):
    with serving(tmp_path, "--workers=0") as service:
        for sender in (huggingface, github, gitlab, ci):
            response = send(service, sender(new_commit(), secret=None))
            assert sender.__name__.upper() in assert_problem(response, 404, "webhook_off")["detail"]
        assert count(service) == 0
