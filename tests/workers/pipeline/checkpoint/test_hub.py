import socket
import threading

import huggingface_hub.constants
import pytest

from tests.checkpoints import edit_json, refusal, resolved
from tests.mock_hub import Repo, serve_hub
from tests.zoo import build_model, save_model
from workers.contract.errors import ErrorCode
from workers.contract.progress import Download

MODEL = "acme/tiny"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serve_hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        yield hub


@pytest.fixture
def repo(hub, tmp_path):
    hub.repos[MODEL] = Repo(save_model("bert", tmp_path / "repo"))
    return hub.repos[MODEL]


def test_the_revision_is_pinned_and_only_the_needed_files_are_fetched(hub, repo, tmp_path):
    repo.info = {"tags": ["license:mit"]}
    (repo.folder / "onnx").mkdir()
    for extra in ("pytorch_model.bin", "tf_model.h5", "modeling.py", "onnx/tokenizer.json"):
        (repo.folder / extra).write_text("unused")

    source = resolved(MODEL, tmp_path, revision="main").source

    assert (source.model_id, source.commit, source.license) == (MODEL, repo.commit, "mit")
    assert all(repo.commit in path for _, path, _ in hub.requests if "/resolve/" in path)
    assert hub.downloaded() == {
        "config.json",
        "model.safetensors",
        "special_tokens_map.json",
        "tokenizer.json",
        "tokenizer_config.json",
    }


def test_the_token_reaches_every_request(hub, repo, tmp_path, monkeypatch):
    (repo.folder / "model.safetensors").unlink()
    build_model("bert").save_pretrained(repo.folder, max_shard_size="150KB")
    repo.token = "hf_secret"
    monkeypatch.setenv("HF_TOKEN", repo.token)

    resolved(MODEL, tmp_path).load()

    assert sum(file.endswith(".safetensors") for file in hub.downloaded()) > 1
    assert {header for _, _, header in hub.requests} == {"Bearer hf_secret"}


def test_a_download_reports_progress_while_it_runs(repo, tmp_path):
    save_model("bert", repo.folder, vocab_size=50_000)  # More than one chunk of the client's.
    size = (repo.folder / "model.safetensors").stat().st_size
    repo.pause = threading.Event()
    seen = []

    def emit(event):
        if isinstance(event, Download) and event.file == "model.safetensors":
            seen.append((event.done_bytes, event.total_bytes))
            if event.done_bytes:
                repo.pause.set()

    resolved(MODEL, tmp_path, emit)
    assert (seen[0], seen[-1]) == ((0, size), (size, size))
    assert 0 < seen[1][0] < size


def test_a_second_job_downloads_nothing_and_works_offline(hub, repo, tmp_path, monkeypatch):
    resolved(MODEL, tmp_path)
    hub.requests.clear()
    resolved(MODEL, tmp_path)
    assert hub.downloaded() == set()

    hub.requests.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert resolved(MODEL, tmp_path).source.commit == repo.commit
    assert refusal("acme/other", tmp_path).code == ErrorCode.HUB_UNREACHABLE
    assert hub.requests == []


@pytest.mark.parametrize(
    ("state", "token", "code", "advice"),
    [
        ({"status": 404}, None, ErrorCode.MODEL_NOT_FOUND, "Check the id"),
        ({"token": "right"}, None, ErrorCode.MODEL_PRIVATE, "set HF_TOKEN"),
        ({"token": "right"}, "hf_wrong", ErrorCode.MODEL_PRIVATE, "refused HF_TOKEN"),
        ({"token": "right", "gated": True}, None, ErrorCode.MODEL_GATED, "Accept its terms"),
        ({"token": "right", "gated": True}, "hf_wrong", ErrorCode.MODEL_GATED, "Accept its terms"),
        ({"status": 503}, None, ErrorCode.HUB_UNREACHABLE, "503"),
        ({"status": 200}, None, ErrorCode.HUB_UNREACHABLE, "HF_ENDPOINT"),
        ({"cut": "model.safetensors"}, None, ErrorCode.HUB_UNREACHABLE, "try again"),
    ],
)
def test_each_refusal_has_its_code(repo, tmp_path, monkeypatch, state, token, code, advice):
    vars(repo).update(state)
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    error = refusal(MODEL, tmp_path)
    assert error.code == code
    assert advice in error.message
    assert "hf_wrong" not in error.message


def test_a_missing_model_and_a_missing_revision_differ(repo, tmp_path):
    assert refusal("acme/other", tmp_path).code == ErrorCode.MODEL_NOT_FOUND
    assert refusal(MODEL, tmp_path, revision="v9").code == ErrorCode.REVISION_NOT_FOUND


def test_a_hub_that_does_not_listen_is_unreachable(hub, tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert refusal(MODEL, tmp_path).code == ErrorCode.HUB_UNREACHABLE


@pytest.mark.parametrize(
    ("config", "task", "code"),
    [
        ({"model_type": "mamba"}, None, ErrorCode.UNSUPPORTED_ARCHITECTURE),
        ({}, "object-detection", ErrorCode.UNSUPPORTED_TASK),
        ({}, "text-classification", ErrorCode.MISSING_HEAD),
    ],
)
def test_what_the_config_shows_is_refused_before_any_weights(
    hub, repo, tmp_path, config, task, code
):
    edit_json(repo.folder / "config.json", **config)
    assert refusal(MODEL, tmp_path, task=task).code == code
    assert hub.downloaded() == {"config.json"}


@pytest.mark.parametrize(
    ("name", "tag", "task"),
    [
        ("roberta", None, "fill-mask"),
        ("roberta", "sentence-similarity", "feature-extraction"),
        ("roberta", "text-to-video", "fill-mask"),
        ("t5", "text-generation", "text2text-generation"),
        ("llama", "text-ranking", "text-generation"),
    ],
)
def test_the_hubs_tag_counts_only_where_the_checkpoint_bears_it_out(hub, tmp_path, name, tag, task):
    hub.repos[MODEL] = Repo(save_model(name, tmp_path / "repo"), info={"pipeline_tag": tag})
    assert resolved(MODEL, tmp_path).source.task == task
