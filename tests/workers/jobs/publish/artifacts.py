"""Small artifacts to publish, and a Hub account to publish them with."""

import hashlib

from huggingface_hub import constants

from onnxkiln_workers.contract.report import FileEntry
from tests.mock_commits import Account
from tests.service.scripted.scripted_figures import report

TOKEN, READER = "hf_theTokenThatWrites", "hf_theTokenThatReads"
FILES = {"model.onnx": b"graph", "config.json": b"{}", "README.md": b"---\nlicense: mit\n---\nOurs"}
NOT_OF_THE_ARTIFACT = {".gitattributes", ".onnxkiln.json"}


def open_accounts(hub, monkeypatch):
    # The client reads HF_ENDPOINT when it is imported, and holds a commit's URL to it.
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    hub.git.accounts |= {TOKEN: Account("acme"), READER: Account("acme", "read")}
    return hub.git


def write_artifact(folder, files=FILES, model_id="a/b", commit="a" * 40, **source):
    made = report(commit=commit)
    made.source = made.source.model_copy(update={"model_id": model_id, **source})
    made.files = [
        FileEntry(path=path, size_bytes=len(content), sha256=hashlib.sha256(content).hexdigest())
        for path, content in files.items()
    ]
    for path, content in {**files, "report.json": made.model_dump_json().encode()}.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    return made


def files_in(folder):
    found = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in found}


def published(repo):
    return {path: data for path, data in repo.files.items() if path not in NOT_OF_THE_ARTIFACT}
