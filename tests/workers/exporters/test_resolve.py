import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from onnxkiln_workers.contract.errors import ErrorCode
from tests.checkpoints import edit_json, refusal, resolved
from tests.zoo import ZOO, build_model, save_model


@pytest.fixture
def bert(tmp_path):
    return save_model("bert", tmp_path / "bert")


@pytest.mark.parametrize(
    "name", ["bert", "roberta", "albert", "electra", "gpt2", "bart", "deit", "whisper", "hubert"]
)
def test_the_task_is_inferred_from_the_saved_class(name, tmp_path):
    assert resolved(save_model(name, tmp_path / name), tmp_path).source.task == ZOO[name].task


@pytest.mark.parametrize(
    ("dtype", "saving"),
    [
        (torch.bfloat16, {}),
        (torch.float16, {"variant": "fp16"}),
        (torch.float32, {"max_shard_size": "100KB"}),
        (torch.float16, {"safe_serialization": False}),
        (torch.float32, {"safe_serialization": False, "max_shard_size": "100KB"}),
    ],
)
def test_any_format_loads_in_fp32_with_sdpa(dtype, saving, tmp_path):
    saved = build_model("llama").to(dtype)
    saved.save_pretrained(tmp_path / "llama", **saving)
    edit_json(tmp_path / "llama/config.json", attn_implementation="flash_attention_2")

    model = resolved(tmp_path / "llama", tmp_path).load().model

    assert model.config._attn_implementation == "sdpa"
    for name, weight in saved.named_parameters():
        loaded = model.get_parameter(name)
        assert loaded.dtype == torch.float32
        assert torch.equal(loaded, weight.float())


