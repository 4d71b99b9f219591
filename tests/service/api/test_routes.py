"""The HTTP interface, on a real server with a real worker and a scripted pipeline."""

import io
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from pydantic import TypeAdapter

from onnxkiln_workers.contract.job import Event
from onnxkiln_workers.contract.request import OptimizeRequest
from tests.service.bad_requests import BAD_REQUESTS
from tests.service.processes import SCRIPTED, assert_problem, eventually, serving

TOKEN = "hf_averysecrettoken"
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def service(tmp_path_factory, models):
    with serving(
        tmp_path_factory.mktemp("service"),
        key="second-key",
        ONNXKILN_API_KEYS="first-key, second-key",
        ONNXKILN_MODEL_ROOTS=models,
        HF_TOKEN=TOKEN,
        AWS_SECRET_ACCESS_KEY="secret",
        HF_WEBHOOK_SECRET="secret",
        **SCRIPTED,
    ) as service:
        yield service


@pytest.fixture(scope="module")
def succeeded(service):
    return service.ended(service.submit("test/works"))


def test_a_job_is_accepted_with_its_location_and_its_clean_request(service):
    url = " https://huggingface.co/test/works/tree/v2 "
    response = service.http.post("/optimize", json={"model_id": url, "task": "summarization"})
    job = response.json()
    assert (response.status_code, response.headers["location"]) == (202, f"/jobs/{job['id']}")
    assert (job["status"], job["verdict"], job["links"]["artifact"]) == ("queued", None, None)
    clean = OptimizeRequest(model_id="test/works", revision="v2", task="text2text-generation")
    assert job["request"] == clean.model_dump()
    report = service.http.get(service.ended(job["id"])["links"]["report"]).json()
    assert report["notes"] == [clean.model_dump_json()]


def test_the_artifact_is_a_zip_with_the_files_and_the_served_report_at_its_root(service, succeeded):
    assert (succeeded["status"], succeeded["verdict"]) == ("succeeded", "passed")
    response = service.http.get(succeeded["links"]["artifact"])
    assert response.headers["content-type"] == "application/zip"
    assert "works-onnx.zip" in response.headers["content-disposition"]
    archive = zipfile.ZipFile(io.BytesIO(response.content))
    assert archive.testzip() is None
    assert archive.namelist() == ["1_Pooling/config.json", "model.onnx", "report.json"]
    report = service.http.get(succeeded["links"]["report"]).json()
    assert json.loads(archive.read("report.json")) == report


def test_a_download_resumes(service, succeeded):
    link = succeeded["links"]["artifact"]
    rest = service.http.get(link, headers={"Range": "bytes=100-"})
    assert (rest.status_code, rest.content) == (206, service.http.get(link).content[100:])
    beyond = service.http.get(link, headers={"Range": "bytes=99999999-"})
    assert_problem(beyond, 416, "malformed_request")


def test_monitors_and_download_tools_may_ask_with_head(service, succeeded):
    for path in ("/healthz", "/readyz", succeeded["links"]["artifact"]):
        assert service.http.head(path).status_code == 200
    link = succeeded["links"]["artifact"]
    size = int(service.http.head(link).headers["content-length"])
    assert size == len(service.http.get(link).content)
    assert service.http.head(link, headers={"Authorization": "Bearer wrong"}).status_code == 401


def test_events_tell_the_whole_job_and_end_with_it(service, succeeded):
    events = list(service.events(succeeded["id"]))
    TypeAdapter(list[Event]).validate_python(events)
    assert [event["id"] for event in events] == [1, 2, 3, 4, 5, 6, 7]
    assert events.pop(2)["type"] == "log"
    assert [event.get("stage") or event["job"]["status"] for event in events] == [
        *("queued", "running", "export", "export", "verify", "succeeded")
    ]
    assert events[-1]["job"] == succeeded


def test_events_resume_after_the_last_one_seen(service, succeeded):
    resumed = service.events(succeeded["id"], {"Last-Event-ID": "4"})
    assert [event["id"] for event in resumed] == [5, 6, 7]
    assert next(service.events(succeeded["id"], {"Last-Event-ID": ""}))["id"] == 1
    link = succeeded["links"]["events"]
    assert service.http.get(link, headers={"Last-Event-ID": "7"}).status_code == 204
    assert_problem(service.http.get(link, headers={"Last-Event-ID": "x"}), 422, "invalid_value")


def test_prefer_wait_answers_200_when_the_job_has_ended(service):
    headers = {"Prefer": "respond-async, wait=200"}
    response = service.http.post("/optimize", json={"model_id": "test/works"}, headers=headers)
    assert (response.status_code, response.json()["status"]) == (200, "succeeded")
    assert response.headers["preference-applied"] == "wait=200"


