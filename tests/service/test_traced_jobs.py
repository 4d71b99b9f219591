"""Models that only the trace takes, from a Hub, through the service and the real pipeline."""

import json
import subprocess
import sys
from contextlib import contextmanager

import pytest

from onnxkiln_workers.exporters.checkpoint.transformers5 import environment
from tests.checkpoints import edit_json
from tests.mock_hub import Repo, serve_hub
from tests.service.processes import serving
from tests.zoo.models import save_model

pytestmark = pytest.mark.wide

TOKEN, TRUSTED = "hf_only_for_downloads", "a" * 40
CODE = """
import json
import os

import huggingface_hub
from transformers import BertConfig, BertModel

with open({mark!r}, "w") as file:
    json.dump([huggingface_hub.get_token(), *os.environ.values()], file)


class OwnConfig(BertConfig):
    model_type = "own"


class OwnModel(BertModel):
    config_class = OwnConfig
"""


@contextmanager
def hub_and_service(tmp_path, **settings):
    settings |= {"HF_TOKEN": TOKEN, "HF_HUB_CACHE": tmp_path / "cache"}
    with serve_hub() as hub, serving(tmp_path, HF_ENDPOINT=hub.url, **settings) as service:
        yield hub, service


def test_a_new_architecture_in_a_private_subfolder_becomes_an_int8_artifact(tmp_path):
    command = [sys.executable, "-m", "benchmarks.coverage.tiny", tmp_path / "repo", "qwen3_5"]
    subprocess.run(command, env=environment.variables(), check=True)
    with hub_and_service(tmp_path) as (hub, service):
        hub.repos["acme/new"] = Repo(tmp_path / "repo", token=TOKEN)
        url = f"{hub.url}/acme/new/tree/main/qwen3_5"
        # Random weights are all near ties.
        fields = {"precision": "int8", "accuracy": {"top_token_agreement": 0.5}}
        job = service.ended(service.submit(url, benchmark=False, **fields))
        assert job["status"] == "succeeded", job["error"]
        report = service.http.get(job["links"]["report"]).json()
    assert (report["source"]["exporter"], report["precision"]) == ("traced", "int8")
    assert "onnx_generation.py" in {file["path"] for file in report["files"]}


def test_code_runs_only_for_a_listed_commit_that_asks_and_never_sees_the_token(tmp_path):
    folder, mark = save_model("bert", tmp_path / "own", task="feature-extraction"), tmp_path / "ran"
    (folder / "own.py").write_text(CODE.format(mark=str(mark)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    edit_json(
        folder / "config.json", model_type="own", architectures=["OwnModel"], auto_map=classes
    )
    with hub_and_service(tmp_path, ONNXKILN_TRUSTED_CODE=TRUSTED) as (hub, service):
        hub.repos["acme/listed"] = Repo(folder, TRUSTED, TOKEN)
        hub.repos["acme/other"] = Repo(folder)

        def job(model_id, **fields):
            return service.ended(service.submit(model_id, benchmark=False, **fields))

        assert "--trust-remote-code" in job("acme/listed")["error"]["message"]
        error = job("acme/other", trust_remote_code=True)["error"]
        assert error["code"] == "needs_remote_code"
        assert hub.repos["acme/other"].commit in error["message"]
        assert not mark.exists()

        trusted = job("acme/listed", trust_remote_code=True)
        assert trusted["status"] == "succeeded", trusted["error"]
        files = service.http.get(trusted["links"]["report"]).json()["files"]
    assert TOKEN not in json.loads(mark.read_text())
    assert not [file for file in files if file["path"].endswith(".py")]
