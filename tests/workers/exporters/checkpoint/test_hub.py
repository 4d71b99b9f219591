import socket
import threading
import time
from email.utils import formatdate
from types import SimpleNamespace

import huggingface_hub.constants
import pytest

from onnxkiln.dashboard.advice import advice_for
from onnxkiln_workers.contract.errors import ErrorCode
from onnxkiln_workers.contract.progress import Download, Log, StageStarted
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.checkpoint import hub_faults
from onnxkiln_workers.pipeline.run import run_pipeline
from tests.checkpoints import edit_json, optimized, refusal, resolved
from tests.mock_commits import Account
from tests.mock_hub import Repo, serve_hub
from tests.zoo import build_model, save_model

MODEL = "acme/tiny"
WEIGHTS = "model.safetensors"


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The waits between attempts, noted and not waited."""
    noted = []
    monkeypatch.setattr(hub_faults, "time", SimpleNamespace(sleep=noted.append, time=time.time))
    return noted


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


def test_the_artifact_holds_neither_the_token_nor_the_hubs_address(
    hub, repo, tmp_path, monkeypatch
):
    repo.token = "hf_averysecrettoken"
    monkeypatch.setenv("HF_TOKEN", repo.token)
    output, _ = optimized(MODEL, tmp_path)
    content = b"".join(path.read_bytes() for path in output.rglob("*") if path.is_file())
    assert repo.commit.encode() in content
    assert repo.token.encode() not in content
    assert hub.url.encode() not in content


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
        ({"status": 404}, None, ErrorCode.MODEL_NOT_FOUND, "Check the spelling"),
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


@pytest.mark.parametrize(
    ("file", "faults", "expected"),
    [
        ("", [500, 503, 429], [1, 2, 4]),
        ("", [(429, {"Retry-After": 40}), (503, {"Retry-After": 7})], [40, 7]),
        ("", [(429, {"RateLimit": '"api";r=0;t=55'})], [55]),
        ("", [(429, {"Retry-After": "soon"}), (429, {"Retry-After": formatdate(0)})], [1, 2]),
        ("config.json", [(429, {"Retry-After": 9}), "drop"], [9, 2]),
        (WEIGHTS, [429, "drop"], [1, 2]),
        (WEIGHTS, [500], []),  # The client repeats this one itself.
    ],
)
def test_a_fault_that_passes_is_waited_out(repo, tmp_path, pauses, file, faults, expected):
    repo.faults, events = {file: list(faults)}, []
    folder = resolved(MODEL, tmp_path, events.append).folder
    assert (folder / WEIGHTS).read_bytes() == (repo.folder / WEIGHTS).read_bytes()
    assert (pauses, repo.faults[file]) == (expected, [])
    assert sum(isinstance(e, Log) and "Trying again" in e.message for e in events) == len(expected)


def test_retry_after_may_be_a_date(repo, tmp_path, pauses):
    due = time.time() + 300
    repo.faults = {"": [(429, {"Retry-After": formatdate(due, usegmt=True)})]}
    resolved(MODEL, tmp_path)
    assert due - time.time() - 1 <= pauses[0] <= 300


@pytest.mark.parametrize(
    ("file", "faults", "waits", "cause"),
    [
        ("", [500] * 9, 4, "it answered 500"),
        ("", [429] * 9, 4, "too many requests"),
        ("", [(429, {"Retry-After": 3600})], 0, "in 3,600 s"),
        ("", [400], 0, "it answered 400"),
        (WEIGHTS, ["drop"] * 9, 4, "cut short"),
    ],
)
def test_a_fault_that_stays_is_named_and_spoils_no_later_job(
    repo, tmp_path, pauses, file, faults, waits, cause
):
    repo.faults = {file: list(faults)}
    error = refusal(MODEL, tmp_path)
    assert (error.code, len(pauses)) == (ErrorCode.HUB_UNREACHABLE, waits)
    assert cause in error.message
    repo.faults = {}
    folder = resolved(MODEL, tmp_path).folder
    assert (folder / WEIGHTS).read_bytes() == (repo.folder / WEIGHTS).read_bytes()


def test_a_download_resumes_for_as_long_as_it_advances(hub, repo, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "DOWNLOAD_CHUNK_SIZE", 256)
    drops = len(hub_faults.PAUSES_SECONDS) + 2
    repo.faults = {WEIGHTS: ["drop"] * drops}
    folder = resolved(MODEL, tmp_path).folder
    assert (folder / WEIGHTS).read_bytes() == (repo.folder / WEIGHTS).read_bytes()
    assert len(set(hub.ranges)) == drops


@pytest.mark.parametrize("states_sizes", [True, False])
def test_a_model_too_large_is_refused_before_its_first_shard(
    hub, repo, tmp_path, monkeypatch, states_sizes
):
    (repo.folder / WEIGHTS).unlink()
    build_model("bert").save_pretrained(repo.folder, max_shard_size="150KB")
    needed = sum(path.stat().st_size for path in repo.folder.iterdir())
    (repo.folder / "pytorch_model.bin").write_bytes(bytes(needed))  # Unused, so it does not count.
    repo.states_sizes = states_sizes

    monkeypatch.setenv("ONNXKILN_MAX_MODEL_BYTES", str(needed * 3 // 4))
    for model in (MODEL, repo.folder):
        error = refusal(model, tmp_path)
        assert error.code == ErrorCode.MODEL_TOO_LARGE
        assert "ONNXKILN_MAX_MODEL_BYTES" in error.message
    assert not any(file.endswith(".safetensors") for file in hub.downloaded())

    monkeypatch.setenv("ONNXKILN_MAX_MODEL_BYTES", str(needed))
    assert resolved(MODEL, tmp_path).source.commit == repo.commit


@pytest.mark.parametrize(
    ("token", "code"),
    [
        (None, ErrorCode.MODEL_PRIVATE),
        ("hf_valid", ErrorCode.MODEL_NOT_FOUND),
        ("hf_revoked", ErrorCode.MODEL_PRIVATE),
    ],
)
def test_a_mistyped_id_is_told_to_check_the_spelling_first(hub, tmp_path, monkeypatch, token, code):
    hub.git.accounts["hf_valid"] = Account("acme")
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    error = refusal("acme/tniy", tmp_path)
    assert error.code == code
    assert error.message.split(". ")[1].startswith("Check the spelling of the id first")
    assert "spelling" in advice_for(error.code).split(". ")[0]


def test_a_missing_revision_has_its_own_code(repo, tmp_path):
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


@pytest.mark.parametrize(
    ("name", "saved_for", "task"),
    [
        ("bert", "text-classification", "text-classification"),
        ("wav2vec2", "automatic-speech-recognition", "automatic-speech-recognition"),
        ("bert", "fill-mask", "feature-extraction"),
        ("llama", "text-generation", "feature-extraction"),
    ],
)
def test_a_tag_for_features_drops_no_fine_tuned_head(hub, tmp_path, name, saved_for, task):
    folder = save_model(name, tmp_path / "repo", task=saved_for)
    hub.repos[MODEL] = Repo(folder, info={"pipeline_tag": "feature-extraction"})
    assert resolved(MODEL, tmp_path).source.task == task


def test_a_job_needs_the_hub_no_more_once_it_has_the_model(hub, repo, tmp_path):
    model = build_model("bert")
    # A near miss, for which the model is loaded a second time.
    model.encoder.layer[0].output.dense.bias.data += 5000
    model.save_pretrained(repo.folder)

    def emit(event):
        if event == StageStarted(stage="export"):
            del hub.repos[MODEL]

    request = OptimizeRequest(model_id=MODEL, benchmark=False)
    report = run_pipeline(request, tmp_path / "out", tmp_path / "scratch", emit)
    assert report.source.commit == repo.commit and "amplifies rounding" in " ".join(report.notes)