def test_an_unfinished_job_can_only_be_followed_or_cancelled(service):
    headers = {"Prefer": "wait=1"}
    response = service.http.post("/optimize", json={"model_id": "test/holds"}, headers=headers)
    assert response.status_code == 202
    job_id, path = response.json()["id"], response.headers["location"]
    held = service.held(job_id)
    assert (service.job(job_id)["status"], service.job(job_id)["stage"]) == ("running", "export")
    assert_problem(service.http.get(f"{path}/report"), 409, "job_not_finished")
    assert_problem(service.http.get(f"{path}/artifact"), 409, "job_not_finished")
    assert_problem(service.http.delete(path), 409, "job_not_finished")

    waiting = service.submit("test/works")
    for cancelled in (waiting, job_id, job_id):
        assert service.http.post(f"/jobs/{cancelled}/cancel").json()["status"] == "cancelled"
    held.wait_until_gone()
    assert_problem(service.http.get(f"{path}/artifact"), 404, "no_artifact")
    assert service.ended(service.submit("test/works"))["status"] == "succeeded"
    assert [event["job"]["status"] for event in service.events(waiting)] == ["queued", "cancelled"]
    assert service.stored("scratch") == []


def test_a_finished_job_cannot_be_cancelled(service, succeeded):
    assert_problem(service.http.post(f"/jobs/{succeeded['id']}/cancel"), 409, "job_finished")


def test_deleting_a_job_removes_its_artifact_and_no_other(service, succeeded):
    before = set(service.stored("artifacts"))
    path = service.ended(service.submit("test/works"))["links"]["self"]
    assert service.http.delete(path).status_code == 204
    assert set(service.stored("artifacts")) == before
    for suffix in ("", "/events", "/report", "/artifact"):
        assert_problem(service.http.get(path + suffix), 404, "job_not_found")
    assert_problem(service.http.delete(path), 404, "job_not_found")
    assert_problem(service.http.post(f"{path}/cancel"), 404, "job_not_found")


def test_a_failed_parity_check_serves_its_report_and_no_artifact(service):
    job = service.ended(service.submit("test/disagrees"))
    assert (job["status"], job["stage"], job["verdict"]) == ("failed", "verify", None)
    report = service.http.get(job["links"]["report"]).json()
    assert report["parity"]["passed"] is False
    assert report["error"] == job["error"]
    assert job["error"]["code"] == "parity_failed"
    assert_problem(service.http.get(f"/jobs/{job['id']}/artifact"), 404, "no_artifact")


@pytest.mark.parametrize(
    ("model", "code"),
    [
        ("segfaults", "crashed"),
        ("exits", "crashed"),
        ("raises", "internal_error"),
        ("fills-the-disk", "disk_full"),
        ("is-gated", "model_gated"),
    ],
)
def test_a_fault_in_the_pipeline_ends_one_job_and_leaves_nothing(service, model, code):
    job = service.ended(service.submit(f"test/{model}"))
    assert (job["status"], job["error"]["code"], job["attempts"]) == ("failed", code, 1)
    assert_problem(service.http.get(f"/jobs/{job['id']}/report"), 404, "no_report")
    assert service.stored("scratch") == []
    assert TOKEN not in json.dumps(job) + service.log.read_text()


def test_the_child_gets_no_secret_but_the_hub_token(service):
    events = service.events(service.submit("test/lists-its-environment"))
    names = json.loads([event["message"] for event in events if event["type"] == "log"][-1])
    assert {"HF_TOKEN", "ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY"} <= set(names)
    assert not {"ONNXKILN_API_KEYS", "AWS_SECRET_ACCESS_KEY", "HF_WEBHOOK_SECRET"} & set(names)


@pytest.mark.parametrize(("body", "flags", "code"), BAD_REQUESTS)
def test_a_mistake_in_the_request_is_refused_with_its_code(service, body, flags, code):
    newest = service.http.get("/jobs?limit=1").json()["jobs"]
    problem = assert_problem(service.http.post("/optimize", json=body), 422, code)
    assert problem["errors"][0]["field"]
    assert service.http.get("/jobs?limit=1").json()["jobs"] == newest


