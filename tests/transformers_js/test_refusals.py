"""What the target does without Node: it refuses, or says what it did not check."""

import json
import shutil

import pytest
from sentence_transformers.sentence_transformer import modules
from transformers import AutoTokenizer

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.pipeline.consumers.transformers_js import node
from onnxkiln_workers.pipeline.runtime.libraries import NotInstalled
from onnxkiln_workers.targets import target_for
from onnxkiln_workers.targets.transformers_js import NEWEST, VERSIONS, versions_for
from tests.checkpoints import edit_json
from tests.transformers_js.sources import TEXTS, for_js, sentences
from tests.zoo import save_model


def target(**fields):
    return target_for(OptimizeRequest(model_id="a/b", target="transformers.js", **fields))


@pytest.mark.parametrize(("asked", "release"), [(None, "1.21"), ("1.20", "1.20"), ("1.24", "1.21")])
def test_the_release_is_that_of_version_3_unless_an_older_is_asked_for(asked, release):
    assert target(min_onnxruntime=asked).release == release


@pytest.mark.parametrize(
    ("fields", "reason"),
    [({"provider": "cuda"}, "provider cpu"), ({"task": "multiple-choice"}, "no pipeline")],
)
def test_a_request_that_cannot_work_is_refused(fields, reason):
    with pytest.raises(KilnError, match=reason):
        target(**fields)


@pytest.mark.parametrize(
    ("name", "fields", "reason"),
    [
        ("megatron-bert", {}, "no text-classification model of the type 'megatron-bert'"),
        ("t5", {"task": "feature-extraction"}, "only with its decoder or head"),
        ("t5", {"exporter": "traced"}, "needs a merged decoder"),
    ],
)
def test_a_model_that_it_lacks_is_refused_before_its_weights_are_read(
    name, fields, reason, tmp_path
):
    source = save_model(name, tmp_path / "m")
    (source / "model.safetensors").write_bytes(b"no weights")
    with pytest.raises(KilnError, match=reason) as caught:
        for_js(source, **fields)
    assert caught.value.code == ErrorCode.INVALID_VALUE


def test_the_versions_follow_the_model():
    assert versions_for("text-generation", "llama") == VERSIONS
    assert versions_for("text-generation", "qwen3_moe") == (NEWEST,)
    assert versions_for("feature-extraction", "megatron-bert") == VERSIONS


def test_a_model_without_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(KilnError, match="has no tokenizer"):
        for_js(save_model("bert", tmp_path / "m", preprocessor=False))


def test_without_node_the_folder_is_laid_out_and_called_unchecked(tmp_path, monkeypatch):
    _, source = sentences(tmp_path, modules.Pooling(64), modules.Dense(64, 32))
    edit_json(source / "sentence_bert_config.json", max_seq_length=40)
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: None if name == "node" else which(name))
    folder, report = for_js(source)

    skipped = [(c.runtime, c.reason) for c in report.target.checks if ".js" in c.runtime]
    reason = "It could not be installed or started (node is not on PATH)."
    assert skipped == [(f"transformers.js {version}", reason) for version in VERSIONS]
    assert any("under onnx/" in case.name for case in report.parity.cases)
    assert "onnx/model.onnx" in {file.path for file in report.files}
    assert json.loads((folder / "tokenizer_config.json").read_text())["model_max_length"] == 40
    packaged, own = (AutoTokenizer.from_pretrained(each) for each in (folder, source))
    assert packaged(*TEXTS[:2]) == own(*TEXTS[:2])
    # The pipeline's pooling would leave the dense layer out.
    assert ".sentence_embedding" in report.usage and "pooling:" not in report.usage


@pytest.mark.wide
def test_a_failed_install_gives_its_cause(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXKILN_LIBRARIES", str(tmp_path / "libraries"))
    monkeypatch.setenv("npm_config_cache", str(tmp_path / "cache"))
    monkeypatch.setenv("npm_config_offline", "true")
    with pytest.raises(NotInstalled, match="ENOTCACHED"):
        node.installed(NEWEST)
    assert list((tmp_path / "libraries").iterdir()) == []
