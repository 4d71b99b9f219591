"""Uploads, from the files that a user sends to the samples that the pipeline gets."""

import io
import zipfile

import pytest
from PIL import Image

from tests.service.processes import SCRIPTED, assert_problem, serving

FORM = {"Content-Type": "multipart/form-data; boundary=cut"}
PART = b'--cut\r\nContent-Disposition: form-data; name="files"; filename="a.txt"\r\n\r\none\r\n'


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    limits = {"ONNXKILN_MAX_SAMPLES": 5, "ONNXKILN_MAX_SAMPLES_BYTES": 50_000}
    with serving(tmp_path_factory.mktemp("service"), **limits, **SCRIPTED) as service:
        yield service


def image(colour):
    file = io.BytesIO()
    Image.new("RGB", (8, 8), colour).save(file, "PNG")
    return f"{colour}.png", file.getvalue()


def zipped(*files):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as packed:
        for name, data in files:
            packed.writestr(name, data)
    return "all.zip", archive.getvalue()


def form(*files):
    return {"files": [("files", file) for file in files]}


@pytest.mark.parametrize(
    ("post", "kind", "count"),
    [
        (form(("mine.txt", b"one\ntwo\nthree\n")), "text", 3),
        (form(("mine.csv", b"sentence1;sentence2\r\na;b\r\nc;d\r\n")), "pairs", 2),
        (form(image("red"), image("blue")), "images", 2),
        (form(zipped(image("red"), image("blue"), image("green"))), "images", 3),
        ({"content": b"one\ntwo\n"}, "text", 2),
    ],
)
def test_an_upload_is_answered_with_what_was_understood(service, post, kind, count):
    response = service.http.post("/samples", **post)
    upload = response.json()
    assert (response.status_code, upload["kind"], upload["count"]) == (201, kind, count)
    assert service.http.get(response.headers["location"]).json() == upload


def test_the_pipeline_gets_the_samples_whether_uploaded_or_in_the_request(service):
    upload_id = service.http.post("/samples", **form(("a.txt", b"hot\ncold\n"))).json()["id"]
    for samples in (upload_id, ["hot", "cold"]):
        events = list(service.events(service.submit("test/works", samples=samples)))
        assert f"samples {upload_id}" in [event.get("message") for event in events]
        assert events[-1]["job"]["request"]["samples"] == upload_id


@pytest.mark.parametrize(
    ("post", "status", "code", "cause"),
    [
        ({"content": b""}, 422, "invalid_samples", ""),
        (form(("broken.png", b"no image")), 422, "invalid_samples", "broken.png"),
        (form(("a.txt", b"one\n" * 6)), 422, "invalid_samples", "ONNXKILN_MAX_SAMPLES"),
        (form(*[image("red")] * 11), 422, "invalid_samples", "ONNXKILN_MAX_SAMPLES"),
        (form((None, b"samples.txt")), 422, "invalid_samples", "files=@"),
        (form(("a.txt", bytes(50_001))), 413, "request_too_large", "ONNXKILN_MAX_SAMPLES_BYTES"),
        ({"content": PART + PART, "headers": FORM}, 400, "malformed_request", "last boundary"),
        ({"content": b"no form", "headers": FORM}, 400, "malformed_request", "multipart"),
        ({"headers": {"Content-Type": "multipart/form-data"}}, 400, "malformed_request", "bound"),
    ],
)
def test_a_wrong_upload_is_refused_with_its_cause(service, post, status, code, cause):
    before = service.stored("artifacts")
    assert cause in assert_problem(service.http.post("/samples", **post), status, code)["detail"]
    assert service.stored("artifacts") == before


TABLE = ("a.csv", b"prompt,review\nSay it,Good\nSay more,\n")


def test_an_upload_reads_the_named_column_and_a_request_cannot_choose_another(service):
    refused = assert_problem(service.http.post("/samples", **form(TABLE)), 422, "invalid_samples")
    assert "text_column" in refused["detail"]
    column = {"text_column": "review"}
    as_lines = service.http.post("/samples", content=b"Good").json()
    upload = service.http.post("/samples", data=column, **form(TABLE)).json()
    assert upload == service.http.post("/samples", params=column, content=TABLE[1]).json()
    assert upload == service.http.get(f"/samples/{as_lines['id']}").json()
    file = upload["sample_file"]
    assert (file["columns"], file["left_out"]["no_text"]) == (["review"], 1)

    events = list(service.events(service.submit("test/works", samples=upload["id"], **column)))
    assert "columns ['review']" in [event.get("message") for event in events]
    for samples, code in [
        (upload["id"], "invalid_samples"),
        (["a"], "invalid_value"),
        (None, "invalid_value"),
    ]:
        body = {"model_id": "test/works", "samples": samples, "text_column": "prompt"}
        assert_problem(service.http.post("/optimize", json=body), 422, code)


def test_an_unknown_upload_is_refused_on_submission(service):
    response = service.http.post("/optimize", json={"model_id": "a/b", "samples": "unknown"})
    assert_problem(response, 422, "samples_not_found")
    assert_problem(service.http.get("/samples/%00"), 422, "samples_not_found")