@pytest.mark.parametrize(
    ("config", "code", "named"),
    [
        ({"model_type": "mamba"}, ErrorCode.UNSUPPORTED_ARCHITECTURE, "mamba"),
        ({"model_type": "made_up"}, ErrorCode.UNSUPPORTED_ARCHITECTURE, "made_up"),
        ({"model_type": None}, ErrorCode.UNSUPPORTED_ARCHITECTURE, "model_type"),
        (
            {"model_type": "own", "auto_map": {"AutoModel": "a.B"}},
            ErrorCode.NEEDS_REMOTE_CODE,
            "own",
        ),
        (
            {"architectures": ["OwnBert"], "auto_map": {"AutoModel": "a.B"}},
            ErrorCode.NEEDS_REMOTE_CODE,
            "OwnBert",
        ),
        ({"quantization_config": {"quant_method": "gptq"}}, ErrorCode.NO_WEIGHTS, "gptq"),
        ({"intermediate_size": 32}, ErrorCode.CORRUPT_WEIGHTS, "another shape"),
        ({"num_hidden_layers": 3}, ErrorCode.CORRUPT_WEIGHTS, "layer.2"),
        ({"num_attention_heads": 5}, ErrorCode.INVALID_MODEL_FILE, "config.json"),
        ({"rope_parameters": "long"}, ErrorCode.INVALID_MODEL_FILE, "config.json"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(bert, tmp_path, config, code, named):
    edit_json(bert / "config.json", **config)
    error = refusal(bert, tmp_path)
    assert error.code == code
    assert named in error.message


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def as_pickle(folder, content=None):
    content = content or load_file(folder / "model.safetensors")
    torch.save(content, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return folder / "pytorch_model.bin"


WEIGHTS = "model.safetensors"
POINTER = "version https://git-lfs.github.com/spec/v1\n"


@pytest.mark.parametrize(
    ("damage", "code", "named"),
    [
        (lambda f: (f / WEIGHTS).unlink(), ErrorCode.NO_WEIGHTS, "save_pretrained"),
        (lambda f: (f / WEIGHTS).rename(f / "q4.gguf"), ErrorCode.NO_WEIGHTS, "GGUF"),
        (lambda f: (f / "config.json").unlink(), ErrorCode.UNSUPPORTED_ARCHITECTURE, "config.json"),
        (lambda f: truncate(f / WEIGHTS), ErrorCode.CORRUPT_WEIGHTS, "truncated"),
        (lambda f: truncate(as_pickle(f)), ErrorCode.CORRUPT_WEIGHTS, "pytorch_model.bin"),
        (lambda f: (f / WEIGHTS).write_text(""), ErrorCode.CORRUPT_WEIGHTS, "truncated"),
        (lambda f: (f / WEIGHTS).write_text(POINTER), ErrorCode.CORRUPT_WEIGHTS, "git lfs pull"),
        (lambda f: truncate(f / "config.json"), ErrorCode.INVALID_MODEL_FILE, "not JSON"),
        (lambda f: truncate(f / "tokenizer.json"), ErrorCode.INVALID_MODEL_FILE, "tokenizer"),
        (lambda f: f.rename(f.with_name("gone")), ErrorCode.MODEL_NOT_FOUND, "not a folder"),
    ],
)
def test_a_damaged_folder_is_refused_with_the_cause(bert, tmp_path, damage, code, named):
    damage(bert)
    error = refusal(bert, tmp_path)
    assert error.code == code
    assert named in error.message


class TouchesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_runs_no_code(bert, tmp_path):
    as_pickle(bert, {"weight": TouchesAFile(tmp_path / "ran")})
    assert refusal(bert, tmp_path).code == ErrorCode.CORRUPT_WEIGHTS
    assert not (tmp_path / "ran").exists()


def test_a_repositorys_code_is_not_run_where_transformers_has_the_class(bert, tmp_path):
    (bert / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(bert / "config.json", auto_map={"AutoConfig": "own.C", "AutoModel": "own.M"})
    checkpoint = resolved(bert, tmp_path)
    assert type(checkpoint.load().model).__name__ == "BertModel"
    assert "was not run" in checkpoint.notes[0]
    assert not (tmp_path / "ran").exists()


def test_a_tokenizer_of_the_repositorys_own_is_refused(bert, tmp_path):
    own = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.T", None]}}
    edit_json(bert / "tokenizer_config.json", **own)
    assert refusal(bert, tmp_path).code == ErrorCode.NEEDS_REMOTE_CODE


@pytest.mark.parametrize(
    ("shard", "code"),
    [
        ("../outside.safetensors", ErrorCode.INVALID_MODEL_FILE),
        ("{parent}/outside.safetensors", ErrorCode.INVALID_MODEL_FILE),
        ("absent.safetensors", ErrorCode.CORRUPT_WEIGHTS),
    ],
)
def test_a_shard_index_reaches_only_the_models_own_files(bert, tmp_path, shard, code):
    names = load_file((bert / WEIGHTS).rename(tmp_path / "outside.safetensors"))
    index = {"weight_map": dict.fromkeys(names, shard.format(parent=tmp_path))}
    (bert / "model.safetensors.index.json").write_text(json.dumps(index))
    assert refusal(bert, tmp_path).code == code


@pytest.mark.parametrize(
    ("name", "saved_for", "asked_for"),
    [
        ("bert", "feature-extraction", "text-classification"),
        ("bert", "feature-extraction", "fill-mask"),
        ("bert", "text-classification", "token-classification"),  # Both call it `classifier`.
        ("qwen2", "feature-extraction", "text-generation"),
    ],
)
def test_a_head_that_was_not_trained_for_the_task_is_refused(name, saved_for, asked_for, tmp_path):
    folder = save_model(name, tmp_path / name, task=saved_for)
    assert refusal(folder, tmp_path, task=asked_for).code == ErrorCode.MISSING_HEAD


def test_a_missing_head_is_found_in_the_weights_when_the_config_claims_one(bert, tmp_path):
    edit_json(bert / "config.json", architectures=["BertForSequenceClassification"])
    error = refusal(bert, tmp_path)
    assert (error.code, "classifier" in error.message) == (ErrorCode.MISSING_HEAD, True)


def test_a_tied_head_is_not_missing(tmp_path):
    folder = save_model("bart", tmp_path / "bart", task="feature-extraction")
    model = resolved(folder, tmp_path, task="summarization").load().model
    assert torch.equal(model.lm_head.weight, load_file(folder / WEIGHTS)["shared.weight"])


@pytest.mark.parametrize(
    ("name", "task", "unused"),
    [("bert", "feature-extraction", "pooler"), ("wav2vec2", None, "spec")],
)
def test_weights_that_the_export_never_reads_may_be_absent(name, task, unused, tmp_path):
    folder = save_model(name, tmp_path / name)
    weights = load_file(folder / WEIGHTS)
    kept = {key: value for key, value in weights.items() if unused not in key}
    assert len(kept) < len(weights)
    save_file(kept, folder / WEIGHTS, {"format": "pt"})
    assert resolved(folder, tmp_path, task=task).load().task == ZOO[name].task


def test_an_encoder_decoder_is_pointed_to_its_own_generation_task(tmp_path):
    error = refusal(save_model("bart", tmp_path / "bart"), tmp_path, task="text-generation")
    assert error.code == ErrorCode.UNSUPPORTED_TASK
    assert "text2text-generation" in error.message


@pytest.mark.parametrize(
    ("card", "expected"),
    [("---\nlicense: mit\n---\n", "mit"), ("---\nlicense: [\n---\n", None), ("# Hello", None)],
)
def test_a_local_models_licence_comes_from_its_card(bert, tmp_path, card, expected):
    (bert / "README.md").write_text(card)
    source = resolved(bert, tmp_path).source
    assert (source.model_id, source.commit, source.license) == ("bert", None, expected)


@pytest.mark.parametrize("file", [WEIGHTS, "tokenizer.json", "config.json"])
def test_a_link_that_leads_nowhere_is_named(bert, tmp_path, file):
    (bert / file).unlink()
    (bert / file).symlink_to("../../blobs/lost")
    error = refusal(bert, tmp_path)
    assert error.code == ErrorCode.INVALID_MODEL_FILE
    assert f"{file} is a link" in error.message


@pytest.mark.parametrize("name", [WEIGHTS, "bert"])
def test_what_may_not_be_read_is_named(bert, tmp_path, monkeypatch, name):
    access = os.access  # Modes do not bind root, who runs the tests in a container.
    monkeypatch.setattr(os, "access", lambda p, *a: Path(p).name != name and access(p, *a))
    error = refusal(bert, tmp_path)
    assert error.code == ErrorCode.INVALID_MODEL_FILE
    assert f"{name} may not be read" in error.message


def test_a_soft_cap_is_kept_where_the_config_asks_for_eager_attention(tmp_path):
    if not ZOO["gemma2"].available:
        pytest.skip("Optimum cannot export Gemma 2 under this transformers")
    folder = save_model("gemma2", tmp_path / "gemma2")
    edit_json(folder / "config.json", attn_implementation="eager")
    checkpoint = resolved(folder, tmp_path)
    assert checkpoint.load().config._attn_implementation == "eager"
    assert checkpoint.notes == []


def test_a_checkpoint_is_found_in_a_subfolder_with_the_licence_at_the_top(tmp_path):
    folder = save_model("bert", tmp_path / "run/epochs/3/best")
    (tmp_path / "run/README.md").write_text("---\nlicense: mit\n---\n")
    checkpoint = resolved(tmp_path / "run", tmp_path, subfolder="epochs/3/best")
    assert (checkpoint.folder / WEIGHTS).read_bytes() == (folder / WEIGHTS).read_bytes()
    assert (checkpoint.source.license, checkpoint.tokenizer is None) == ("mit", False)
