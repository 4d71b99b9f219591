"""Connections that break at the worst instant, which a killed server cannot be aimed at."""

import pickle
from types import SimpleNamespace

import httpx
import pytest
from pydantic import ValidationError

from onnxkiln.library import connection as module
from onnxkiln.library import remote
from onnxkiln.library.connection import Connection
from onnxkiln.library.failures import WrongUsage
from onnxkiln.library.tolerance import tolerant
from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.contract.progress import StageStarted
from onnxkiln_workers.contract.report import Report
from onnxkiln_workers.reporting.markdown import render
from onnxkiln_workers.reporting.summary import summarize
from tests.workers.reporting.lower_precision import lowered_report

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
        return Connection(http, 240, shown.append), requests, shown

    return make


def cut(content):
    yield content
    raise httpx.ReadError("cut")


def test_a_submission_whose_answer_is_lost_is_repeated_under_the_same_key(scripted):
    answers = (httpx.ReadError("cut"), httpx.Response(502), httpx.Response(202, json=JOB))
    client, requests, _ = scripted(*answers)
    assert client.submit({}).id == "1"
    assert len({request.headers["idempotency-key"] for request in requests}) == 1


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    clock = SimpleNamespace(sleep=taken.append, monotonic=lambda: sum(taken))
    monkeypatch.setattr(module, "time", clock)
    return taken


def full(seconds):
    problem = {"code": "queue_full", "detail": "The queue is full."}
    return httpx.Response(429, json=problem, headers={"Retry-After": seconds})


def test_a_full_queue_is_waited_for_as_long_as_it_asks(scripted, pauses):
    proxy = httpx.Response(429, headers={"Retry-After": "7"})
    client, requests, shown = scripted(full("60"), proxy, httpx.Response(202, json=JOB))
    assert (client.submit({}).id, pauses) == ("1", [60, 7])
    assert len({request.headers["idempotency-key"] for request in requests}) == 1
    assert [log.message for log in shown] == ["The queue is full. Trying again for 240 s."]


def test_a_queue_that_stays_full_fails_with_its_own_code_and_is_no_wrong_usage(scripted, pauses):
    client, _, _ = scripted(full("200"), full("200"), full("200"))
    with pytest.raises(KilnError, match="--reconnect-seconds") as caught:
        client.submit({})
    assert (caught.type, caught.value.code, pauses) == (KilnError, "queue_full", [200, 40])


def test_a_deadline_ends_the_wait_for_a_service_that_is_away(scripted, pauses, monkeypatch):
    client, _, _ = scripted(*[httpx.ReadError("cut")] * 20)
    monkeypatch.setattr(module, "_PAUSE_SECONDS", 1)
    client.deadline = 3
    with pytest.raises(TimeoutError):
        client.wait("1")
    assert sum(pauses) == 3


@pytest.mark.parametrize(
    ("last", "code", "looks"),
    [
        ({"status": "published", "url": "there"}, None, 300),
        ({"status": "superseded"}, None, 300),
        ({"status": "failed", "error": "Refused."}, "publish_failed", 300),
        ({"status": "pending", "error": "Away."}, "publish_failed", 300 + 240),
    ],
)
def test_a_push_is_awaited_for_ever_unless_it_keeps_failing(
    scripted, pauses, monkeypatch, last, code, looks
):
    def answer(push):
        publication = {"repository": "a/b"} | push
        return httpx.Response(200, json=JOB | {"verdict": "passed", "publication": publication})

    monkeypatch.setattr(remote, "time", module.time)
    monkeypatch.setattr(module, "_PAUSE_SECONDS", 1)
    client, _, shown = scripted(*map(answer, [{"status": "pending"}] * 300 + [last] * 300))
    error = remote.failure(remote.await_push(client, client.job("1")))
    assert (error and error.code, sum(pauses)) == (code, looks)
    assert len(shown) <= 2 and shown[0].message == "Publishing to a/b."


def test_an_upload_is_sent_whole_again_and_a_proxys_limit_is_named(scripted):
    client, requests, _ = scripted(httpx.WriteError("cut"), httpx.Response(413))
    with pytest.raises(WrongUsage, match="proxy"):
        client.upload("a.txt", b"the texts", None)
    assert b"the texts" in requests[1].content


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


def test_a_lost_worker_is_told_of_once_while_the_stream_only_pings(scripted):
    running = JOB | {"status": "running", "finished_at": None}
    lost = running | {"worker_lost_at": "then"}
    again = b'data: {"id": 1, "type": "log", "message": "again"}\n\n'
    client, _, shown = scripted(
        httpx.Response(200, content=b": ping - 12:00\n\n" * 3 + again),
        *(httpx.Response(200, json=job) for job in (running, lost, lost, JOB)),
    )
    assert client.wait("1").status == "succeeded"
    assert [log.message for log in shown] == [module._WORKER_LOST, "again"]


def test_names_of_a_newer_service_are_shown_as_they_come(scripted):
    gate = {"gate": "max_watts", "verdict": "warned", "limit": 1, "message": "Warm."}
    client, _, shown = scripted(
        httpx.Response(200, content=b'data: {"type": "stage_started", "stage": "publish"}\n\n'),
        httpx.Response(200, json=JOB | {"gates": [gate]}),
    )
    gates = client.wait("1").gates
    assert [(isinstance(event, StageStarted), event.stage) for event in shown] == [
        (True, "publish")
    ]

    newer = lowered_report(
        dropped_passes=[{"name": "clean-up", "reason": "Slow."}], stage_seconds={"export": 1}
    ).model_dump_json()
    for known, new in {
        '"mean_cosine"': '"word_error_rate"',
        '"clean-up"': '"gelu-fusion"',
        '"export"': '"publish"',
        '"int8"': '"fp8"',
        '"cpu","threads"': '"webgpu","threads"',
        '"cache_length":': '"frames":3,"cache_length":',
        '"error":null': '"error":{"code":"too_warm","message":""}',
    }.items():
        assert known in newer
        newer = newer.replace(known, new)
    report = tolerant(Report).model_validate_json(newer)
    assert pickle.loads(pickle.dumps(report)) == report
    for text in (summarize(report, None, gates), render("a/b", report, gates, None)):
        for words in ("word_error_rate 0.9971", "gelu-fusion: Slow.", "1 in fp8", "warned"):
            assert words in text.replace("\\", "")
    with pytest.raises(ValidationError):
        tolerant(Report).model_validate_json(newer.replace('_version":1', '_version":2'))
