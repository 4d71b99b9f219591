"""One attempt, always to a receiver that the test has started on loopback."""

import asyncio
import shutil
import socket
import ssl
import subprocess

import pytest

from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.jobs.notify import sender as sending
from onnxkiln_workers.jobs.notify.outbox import Message, Outcome
from tests.service.receiver import CALLBACK_SECRET, receiving

NAME = "receiver.test"


def send(url):
    settings = Settings(callback_secret=CALLBACK_SECRET, callback_hosts=f"127.0.0.1, {NAME}")
    return asyncio.run(sending.send(Message("msg_1", "1", "callback", url, "{}"), settings))


@pytest.fixture
def receiver():
    with receiving() as receiver:
        yield receiver


@pytest.fixture
def looked_up(monkeypatch):
    """Every name is the receiver's, and none goes to a real resolver."""
    names, real = [], socket.getaddrinfo

    def getaddrinfo(host, port, *arguments, **options):
        names.append(host)
        return real("127.0.0.1", port, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return names


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_a_redirect_is_a_failure_and_is_not_followed(receiver, status):
    receiver.answers["/"] = [status]
    assert "not followed" in send(f"{receiver.url}/").error
    assert [request.path for request in receiver.requests] == ["/"]


def test_the_answer_says_whether_and_when_to_try_again(receiver):
    receiver.answers["/"] = [204, 500, 410, 429, None]
    done, broken, gone, busy, cut = (send(f"{receiver.url}/") for _ in range(5))
    assert done == Outcome(204)
    assert [outcome.final for outcome in (broken, gone, busy, cut)] == [False, True, False, False]
    assert (busy.retry_after_seconds, "broke off" in cut.error) == (120, True)


def test_a_receiver_that_never_answers_is_given_up_on(monkeypatch):
    monkeypatch.setattr(sending, "ATTEMPT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "in time" in send(f"http://127.0.0.1:{silent.getsockname()[1]}/").error


def test_a_name_is_looked_up_once_and_no_proxy_is_asked(receiver, looked_up, monkeypatch):
    with receiving() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        assert send(f"http://{NAME}:{receiver.port}/") == Outcome(200)
    assert [name for name in looked_up if name not in ("127.0.0.1", b"127.0.0.1")] == [NAME]
    assert (receiver.requests[0].headers["host"], proxy.requests) == (f"{NAME}:{receiver.port}", [])


def test_nothing_is_sent_where_the_address_rule_says_no(receiver, monkeypatch):
    monkeypatch.setattr(sending, "may_reach", lambda *_: False)
    outcome = send(f"{receiver.url}/")
    assert (outcome.final, receiver.requests) == (True, [])
    assert "ONNXKILN_CALLBACK_HOSTS" in outcome.error


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_the_certificate_must_be_for_the_name_in_the_url(tmp_path, looked_up, monkeypatch):
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -days 1"
    command += f" -subj /CN={NAME} -addext subjectAltName=DNS:{NAME} -keyout key -out cert"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    monkeypatch.setattr(sending, "_certificates", sending._certificates.__wrapped__)
    with receiving(tls) as receiver:
        assert send(f"https://{NAME}:{receiver.port}/") == Outcome(200)
        assert "certificate" in send(f"https://127.0.0.1:{receiver.port}/").error
    assert len(receiver.requests) == 1


def test_githubs_refusals_say_what_to_do_and_never_hold_the_token(receiver, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    settings = Settings(github_token="ghp_secret", github_api_url=receiver.url)
    message = Message("msg_1", "1", "github_status", "/statuses", "{}")
    receiver.answers["/statuses"] = [404, 422, 307]
    hidden, unknown, moved = (asyncio.run(sending.send(message, settings)) for _ in range(3))
    assert "write access" in hidden.error and "not followed" in moved.error
    assert (hidden.final, unknown.final, len(receiver.requests)) == (False, True, 3)
    assert "ghp_secret" not in repr((hidden, unknown, moved))