@pytest.mark.parametrize(
    ("content", "headers", "status", "code"),
    [
        (b"", JSON, 400, "malformed_request"),
        (b"{'model_id': 1}", JSON, 400, "malformed_request"),
        (b"\xff\xfe\xfd", JSON, 400, "malformed_request"),
        (b"[" * 100_000, JSON, 400, "malformed_request"),
        (b"[]", JSON, 422, "invalid_value"),
        (rb'{"model_id": "\ud800"}', JSON, 422, "invalid_model_id"),
        (rb'{"model_id": "a/b", "\ud800": 1}', JSON, 422, "invalid_value"),
        (b" " * (2**23 + 1), JSON, 413, "request_too_large"),
        (b'{"model_id": "a/b"}', {"Content-Type": "text/plain"}, 415, "unsupported_media_type"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_body_that_is_no_request_is_refused(service, content, headers, status, code):
    assert_problem(service.http.post("/optimize", content=content, headers=headers), status, code)


@pytest.mark.parametrize(
    ("method", "path", "status", "code"),
    [
        ("GET", "/nowhere", 404, "route_not_found"),
        ("GET", "/optimize", 405, "method_not_allowed"),
        ("GET", "/jobs/%00", 404, "job_not_found"),
        ("GET", "/jobs?status=done", 422, "invalid_value"),
        ("GET", "/jobs?state=failed", 422, "unknown_field"),
        ("GET", "/jobs?limit=0", 422, "invalid_value"),
        ("GET", "/jobs?cursor=99999999999999999999999", 422, "invalid_value"),
    ],
)
def test_other_errors_are_problem_details_too(service, method, path, status, code):
    assert_problem(service.http.request(method, path), status, code)


def test_a_local_folder_runs_only_under_a_model_root(service, models, tmp_path):
    (models / "works").mkdir()
    assert service.ended(service.submit(str(models / "works")))["status"] == "succeeded"
    outside = service.http.post("/optimize", json={"model_id": str(tmp_path)})
    assert_problem(outside, 403, "path_not_allowed")


def test_a_link_added_while_the_job_waits_is_refused_by_the_worker(service, models, tmp_path):
    (models / "changes").mkdir()
    held = service.held(service.submit("test/holds"))
    job_id = service.submit(str(models / "changes"))
    (models / "changes" / "config.json").symlink_to(tmp_path)
    held.release()
    assert service.ended(job_id)["error"]["code"] == "path_not_allowed"


def test_readiness_counts_workers_and_fails_without_storage(service):
    eventually(lambda: service.http.get("/readyz").json()["workers"] == 1)
    artifacts = service.home / "artifacts"
    artifacts.rename(service.home / "away")
    try:
        assert_problem(service.http.get("/readyz"), 503, "unavailable")
        assert service.http.get("/healthz").status_code == 200
    finally:
        (service.home / "away").rename(artifacts)


def test_the_openapi_document_is_whole_and_its_examples_are_valid(service):
    response = service.http.get("/openapi.json")
    document = response.json()
    referenced = {part.split('"')[0] for part in response.text.split("#/components/schemas/")[1:]}
    assert {"Problem", "OptimizeRequest"} <= referenced <= set(document["components"]["schemas"])
    body = document["paths"]["/optimize"]["post"]["requestBody"]["content"]["application/json"]
    assert [OptimizeRequest(**example["value"]) for example in body["examples"].values()]
    assert service.http.get("/docs").status_code == 200


def test_neither_the_api_nor_its_worker_has_loaded_a_model_library(service, succeeded):
    api = psutil.Process(service.process.pid)
    for process in (api, *api.children()):
        folders = {part for m in process.memory_maps() for part in Path(m.path).parts}
        assert "pydantic_core" in folders
        assert not folders & {"torch", "onnx", "onnxruntime", "numpy", "tokenizers"}


def test_pages_hold_each_job_once_while_jobs_come_and_go(tmp_path):
    with serving(tmp_path, "--workers=0") as service:
        with ThreadPoolExecutor(8) as pool:
            submitted = list(pool.map(service.submit, ["test/works"] * 24))
        everything = [job["id"] for job in service.http.get("/jobs").json()["jobs"]]
        assert sorted(everything) == sorted(submitted)

        seen, cursor = [], {}
        for _ in range(3):
            page = service.http.get("/jobs", params={"limit": 8, **cursor}).json()
            seen += [job["id"] for job in page["jobs"]]
            cursor = {"cursor": page["next"]}
            newest = service.submit("test/works")
            service.http.post(f"/jobs/{seen[-1]}/cancel")
            service.http.delete(f"/jobs/{seen[-1]}")
        assert (seen, page["next"]) == (everything, None)

        service.http.post(f"/jobs/{newest}/cancel")
        page = service.http.get("/jobs?status=cancelled&status=failed").json()
        assert [job["id"] for job in page["jobs"]] == [newest]
