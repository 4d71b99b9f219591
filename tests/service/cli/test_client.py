"""Connections that break at the worst instant, which a killed server cannot be aimed at."""

import httpx
import pytest

from service.cli import client as module
from service.cli.client import Client

JOB = {"id": "1", "status": "succeeded", "finished_at": "now", "links": {}, "new_field": 1}


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setattr(module, "_PAUSE_SECONDS", 0)

    def make(*answers):
        requests, shown = [], []

        def answer(request):
            requests.append(request)
            if isinstance(response := answers[len(requests) - 1], Exception):
                raise response
            return response

        http = httpx.Client(base_url="http://kiln.test", transport=httpx.MockTransport(answer))
        return Client(http, 240, shown.append), requests, shown

    return make


def cut(content):
    yield content
    raise httpx.ReadError("cut")


def test_a_submission_whose_answer_is_lost_is_repeated_under_the_same_key(scripted):
    answers = (httpx.ReadError("cut"), httpx.Response(502), httpx.Response(202, json=JOB))
    client, requests, _ = scripted(*answers)
    assert client.submit({}).id == "1"
    assert len({request.headers["idempotency-key"] for request in requests}) == 1


@pytest.mark.parametrize(("status", "rest"), [(206, b"def"), (200, b"abcdef")])
def test_a_download_goes_on_where_it_was_cut(scripted, tmp_path, status, rest):
    answers = (httpx.Response(200, content=cut(b"abc")), httpx.Response(status, content=rest))
    client, requests, _ = scripted(*answers)
    client.download("1", tmp_path / "zip")
    assert (requests[1].headers["range"], (tmp_path / "zip").read_bytes()) == (
        "bytes=3-",
        b"abcdef",
    )


def test_events_resume_and_unknown_kinds_are_passed_over(scripted):
    client, requests, shown = scripted(
        httpx.Response(200, content=b'data: {"id": 1, "type": "new"}\n\ndata: {"id": 2, "ty'),
        httpx.Response(200, json=JOB | {"finished_at": None}),
        httpx.Response(200, content=b'data: {"id": 2, "type": "log", "message": "hi"}\n\n'),
        httpx.Response(200, json=JOB),
    )
    assert client.wait("1").status == "succeeded"
    assert (requests[2].headers["last-event-id"], [log.message for log in shown]) == ("1", ["hi"])
