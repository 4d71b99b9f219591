"""Whatever a model's settings name, no file outside its folder is read."""

import json
import re
import shutil
from pathlib import Path

import pytest
import transformers

from onnxkiln_workers.contract.errors import ErrorCode
from onnxkiln_workers.exporters.checkpoint.companions import stage_companions
from onnxkiln_workers.exporters.checkpoint.repository import local_repository
from tests.checkpoints import edit_json, refusal, resolved
from tests.zoo import save_model


@pytest.fixture
def bert(tmp_path):
    return save_model("bert", tmp_path / "model")


def test_no_setting_that_a_tokenizer_opens_is_passed_on(tmp_path):
    sources = Path(transformers.__file__).parent.glob("models/*/tokenization_*.py")
    tables = re.findall(
        r"VOCAB_FILES_NAMES = \{(.*?)\}", "".join(map(Path.read_text, sources)), re.S
    )
    paths = dict.fromkeys(re.findall(r'"(\w+)":', "".join(tables)), "/outside")
    assert {"vocab_file", "vocab", "source_spm"} <= set(paths)
    nested = {
        "init_inputs": ["/outside"],
        "sp_model_kwargs": {"model_file": "/outside", "alpha": 0.1},
        "image_processor": {"repo_path": "/outside"},
        "audio_tokenizer": {"audio_tokenizer_name_or_path": "/outside"},
    }
    model, staged = tmp_path / "model", tmp_path / "staged"
    model.mkdir()
    staged.mkdir()
    files = ("tokenizer_config.json", "special_tokens_map.json", "processor_config.json")
    for file in files:
        (model / file).write_text(json.dumps(paths | nested | {"sep_token": "/"}))

    stage_companions(local_repository(model), staged)

    kept = {"sp_model_kwargs": {"alpha": 0.1}, "image_processor": {}, "sep_token": "/"}
    assert [json.loads((staged / file).read_text()) for file in files] == [kept] * 3


def test_the_tokenizer_is_the_models_own_wherever_its_config_points(bert, tmp_path):
    own = resolved(bert, tmp_path).tokenizer.get_vocab()
    outside = shutil.copy(bert / "tokenizer.json", tmp_path / "outside.json")
    outside.write_text(outside.read_text().replace(max(own, key=own.get), "private"))
    edit_json(bert / "tokenizer_config.json", tokenizer_file=str(outside))
    assert resolved(bert, tmp_path).tokenizer.get_vocab() == own


@pytest.mark.parametrize("backbone", ["{outside}", "../outside", "outside", "local-dir:outside"])
def test_a_backbone_may_not_be_a_path(bert, tmp_path, monkeypatch, backbone):
    (tmp_path / "outside").mkdir()
    monkeypatch.chdir(tmp_path)
    named = {"backbone": backbone.format(outside=tmp_path / "outside")}
    edit_json(bert / "config.json", vision_config=named)
    error = refusal(bert, tmp_path)
    assert error.code == ErrorCode.INVALID_MODEL_FILE
    assert "outside its folder" in error.message


def test_the_config_cannot_redirect_the_weights(bert, tmp_path):
    outside = save_model("bert", tmp_path / "outside")
    edit_json(bert / "config.json", transformers_weights=str(outside / "model.safetensors"))
    error = refusal(bert, tmp_path)
    assert error.code == ErrorCode.INVALID_MODEL_FILE
    assert "transformers_weights" in error.message
