import os
import socket

import pytest

from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.jobs.submit import source_ids as sources
from tests.mock_hub import Repo


@pytest.fixture(autouse=True)
def long_lookups(monkeypatch):
    monkeypatch.setattr(sources, "LOOKUP_SECONDS", 120)


def source(model_id, revision=None):
    return sources.identify([OptimizeRequest(model_id=str(model_id), revision=revision)])[0]


@pytest.mark.parametrize("settled", [0, 10**12], ids=["old files", "new files"])
def test_a_folders_hash_follows_names_and_contents_alone(tmp_path, monkeypatch, settled):
    monkeypatch.setattr(sources, "_SETTLED_NANOSECONDS", settled)
    file = tmp_path / "pooling" / "config.json"
    file.parent.mkdir()
    file.write_text("one")
    first, times = source(tmp_path), file.stat()
    (tmp_path / ".git").mkdir()
    (tmp_path / ".git" / "index").write_text("changes all the time")
    os.mkfifo(tmp_path / "pipe")
    os.utime(file, (1, 1))
    assert source(tmp_path) == first is not None

    file.write_text("two")
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    second = source(tmp_path)
    file.rename(file.with_name("other.json"))
    assert len({first, second, source(tmp_path), None}) == 4


def test_a_folder_whose_links_form_a_loop_has_no_hash(tmp_path):
    (tmp_path / "again").symlink_to(tmp_path)
    assert source(tmp_path) is None


def test_the_hub_is_asked_with_the_token_and_not_for_a_pinned_commit(hub, tmp_path, monkeypatch):
    repo = hub.repos["a/b"] = Repo(tmp_path, token="hf_averysecrettoken")
    assert (source("a/b", "f" * 40), hub.requests) == ("f" * 40, [])
    assert source("a/b") is None
    monkeypatch.setenv("HF_TOKEN", repo.token)
    assert (source("a/b"), source("a/b", "no-such-branch")) == (repo.commit, None)


def test_a_hub_that_never_answers_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(sources, "LOOKUP_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert source("a/b") is None


def test_a_graphs_hash_changes_with_its_external_data_and_its_config(tmp_path, monkeypatch):
    graph, data = tmp_path / "net.onnx", tmp_path / "weights" / "any name"
    data.parent.mkdir()
    for file in (graph, data):
        file.write_text("one")
    monkeypatch.setattr(sources, "_SETTLED_NANOSECONDS", 10**12)
    assert source(graph) is None  # A second write might not show in the files' times yet.
    monkeypatch.setattr(sources, "_SETTLED_NANOSECONDS", 0)
    hashes = [source(graph), source(graph)]
    for file in (data, tmp_path / "config.json", graph):
        file.write_text("another")
        hashes.append(source(graph))
    assert hashes[0] == hashes[1] and len(set(hashes) - {None}) == 4
