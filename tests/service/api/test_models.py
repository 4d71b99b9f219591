"""Uploaded models, from the files that a user sends to the folder that the pipeline gets."""

import io
import json
import stat
import zipfile

import pytest

from tests.service.processes import SCRIPTED, assert_problem, serving

KEY = "a-key-for-uploads"
GRAPH = ("tiny net.onnx", b"graph")
DATA = ("weights/onnx::MatMul_7", b"data")
FOLDER = [("mini/onnx/model.onnx", b"graph"), ("mini/config.json", b"{}")]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    limits = {"ONNXKILN_MAX_UPLOAD_FILES": 4, "ONNXKILN_MAX_UPLOAD_BYTES": "300kB"}
    folder = tmp_path_factory.mktemp("service")
    with serving(folder, key=KEY, ONNXKILN_API_KEYS=KEY, **limits, **SCRIPTED) as service:
        yield service


def zipped(*files):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as packed:
        for name, data in files:
            packed.writestr(name, data)
    return "all.zip", archive.getvalue()


def link(name):
    entry = zipfile.ZipInfo(name)
    entry.external_attr = (stat.S_IFLNK | 0o777) << 16
    return entry, "../elsewhere"


def form(*files):
    return {"files": [("files", file) for file in files]}


def upload(service, *files):
    response = service.http.post("/models", **form(*files))
    assert response.status_code == 201, response.text
    assert service.http.get(response.headers["location"]).json() == response.json()
    return response.json()["id"]


def seen_by_the_pipeline(service, model_id):
    events = list(service.events(service.submit(model_id)))
    assert events[-1]["job"]["request"]["model_id"] == model_id
    said = (event.get("message", "") for event in events)
    return json.loads(next(one for one in said if one.startswith("source ")).partition(" ")[2])


def test_the_id_depends_on_the_files_and_not_on_how_they_came(service):
    first = upload(service, GRAPH, DATA)
    stored = service.stored("artifacts")
    assert first.startswith("upload:") and first.endswith("/tiny-net.onnx")
    assert upload(service, DATA, GRAPH) == upload(service, zipped(GRAPH, DATA)) == first
    cluttered = zipped(*((f"top/{n}", d) for n, d in (GRAPH, DATA)), ("__MACOSX/top/._a", b""))
    assert service.http.post("/models", content=cluttered[1]).json()["id"] == first
    from_windows = zipped(GRAPH, ("weights\\", b""), (DATA[0].replace("/", "\\"), DATA[1]))
    assert upload(service, from_windows) == first
    assert service.stored("artifacts") == stored
    assert upload(service, GRAPH, (DATA[0], b"other")) != first


@pytest.mark.parametrize(
    ("files", "name", "contents"),
    [
        ([GRAPH, DATA], "tiny net.onnx", {GRAPH[0]: "graph", DATA[0]: "data"}),
        (FOLDER, "mini", {"onnx/model.onnx": "graph", "config.json": "{}"}),
        ([("a.onnx", b"a"), ("b.onnx", b"b")], "a", {"a.onnx": "a", "b.onnx": "b"}),
    ],
)
def test_the_pipeline_gets_the_upload_and_nothing_else(service, files, name, contents):
    assert seen_by_the_pipeline(service, upload(service, *files)) == [name, contents]
    assert service.stored("scratch") == []


def test_a_job_on_an_upload_is_reused_and_found_by_its_name(service):
    model_id = upload(service, ("searched.onnx", b"one"))
    first = service.ended(service.submit(model_id))
    again = service.ended(service.submit(upload(service, ("searched.onnx", b"one"))))
    changed = service.ended(service.submit(upload(service, ("searched.onnx", b"two"))))
    assert (again["reused_from"], changed["reused_from"]) == (first["id"], None)
    assert len(service.http.get("/jobs", params={"q": "searched"}).json()["jobs"]) == 3
    download = service.http.head(first["links"]["artifact"])
    assert 'filename="searched-onnx.zip"' in download.headers["content-disposition"]


@pytest.mark.parametrize(
    ("post", "code", "cause"),
    [
        (form(("config.json", b"{}")), "invalid_upload", "no .onnx file"),
        (form(("model.onnx", b"")), "invalid_upload", "empty"),
        (form(GRAPH, ("../data", b"")), "invalid_upload", "'../data' is no path inside"),
        (form(zipped(GRAPH, ("/data", b""))), "invalid_upload", "'/data' is no path inside"),
        (form(zipped(GRAPH, ("a\\..\\..\\b", b""))), "invalid_upload", "no path inside"),
        (form(GRAPH, ("n" * 256, b"")), "invalid_upload", "short relative path"),
        (form(GRAPH, (f"./{GRAPH[0]}", b"again")), "invalid_upload", "twice"),
        (form(GRAPH, DATA, ("weights", b"")), "invalid_upload", "both a file and a folder"),
        (form(zipped(GRAPH, link("data"))), "invalid_upload", "'data' is a link"),
        (form(("cut.zip", zipped(GRAPH)[1][:-30])), "invalid_upload", "incomplete"),
        (form(("cut.zip", zipped(GRAPH)[1][10:])), "invalid_upload", "incomplete"),
        ({"content": zipped(GRAPH)[1][10:]}, "invalid_upload", "incomplete"),
        ({"content": GRAPH[1]}, "invalid_upload", "files=@model.onnx"),
        (form((None, b"model.onnx")), "invalid_upload", "files=@model.onnx"),
        (form(*[(f"{n}.onnx", b"x") for n in range(5)]), "limit_exceeded", "MAX_UPLOAD_FILES"),
        (form(zipped(*[(f"{n}.onnx", b"x") for n in range(5)])), "limit_exceeded", "5 files"),
        (form(zipped(("a.onnx", bytes(300_001)))), "limit_exceeded", "300,001 bytes"),
        (form(("a.onnx", bytes(300_001))), "request_too_large", "ONNXKILN_MAX_UPLOAD_BYTES"),
    ],
)
def test_a_wrong_upload_is_refused_with_its_cause_and_leaves_nothing(service, post, code, cause):
    before, status = service.stored("artifacts"), 413 if code == "request_too_large" else 422
    assert cause in assert_problem(service.http.post("/models", **post), status, code)["detail"]
    assert (service.stored("artifacts"), service.stored("scratch")) == (before, [])


def test_an_upload_needs_the_key(service):
    response = service.http.post("/models", **form(GRAPH), headers={"Authorization": ""})
    assert_problem(response, 401, "unauthorized")


def test_an_id_serves_only_for_what_was_uploaded(service):
    model_id = upload(service, GRAPH)
    response = service.http.post("/optimize", json={"model_id": model_id + "2"})
    assert "POST /models" in assert_problem(response, 422, "model_not_found")["detail"]
    assert_problem(service.http.get("/models/%00"), 422, "model_not_found")
    for field in ({"samples": model_id}, {"revision": "main"}):
        response = service.http.post("/optimize", json={"model_id": model_id, **field})
        assert_problem(response, 422, "invalid_value")
