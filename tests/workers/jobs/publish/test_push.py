"""Pushes from a folder, through the Hub's real client."""

import os
import zipfile
from itertools import count
from pathlib import Path

import pytest
import yaml
from huggingface_hub import constants

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.checkpoint import hub_faults
from onnxkiln_workers.jobs.publish.local import check_push, publish_folder
from tests.mock_commits import MAX_PLAIN_BYTES
from tests.workers.jobs.publish.artifacts import (
    FILES,
    READER,
    TOKEN,
    files_in,
    open_accounts,
    published,
    write_artifact,
)

NAME = "acme/b-onnx"


@pytest.fixture
def git(hub, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(hub_faults, "PAUSES_SECONDS", (0, 0))
    return open_accounts(hub, monkeypatch)


@pytest.fixture
def artifact(tmp_path):
    folders = (tmp_path / f"out {number}" for number in count())

    def write(*arguments, **source):
        write_artifact(folder := next(folders), *arguments, **source)
        return folder

    return write


def publish(folder, name=NAME):
    return publish_folder(folder, name, lambda _: None)


def refusal(call, *arguments):
    with pytest.raises(KilnError) as caught:
        call(*arguments)
    return f"{caught.value.code}: {caught.value.message}"


def check(model_id="a/b", publish=NAME, **fields):
    said = []
    check_push(OptimizeRequest(model_id=model_id, publish=publish, **fields), said.append)
    return [log.message for log in said]


def test_a_new_repository_is_private_and_gets_the_artifact_in_one_commit(git, artifact):
    weights = os.urandom(MAX_PLAIN_BYTES + 1)
    folder = artifact(FILES | {"model.onnx_data": weights, "1_Pooling/empty.json": b""})
    whole = files_in(folder)
    (folder / ".env").write_text("no part of it")
    done = publish(folder)
    repo = git.repos[NAME]
    assert (repo.private, len(repo.commits), published(repo)) == (True, 2, whole)
    assert set(git.stored.values()) == {weights, FILES["model.onnx"]}
    assert (done.commit, done.url) == (repo.head, f"{git.url}/{NAME}/tree/{repo.head}")
    assert done.attempts == 1
    assert (publish(folder).commit, len(repo.commits)) == (done.commit, 2)


def test_a_real_artifact_of_an_earlier_release_arrives_with_its_card(git, tmp_path):
    with zipfile.ZipFile(Path(__file__).parents[3] / "stored/schema-3.zip") as stored:
        name = next(n for n in stored.namelist() if n.endswith(".zip") and "samples" not in n)
        zipfile.ZipFile(stored.open(name)).extractall(folder := tmp_path / "out")
    publish(folder)
    assert published(git.repos[NAME]) == files_in(folder)
    card = yaml.safe_load(git.repos[NAME].files["README.md"].split(b"---")[1])
    assert (card["base_model"], card["library_name"]) == ("example/tiny-bert", "optimum")


def test_our_stale_files_go_and_all_others_stay(git, artifact):
    theirs = {"notes.txt": b"mine", "other/model.onnx": b"mine", "vocab.txt": b"same"}
    repo = git.repo(NAME, theirs | {".gitignore": b"*.onnx"})
    stale = {"old.onnx": b"1", "old.json": b"2", "edited.json": b"3", "vocab.txt": b"same"}
    publish(artifact(FILES | stale))
    repo.add({"edited.json": b"mine", "config.json": None})
    newer = artifact(FILES | {"model.onnx": b"newer"}, model_id="a/c")
    edited, replaced = publish(newer).notes
    kept = theirs | {".gitignore": b"*.onnx", "edited.json": b"mine"}
    assert (published(repo), repo.private) == (kept | files_in(newer), False)
    assert ("edited.json" in edited, "a/b" in replaced) == (True, True)
    repo.add({"edited.json": b"3"})  # It is theirs now, whatever it holds.
    publish(artifact())
    assert "edited.json" in repo.files


@pytest.mark.parametrize("ours_at_first", [False, True])
def test_someone_elses_readme_stays_until_they_delete_it(git, artifact, ours_at_first):
    repo = git.repo(NAME)
    if ours_at_first:
        publish(artifact())
    repo.add({"README.md": b"mine"})
    for card in (b"second", b"third"):
        (note,) = publish(artifact(FILES | {"README.md": card})).notes
        assert (repo.files["README.md"], repo.files["README.onnxkiln.md"]) == (b"mine", card)
        assert "README.onnxkiln.md" in note
    repo.add({"README.md": None})
    publish(last := artifact())
    assert published(repo) == files_in(last)


@pytest.mark.parametrize(
    "path", ["model.onnx", "config.json", "config.json/inner", "1_Pooling", ".onnxkiln.json"]
)
def test_a_file_in_the_way_stops_the_whole_push(git, artifact, path):
    repo = git.repo(NAME, {path: b"mine"})
    said = refusal(publish, artifact(FILES | {"1_Pooling/config.json": b"{}"}))
    assert f"what onnxkiln did not push: {path}." in said
    assert (len(repo.commits), git.stored) == (1, {})


def test_weights_that_someone_replaces_during_a_push_are_not_overwritten(git, artifact):
    publish(artifact())
    repo = git.repos[NAME]
    git.faults["commit"] = [lambda: repo.add({"model.onnx": b"mine"})]
    said = refusal(publish, artifact(FILES | {"model.onnx": b"newer"}))
    assert "someone has edited since onnxkiln pushed: model.onnx" in said
    assert repo.files["model.onnx"] == b"mine"


def test_beside_its_source_the_artifact_has_a_folder_of_its_own(git, artifact):
    source = {"config.json": b"source", "README.md": b"source", "model.safetensors": b"source"}
    repo = git.repo("acme/b", source)
    assert check("ACME/b", "acme/b") == []
    done = publish(folder := artifact(model_id="ACME/b"), "acme/b")
    assert published(repo) == source | {f"onnx/{p}": data for p, data in files_in(folder).items()}
    assert done.url.endswith(f"/tree/{repo.head}/onnx")
    assert "source itself" in refusal(publish, artifact(model_id="acme/b", format="onnx"), "acme/b")
    assert "source itself" in refusal(lambda: check("acme/b", "acme/b", target="transformers.js"))


@pytest.mark.parametrize(
    ("route", "fault"),
    [("create", "lose"), ("batch", 503), ("commit", 429), ("commit", "lose"), ("tree", 500)],
)
def test_a_passing_fault_costs_an_attempt_and_no_second_commit(git, artifact, route, fault):
    git.faults[route] = [fault]
    done, repo = publish(folder := artifact()), git.repos[NAME]
    assert (done.attempts, done.commit, len(repo.commits)) == (2, repo.head, 2)
    assert published(repo) == files_in(folder)


@pytest.mark.parametrize(
    ("faults", "words"),
    [
        ({"commit": [502] * 3}, "answered 502."),
        ({"commit": [(429, {"Retry-After": 3600})]}, "answered 429."),
        ({"commit": [(403, {"X-Error-Message": f"No room for {TOKEN}"})]}, "No room for [hidden]"),
        ({"put": [403]}, "answered 403"),
    ],
)
def test_a_failed_push_says_why_and_how_to_try_again(git, artifact, faults, words):
    git.faults, folder = {route: list(met) for route, met in faults.items()}, artifact()
    said = refusal(publish, folder)
    assert said.startswith("publish_failed") and words in said
    assert said.endswith(f"onnxkiln publish '{folder}' {NAME}")
    assert TOKEN not in said and "Signature" not in said
    publish(folder)
    assert published(git.repos[NAME]) == files_in(folder)


def test_a_card_that_the_hub_refuses_is_named(git, artifact):
    said = refusal(publish, artifact(FILES | {"README.md": b"---\nlicense: all mine\n---\n"}))
    assert 'Invalid metadata in README.md. - "license" is unknown' in said


def test_only_a_folder_that_matches_its_report_is_pushed(git, artifact, tmp_path):
    changed, cut, leaving = artifact(), artifact(), artifact({"../secret": b"secret"})
    (changed / "model.onnx").write_bytes(b"unchecked")
    (cut / "config.json").unlink()
    for folder in (changed, cut, leaving, tmp_path / "missing"):
        assert refusal(publish, folder).startswith("corrupt_artifact")
    assert git.repos == {}


@pytest.mark.parametrize(
    ("token", "name", "words"),
    [
        ("", NAME, "needs a Hub token"),
        ("hf_a b", NAME, "without spaces"),
        ("hf_revoked", NAME, "answered 401"),
        (READER, NAME, "may only read"),
        (READER, "acme/empty", "answered 403"),
        (TOKEN, "acne/b-onnx", "belongs to acme, who cannot create a repository of acne"),
        (TOKEN, "other/public", "answered 403"),
        (TOKEN, "acme/taken", "did not push: model.onnx"),
        (TOKEN, "acme/old-name", "has moved to other/new-name"),
    ],
)
def test_the_check_before_a_run_finds_what_would_stop_its_push(
    git, monkeypatch, token, name, words
):
    git.repo("acme/empty"), git.repo("other/public"), git.repo("acme/taken", {"model.onnx": b"1"})
    git.repo("acme/old-name").moved_to = "other/new-name"
    monkeypatch.setenv("HF_TOKEN", token)
    said = refusal(check, "a/b", name)
    assert said.startswith("publish_not_allowed") and words in said


def test_the_check_changes_nothing_and_takes_each_kind_of_token(git, artifact, monkeypatch, hub):
    git.repo("acme/checkpoint", {"config.json": b"{}"})
    assert check() == []
    assert "has a config.json" in check(publish="acme/checkpoint")[0]
    monkeypatch.setenv("HF_TOKEN", READER)
    monkeypatch.setenv("ONNXKILN_PUBLISH_TOKEN", TOKEN)
    assert check() == []
    assert {method for method, *_ in hub.requests} == {"GET"}
    publish(artifact())
    monkeypatch.delenv("HF_TOKEN"), monkeypatch.delenv("ONNXKILN_PUBLISH_TOKEN")
    Path(constants.HF_TOKEN_PATH).write_text(f"{TOKEN}\n")
    assert check() == []
