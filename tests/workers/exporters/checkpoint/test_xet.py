"""Downloads and pushes over Xet, through the real hf_xet."""

import hashlib
import os
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.progress import Download, Log
from onnxkiln_workers.exporters.checkpoint import hub_faults
from onnxkiln_workers.exporters.checkpoint.hub import hub_repository
from onnxkiln_workers.jobs.publish import local
from onnxkiln_workers.jobs.publish.faults import PushFailed, explaining
from tests.mock_hub import Repo, serve_hub
from tests.mock_xet import CHUNK_BYTES
from tests.workers.jobs.publish.artifacts import FILES, TOKEN, open_accounts, write_artifact

pytestmark = pytest.mark.filterwarnings("ignore:hf_xet.*is deprecated")
MODEL, WEIGHTS, PUSHED = "acme/tiny", "model.safetensors", "acme/tiny-onnx"
CONTENT = os.urandom(4 * CHUNK_BYTES + 1)
# The client tries twice by itself (see conftest.py), so it hides a lone fault.
TWICE, ALWAYS = 2, 50


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    noted = []
    for module in (hub_faults, local):
        monkeypatch.setattr(module, "time", SimpleNamespace(sleep=noted.append, time=time.time))
    return noted


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (folder := tmp_path / "repo").mkdir()
    (folder / WEIGHTS).write_bytes(CONTENT)
    with serve_hub() as hub:
        hub.repos[MODEL] = Repo(folder, xet=True)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.delenv("ONNXKILN_PUBLISH_TOKEN", raising=False)
        monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
        yield hub


@pytest.fixture
def push(hub, tmp_path, monkeypatch):
    open_accounts(hub, monkeypatch).xet = hub.xet
    write_artifact(tmp_path / "out", FILES | {"model.onnx": CONTENT})
    return lambda: local.publish_folder(tmp_path / "out", PUSHED, lambda _: None)


def download(emit=lambda _: None):
    return hub_repository(MODEL, None, emit).fetch(WEIGHTS).read_bytes()


def failure(call):
    with pytest.raises(KilnError) as caught:
        call()
    assert "127.0.0.1" not in caught.value.message
    return caught.value


def test_weights_arrive_over_xet_which_never_sees_the_token(hub):
    hub.repos[MODEL].token, events = TOKEN, []
    assert download(events.append) == CONTENT
    assert (hub.xet.served, hub.downloaded()) == (["grant", "reconstruction", "xorb"], set())
    assert events[-1] == Download(file=WEIGHTS, done_bytes=len(CONTENT), total_bytes=len(CONTENT))
    assert not any(TOKEN in str(given) for _, path, given in hub.requests if path[:5] == "/xet/")


@pytest.mark.parametrize(
    ("route", "faults", "said"),
    [
        ("grant", [503], "it answered 503"),
        ("grant", [429], "it answered 429"),
        ("grant", ["lose"], "ConnectionError"),
        ("reconstruction", [401], "Xet storage answered 401"),
        ("reconstruction", [429] * TWICE, "Xet storage answered 429"),
        ("reconstruction", ["lose"] * TWICE, "Xet storage could not be reached"),
        ("xorb", [403] * TWICE, "Xet storage answered 403"),
        ("xorb", [500] * TWICE, "Xet storage answered 500"),
        ("xorb", ["drop"] * TWICE, "Xet storage broke the transfer off"),
    ],
)
def test_a_fault_that_passes_is_waited_out(hub, pauses, route, faults, said):
    hub.xet.faults, events = {route: list(faults)}, []
    assert download(events.append) == CONTENT
    (warning,) = (event.message for event in events if isinstance(event, Log))
    assert said in warning and pauses == [1]


