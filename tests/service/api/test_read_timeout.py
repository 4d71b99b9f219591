"""Requests that stop halfway, and slow ones that do not, on a real server with no worker."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.service.processes import PATIENCE_SECONDS, serving

LIMIT_SECONDS = 1.5
# Pieces come this often, for longer than the limit in all.
PAUSE_SECONDS, PIECES = 0.1, 20
HEAD = b"POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Type: %s\r\nContent-Length: 99\r\n\r\n"
HEALTH = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
STALLED = {
    "nothing": (b"", []),
    "half the headers": (HEALTH[:30], [408]),
    "half of a second request": (HEALTH + HEALTH[:30], [200, 408]),
    "no body": (HEAD % (b"/optimize", b"application/json"), [408]),
    "half a body": (HEAD % (b"/optimize", b"application/json") + b'{"model_id"', [408]),
    "half an upload": (HEAD % (b"/samples", b"multipart/form-data; boundary=b") + b"--b", [408]),
}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    variables = {"ONNXKILN_READ_TIMEOUT_SECONDS": LIMIT_SECONDS, "HF_HUB_OFFLINE": 1}
    with serving(folder, "--workers=0", **variables) as service:
        yield service
        assert "Traceback" not in service.log.read_text()


def connect(service):
    url = service.http.base_url
    return socket.create_connection((url.host, url.port), PATIENCE_SECONDS)


def until_closed(connection):
    with connection, connection.makefile("rb") as answers:
        return answers.read()


def statuses(answers):
    return [int(answer[:3]) for answer in answers.split(b"HTTP/1.1 ")[1:]]


def slowly(piece, count=PIECES):
    for _ in range(count):
        time.sleep(PAUSE_SECONDS)
        yield piece


def test_a_request_that_stops_is_told_why_and_closed(service):
    connections = {name: connect(service) for name in STALLED}
    for name, (sent, _) in STALLED.items():
        connections[name].sendall(sent)
    for name, (_, expected) in STALLED.items():
        answers = until_closed(connections[name])
        assert statuses(answers) == expected, name
        if expected:
            problem = json.loads(answers.rpartition(b"\r\n\r\n")[2])
            assert "ONNXKILN_READ_TIMEOUT_SECONDS" in problem["detail"]


def test_headers_that_never_end_are_cut_off(service):
    with connect(service) as connection, pytest.raises(ConnectionError):
        connection.sendall(HEALTH.removesuffix(b"\r\n"))
        for piece in slowly(b"X-More: 1\r\n", count=600):
            connection.sendall(piece)


def test_a_refused_body_is_taken_while_it_moves_and_closed_when_it_stops(service):
    connection = connect(service)
    connection.sendall(HEAD % (b"/optimize", b"text/plain"))
    for piece in slowly(b"x"):
        connection.sendall(piece)
    assert statuses(until_closed(connection)) == [415]


def test_a_slow_upload_a_long_poll_and_an_event_stream_outlast_the_limit(service):
    job_id = service.submit("test/works")
    with ThreadPoolExecutor() as pool:
        events = pool.submit(list, service.events(job_id))
        wait = {"json": {"model_id": "test/works"}, "headers": {"Prefer": "wait=2"}}
        poll = pool.submit(service.http.post, "/optimize", **wait)
        try:
            upload = service.http.post("/samples", content=slowly(b"A line of text\n"))
            poll.result()
        finally:
            service.http.post(f"/jobs/{job_id}/cancel")
    assert (upload.status_code, upload.json()["count"]) == (201, PIECES)
    assert (poll.result().status_code, poll.result().json()["status"]) == (202, "queued")
    assert events.result()[-1]["job"]["status"] == "cancelled"
