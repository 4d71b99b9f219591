"""Each limit, lowered, on every way into a real server."""

import json
import socket

import pytest

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.jobs.submit.admission import check_limits
from tests.service.hooks import senders
from tests.service.processes import assert_problem, serving

JSON = {"Content-Type": "application/json"}
LIMITS = {
    "ONNXKILN_MAX_REQUEST_BYTES": 2000,
    "ONNXKILN_MAX_WEBHOOK_BYTES": 3000,
    "ONNXKILN_MAX_SAMPLES_BYTES": 4000,
    "ONNXKILN_MAX_JSON_DEPTH": 6,
    "ONNXKILN_MAX_WORKLOADS": 2,
    "ONNXKILN_MAX_BATCH_SIZE": 4,
    "ONNXKILN_MAX_LENGTH": 100,
    "ONNXKILN_MAX_WORKLOAD_TOKENS": 300,
    "ONNXKILN_MAX_SAMPLES": 3,
    "ONNXKILN_MAX_SAMPLE_CHARACTERS": 10,
}


def shapes(*workloads):
    return {"workloads": [{"name": f"w{i}", **one} for i, one in enumerate(workloads)]}


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    """The service, and a job that it took before its limits were lowered."""
    folder = tmp_path_factory.mktemp("limits")
    with serving(folder, "--workers=0") as before:
        earlier = before.submit("test/works", **shapes({"lengths": [500] * 8}))
    with serving(folder, "--workers=0", **LIMITS, **senders.SETTINGS) as service:
        yield service, earlier


@pytest.fixture
def service(started):
    return started[0]


@pytest.mark.parametrize(
    ("setting", "within", "past"),
    [
        ("WORKLOADS", shapes(*[{"batch_size": 1}] * 2), shapes(*[{"batch_size": 1}] * 3)),
        ("BATCH_SIZE", shapes({"batch_size": 4}), shapes({"batch_size": 5})),
        ("BATCH_SIZE", shapes({"lengths": [1] * 4}), shapes({"lengths": [1] * 5})),
        ("LENGTH", shapes({"lengths": [100]}), shapes({"lengths": [1, 101]})),
        (
            "LENGTH",
            shapes({"lengths": [1], "cache_length": 100}),
            shapes({"lengths": [1], "cache_length": 101}),
        ),
        (
            "WORKLOAD_TOKENS",
            shapes({"lengths": [100, 1, 1]}),
            shapes({"lengths": [100, 1, 1], "cache_length": 1}),
        ),
        ("SAMPLES", {"samples": list("abc")}, {"samples": list("abcd")}),
        ("SAMPLE_CHARACTERS", {"samples": [["a", "b" * 10]]}, {"samples": [["a", "b" * 11]]}),
    ],
)
def test_a_request_is_taken_at_a_limit_and_refused_past_it(service, setting, within, past):
    service.submit("test/works", **within)
    variable = f"ONNXKILN_MAX_{setting}"
    for response in (
        service.http.post("/optimize", json={"model_id": "test/works", **past}),
        service.http.post(**senders.ci(senders.new_commit(), **past)),
    ):
        detail = assert_problem(response, 422, "limit_exceeded")["detail"]
        assert f"limit is {LIMITS[variable]}." in detail
        assert f"{variable}." in detail


def test_the_dashboards_form_is_held_to_the_limits(service):
    page = service.http.post("/", data={"model_id": "test/works", "workloads": "long: 101"})
    assert "ONNXKILN_MAX_LENGTH" in page.text
    page = service.http.post("/", data={"model_id": "x" * 5000})
    assert page.status_code == 413
    assert "ONNXKILN_MAX_" in page.text


def test_a_stored_job_still_opens_but_does_not_run_again_past_a_lowered_limit(started):
    service, earlier = started
    assert service.job(earlier)["request"]["workloads"][0]["lengths"] == [500] * 8
    assert service.http.get(f"/ui/jobs/{earlier}").status_code == 200
    assert "ONNXKILN_MAX_BATCH_SIZE" in service.http.post(f"/ui/jobs/{earlier}/again").text


def test_the_defaults_refuse_no_workload_that_a_request_can_hold():
    largest = [{"batch_size": 1024}, {"lengths": [131_072] * 4, "cache_length": 131_072}]
    request = OptimizeRequest(model_id="a/b", **shapes(*largest * 16))
    check_limits(request, Settings())
    with pytest.raises(KilnError):
        check_limits(request, Settings(max_workloads=31))


@pytest.mark.parametrize(
    ("sender", "setting"),
    [
        (senders.huggingface, "ONNXKILN_MAX_WEBHOOK_BYTES"),
        (senders.github, "ONNXKILN_MAX_WEBHOOK_BYTES"),
        (senders.gitlab, "ONNXKILN_MAX_WEBHOOK_BYTES"),
        (senders.ci, "ONNXKILN_MAX_REQUEST_BYTES"),
    ],
)
def test_a_webhook_is_limited_in_size_and_depth(service, sender, setting):
    def post(extra):
        return service.http.post(**sender(senders.new_commit(), extra=extra))

    assert setting in assert_problem(post("x" * 3000), 413, "request_too_large")["detail"]
    deep = assert_problem(post(nested(6)), 400, "malformed_request")
    assert "ONNXKILN_MAX_JSON_DEPTH" in deep["detail"]
    assert post(nested(5)).status_code in (200, 202, 422)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_only_brackets_outside_strings_nest(service, encoding):
    def post(samples):
        body = json.dumps({"model_id": "test/works", "samples": samples}).encode(encoding)
        return service.http.post("/optimize", content=body, headers=JSON)

    assert post(["\\", '"[[[[[[[', "{{{{{{{"]).status_code == 202
    assert_problem(post(['"]]]]\\', nested(5)]), 400, "malformed_request")


def test_a_body_is_taken_at_the_limit_and_refused_past_it_without_a_stated_length(service):
    body = b'{"model_id": "test/works"}'.ljust(2000)
    assert service.http.post("/optimize", content=body, headers=JSON).status_code == 202
    chunked = service.http.post("/optimize", content=iter([body, b" "]), headers=JSON)
    assert_problem(chunked, 413, "request_too_large")


@pytest.mark.parametrize(
    ("path", "setting"),
    [("/optimize", b"ONNXKILN_MAX_REQUEST_BYTES"), ("/samples", b"ONNXKILN_MAX_SAMPLES_BYTES")],
)
def test_a_body_too_large_is_refused_before_it_is_sent(service, path, setting):
    url = service.http.base_url
    with socket.create_connection((url.host, url.port), timeout=120) as connection:
        connection.sendall(
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
            "Content-Type: application/json\r\nContent-Length: 1000000000\r\n\r\n".encode()
        )
        answer = connection.makefile("rb").read()
    assert answer.startswith(b"HTTP/1.1 413")
    assert setting in answer