@pytest.mark.parametrize(
    ("route", "fault", "waits", "cause", "way_out"),
    [
        ("grant", 503, 4, "answered 503", "Try again later"),
        ("reconstruction", 401, 1, "answered 401", "HF_HUB_DISABLE_XET=1"),
        ("reconstruction", 404, 0, "answered 404", "HF_HUB_DISABLE_XET=1"),
        ("reconstruction", 429, 4, "too many requests", "Try again later"),
        ("reconstruction", "lose", 1, "could not be reached", "firewall"),
        ("xorb", 404, 0, "answered 404", "HF_HUB_DISABLE_XET=1"),
        ("xorb", 503, 4, "answered 503", "Try again later"),
        ("xorb", "drop", 4, "broke the transfer off", "HF_HUB_DISABLE_XET=1"),
    ],
)
def test_a_fault_that_stays_is_named_and_plain_http_gets_past_it(
    hub, pauses, monkeypatch, route, fault, waits, cause, way_out
):
    hub.xet.faults = {route: [fault] * ALWAYS}
    error = failure(download)
    assert (error.code, len(pauses)) == (ErrorCode.HUB_UNREACHABLE, waits)
    assert cause in error.message and way_out in error.message and "network" not in error.message
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    assert download() == CONTENT


@pytest.mark.parametrize("xet", [True, False])
def test_a_full_disk_is_named_and_not_tried_again(hub, tmp_path, pauses, xet):
    hub.repos[MODEL].xet = xet
    (blobs := tmp_path / "cache/models--acme--tiny/blobs").mkdir(parents=True)
    (blobs / f"{hashlib.sha256(CONTENT).hexdigest()}.incomplete").symlink_to("/dev/full")
    error = failure(download)
    assert (error.code, pauses, "xorb" in hub.xet.served) == (ErrorCode.DISK_FULL, [], xet)
    assert "HF_HOME" in error.message


@pytest.mark.parametrize(
    ("text", "code", "said"),
    [
        ("No space left on device (os error 28)", ErrorCode.DISK_FULL, "is full"),
        ("Disk quota exceeded (os error 122)", ErrorCode.DISK_FULL, "is full"),
        ("Permission denied (os error 13)", ErrorCode.STORAGE_UNUSABLE, "Permission denied"),
        ("Connection reset by peer (os error 104)", ErrorCode.HUB_UNREACHABLE, "transfer off"),
    ],
)
def test_the_number_in_an_io_error_tells_the_disk_from_the_connection(text, code, said):
    def transfer():
        raise OSError(f"I/O error: IO Error: {text}")

    error = failure(lambda: hub_faults.HubCalls(MODEL, None, False, lambda _: None).fetch(transfer))
    assert error.code == code and said in error.message
    with pytest.raises(PushFailed) as pushing, explaining(TOKEN, "HF_TOKEN"):
        transfer()
    assert said in pushing.value.message
    assert (pushing.value.retry == "soon") == (code == ErrorCode.HUB_UNREACHABLE)


@pytest.mark.parametrize(
    ("route", "faults", "attempts"),
    [
        ("put_xorb", [], 1),
        ("grant", [503], 2),
        ("put_xorb", [401], 2),
        ("put_xorb", [429] * TWICE, 2),
        ("put_xorb", ["lose"] * TWICE, 2),
        ("put_shard", [503] * TWICE, 2),
    ],
)
def test_a_push_goes_over_xet_and_waits_out_a_fault(hub, push, route, faults, attempts):
    hub.xet.faults = {route: list(faults)}
    assert push().attempts == attempts
    assert hub.git.repos[PUSHED].files["model.onnx"] == CONTENT
    assert hub.git.stored == {}


@pytest.mark.parametrize(
    ("route", "fault", "waits", "said"),
    [
        ("grant", 401, 0, "Check that HF_TOKEN is valid"),
        ("put_xorb", 404, 0, "answered 404. Try again, and if it fails again, set HF_HUB_DISABLE"),
        ("put_xorb", 429, 4, "too many requests. Try again later"),
        ("put_shard", 500, 4, "answered 500. Try again later"),
    ],
)
def test_a_push_that_keeps_failing_names_the_cause(hub, push, pauses, route, fault, waits, said):
    hub.xet.faults = {route: [fault] * ALWAYS}
    assert said in failure(push).message
    assert len(pauses) == waits and "model.onnx" not in hub.git.repos[PUSHED].files
