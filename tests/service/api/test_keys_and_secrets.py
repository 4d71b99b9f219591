"""One real service with every secret set: who gets in, and what gets out."""

import base64
import json
import re
from urllib.parse import quote

import httpx
import pytest
from fastapi.routing import iter_route_contexts

from onnxkiln.api.app import create_app
from tests.mock_hub import serve_hub
from tests.service.hooks import senders
from tests.service.processes import SCRIPTED, assert_problem, eventually, serving

KEY = "the-first-api-key"
PASSWORD = "a/proxy's@password"
SECRETS = {
    **senders.SETTINGS,
    "ONNXKILN_API_KEYS": f"{KEY}, the-second-api-key",
    "ONNXKILN_CALLBACK_SECRET": "whsec_" + base64.b64encode(b"signs our callbacks").decode(),
    "ONNXKILN_GITHUB_TOKEN": "ghp_atokenforstatuses",
    "ONNXKILN_PUBLISH_TOKEN": "hf_atokenthatwrites",
    "AWS_SESSION_TOKEN": "a-session-of-the-storage",
    "PGSSLPASSWORD": "unlocks-a-client-certificate",
    "HF_TOKEN": "hf_averysecrettoken",
}
# What the sign-in page needs, and the health checks.
OPEN = {"/healthz", "/readyz", "/ui/sign-in", "/ui/sign-out", "/ui/static", "/ui/static/swagger"}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with serve_hub() as hub:
        endpoint = hub.url.replace("://", f"://mirror:{quote(PASSWORD, safe='')}@")
        folder = tmp_path_factory.mktemp("secrets")
        with serving(folder, key=KEY, HF_ENDPOINT=endpoint, **SECRETS, **SCRIPTED) as service:
            yield service


@pytest.fixture(scope="module")
def succeeded(service):
    return service.ended(service.submit("test/works"))


def test_every_route_but_the_health_checks_and_sign_in_needs_proof(service, succeeded):
    routes = list(iter_route_contexts(create_app(None).routes))
    paths = {route.path for route in routes}
    assert OPEN | {"/", "/metrics", "/docs", "/openapi.json", "/samples"} < paths
    calls = [(m, route.path) for route in routes if route.path not in OPEN for m in route.methods]
    with httpx.Client(base_url=service.http.base_url, trust_env=False, timeout=60) as stranger:
        for method, path in calls:
            for sent in (None, f"Bearer {KEY[:-1]}", f"Basic {KEY}", "Bearer \xe9"):
                headers = {"Authorization": sent.encode("latin-1")} if sent else {}
                url = re.sub(r"\{.*?\}", succeeded["id"], path)
                response = stranger.request(method, url, headers=headers)
                if response.status_code == 303:
                    assert response.headers["location"].startswith("/ui/sign-in"), path
                else:
                    assert response.status_code == 401, (method, path)
                    assert response.headers["www-authenticate"] == "Bearer"
        for path in ("/healthz", "/readyz", "/ui/sign-in"):
            assert stranger.get(path).status_code == 200
        for path in ("/jobs", "/metrics", "/docs", "/openapi.json"):
            assert stranger.get(path, headers={"Authorization": f"bearer {KEY}"}).status_code == 200


def test_the_childs_process_holds_no_secret_of_the_service(service):
    job_id = service.submit("test/holds")
    held = service.held(job_id)
    seen = "".join([*held.child.environ().values(), *held.child.cmdline()])
    held.release()
    service.ended(job_id)
    assert [name for name, secret in SECRETS.items() if secret in seen] == ["HF_TOKEN"]


def test_no_secret_reaches_an_answer_the_log_or_the_data_folder(service, succeeded):
    pasted = service.http.post("/optimize", json={"model_id": "https://me:pasted-one@hf.co/a/b"})
    assert_problem(pasted, 422, "invalid_model_id")
    answers = [pasted, service.http.post("/ui/sign-in", data={"key": KEY})]
    for sender in (senders.huggingface, senders.github, senders.gitlab, senders.ci):
        answers.append(service.http.post(**sender(senders.new_commit())))
    answers.append(service.http.post("/webhooks/huggingface?secret=pasted-one"))
    answers.append(service.http.get(f"/healthz?api_key=pasted-one&k={KEY}"))
    assert service.ended(service.submit("test/raises"))["error"]["code"] == "internal_error"
    for job in service.http.get("/jobs").json()["jobs"]:
        links = filter(None, [*service.ended(job["id"])["links"].values(), f"/ui/jobs/{job['id']}"])
        answers += map(service.http.get, links)
    answers += map(service.http.get, ("/", "/metrics", "/readyz"))
    eventually(lambda: "a bug, with [hidden]" in service.log.read_text())

    files = [service.log, *filter(lambda path: path.is_file(), service.home.rglob("*"))]
    everything = b"".join(
        [
            *(path.read_bytes() for path in files),
            *(a.content + repr(a.headers.raw).encode() for a in answers),
        ]
    )
    secrets = [part for value in SECRETS.values() for part in value.split(", ")]
    for secret in (*secrets, PASSWORD, "pasted-one"):
        for spelling in (secret, quote(secret, safe=""), json.dumps(secret)[1:-1]):
            assert spelling.encode() not in everything


def test_the_log_is_json_lines_that_name_their_job(service, succeeded):
    failed = service.ended(service.submit("test/raises"))

    def lines_about(job):
        whole_lines = service.log.read_text().split("\n")[:-1]
        return [line for line in map(json.loads, whole_lines) if line.get("job_id") == job["id"]]

    eventually(lambda: any("succeeded" in line["message"] for line in lines_about(succeeded)))
    assert len({line["pid"] for line in lines_about(succeeded)}) == 2  # The API and its worker.
    eventually(lambda: any("Traceback" in line["message"] for line in lines_about(failed)))


@pytest.mark.wide
def test_the_password_of_database_and_storage_reaches_neither_nor_the_child(
    tmp_path, shared_backend
):
    backend = shared_backend
    with serving(tmp_path, **backend.variables, **SCRIPTED) as service:
        job_id = service.submit("test/holds", samples=["a text"])
        held = service.held(job_id)
        seen = [*held.child.environ().values(), *held.child.cmdline()]
        held.release()
        seen += [service.http.get(link).text for link in service.ended(job_id)["links"].values()]
        service.ended(service.submit("test/raises"))
    tables = backend.sql("SELECT schemaname, relname FROM pg_stat_user_tables")
    for schema, table in tables:
        seen += [row for (row,) in backend.sql(f'SELECT t::text FROM "{schema}"."{table}" t')]
    everything = "".join([*seen, service.log.read_text()])
    assert {"public", "dbos"} == {schema for schema, _ in tables}
    # Its end reads the same whether or not a URL has encoded it.
    assert backend.servers.password[-24:] not in everything
