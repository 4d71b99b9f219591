"""On files rewritten into version 5's form. `test_transformers5_saved.py` uses the real thing."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from onnxkiln_workers.contract.errors import ErrorCode
from tests.checkpoints import edit_json, refusal, resolved
from tests.zoo import build_model, build_preprocessor, save_model

V5 = {"transformers_version": "5.27.1"}
OLD_NAMES = (
    *("rope_theta", "rope_scaling", "rotary_pct", "rotary_emb_base", "partial_rotary_factor"),
    *("global_rope_theta", "local_rope_theta", "global_attn_every_n_layers"),
    *("bos_index", "eos_index", "pad_index"),
)
IDS = torch.arange(5, 45).view(1, -1)


def rope(theta, **rest):
    return {"rope_type": "default", "rope_theta": theta} | rest


def first_output(model):
    extra = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=IDS, **extra)[0]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("llama", {"rope_theta": 100_000}, {"rope_parameters": rope(100_000)}),
        (
            "qwen2",
            {"rope_theta": 50, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
            {"rope_parameters": rope(50, rope_type="linear", factor=4.0)},
        ),
        (
            "gpt_neox",
            {"rotary_emb_base": 50, "rotary_pct": 0.75},
            {"rope_parameters": rope(50, partial_rotary_factor=0.75)},
        ),
        (
            "modernbert",
            {"global_rope_theta": 70, "local_rope_theta": 20, "global_attn_every_n_layers": 1},
            {
                "rope_parameters": {"full_attention": rope(70), "sliding_attention": rope(20)},
                "layer_types": ["full_attention"] * 2,
            },
        ),
        ("flan-t5", {}, {"tie_word_embeddings": True, "scale_decoder_outputs": False}),
        ("t5", {}, {"scale_decoder_outputs": True}),
        ("qwen2", {}, {"tie_word_embeddings": True}),
    ],
)
def test_a_setting_of_version_5_gives_the_same_model(name, old, new, tmp_path):
    folder = save_model(name, tmp_path / name, **old)
    edit_json(folder / "config.json", drop=OLD_NAMES, **V5, **new)
    checkpoint = resolved(folder, tmp_path)
    torch.testing.assert_close(
        first_output(checkpoint.load().model), first_output(build_model(name, **old))
    )
    assert "transformers 5" in checkpoint.notes[0]


def test_a_soft_cap_that_version_5_applies_is_applied(tmp_path):
    folder = save_model("gemma2", tmp_path / "gemma2")
    assert "not soft-capped" in resolved(folder, tmp_path).notes[0]
    edit_json(folder / "config.json", **V5)
    torch.testing.assert_close(
        first_output(resolved(folder, tmp_path).load().model),
        first_output(build_model("gemma2", attention="eager")),
    )


def test_an_unscaled_t5_with_a_tied_head_gets_its_embedding_as_head(tmp_path):
    folder = save_model("flan-t5", tmp_path / "t5")
    weights = load_file(folder / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", **V5, tie_word_embeddings=True, scale_decoder_outputs=False)
    model = resolved(folder, tmp_path).load().model
    assert not model.config.tie_word_embeddings
    assert torch.equal(model.lm_head.weight, weights["shared.weight"])


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("llama", {"rope_parameters": rope(10, rope_type="proportional")}, "proportional"),
        (
            "llama",
            {"rope_parameters": rope(10, partial_rotary_factor=0.5)},
            "partial_rotary_factor",
        ),
        ("llama", {"rope_parameters": rope(10, rope_type="linear", factor=2, tilt=1)}, "tilt"),
        ("llama", {"rope_parameters": {"a": rope(10), "b": rope(20)}}, "rope_parameters"),
        ("llama", {"rope_parameters": rope(10), "is_causal": False}, "is_causal"),
        ("llama", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ("gemma", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("modernbert", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ("flan-t5", {"scale_decoder_outputs": True}, "tie_word_embeddings"),
    ],
)
def test_a_setting_that_version_4_cannot_express_is_refused_by_name(
    name, settings, named, tmp_path
):
    folder = save_model(name, tmp_path / name)
    edit_json(folder / "config.json", **V5, **settings)
    error = refusal(folder, tmp_path)
    assert error.code == ErrorCode.UNTRANSLATABLE_SETTING
    assert named in error.message


# Left to itself, version 4's Llama class would put <s> in front, and Bert's would fail to load.
@pytest.mark.parametrize(
    "kind", ["TokenizersBackend", "GPT2Tokenizer", "LlamaTokenizer", "BertTokenizer"]
)
def test_a_tokenizer_of_version_5_gives_the_ids_of_its_own_file(kind, tmp_path):
    folder = save_model("llama", tmp_path / "llama")
    (folder / "special_tokens_map.json").unlink()
    edit_json(
        folder / "tokenizer_config.json",
        drop=["added_tokens_decoder"],
        backend="tokenizers",
        tokenizer_class=kind,
        extra_special_tokens=["<mask>"],
    )
    tokenizer = resolved(folder, tmp_path).tokenizer
    text = " A <mask> of clay"
    assert tokenizer(text).input_ids == build_preprocessor("llama")(text).input_ids
    assert tokenizer.additional_special_tokens == ["<mask>"]


def test_a_feature_extractor_nested_in_the_processors_config_is_found(tmp_path):
    folder = save_model("whisper", tmp_path / "whisper")
    nested = {"feature_extractor": json.loads((folder / "preprocessor_config.json").read_text())}
    (folder / "preprocessor_config.json").unlink()
    (folder / "processor_config.json").write_text(json.dumps(nested))
    assert resolved(folder, tmp_path).processor.feature_extractor.feature_size == 16
