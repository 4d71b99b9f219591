"""Translate a config.json."""

from collections.abc import Collection
from importlib import metadata
from typing import Any

from packaging.version import Version

from onnxkiln_workers.contract.errors import ErrorCode, KilnError

# Version 5's name -> version 4's.
_XLM_INDICES = {
    "bos_token_id": "bos_index",
    "eos_token_id": "eos_index",
    "pad_token_id": "pad_index",
}
_RENAMED = {
    "xlm": _XLM_INDICES,
    "flaubert": _XLM_INDICES,
    "qwen3_moe": {"num_local_experts": "num_experts"},
    "gemma": {"hidden_act": "hidden_activation"},
}
# Settings that only version 5 reads, each with the value that version 4 has built in.
_BUILT_IN_EVERYWHERE: dict[str, Any] = {"per_layer_config": {}}
_BUILT_IN: dict[str, dict[str, Any]] = {
    "esm": {"rope_theta": 10000},
    "gemma": {"use_bidirectional_attention": False},
    "gemma2": {"use_bidirectional_attention": False},
    "gpt_oss": {"swiglu_alpha": 1.702, "swiglu_limit": 7},
    "hgnet_v2": {"stem_strides": [2, 1, 1, 2, 1], "stage_downsample_strides": [2, 2, 2, 2]},
}
# In version 4, these scale the decoder's output exactly when their head is tied.
_T5_FAMILY = {"t5", "mt5", "longt5"}
_ORIGINAL = "original_max_position_embeddings"
# What version 4 reads for each kind of scaling.
_SCALING_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "dynamic": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", _ORIGINAL},
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor", _ORIGINAL},
    "yarn": {
        *("factor", "attention_factor", "beta_fast", "beta_slow"),
        *("mscale", "mscale_all_dim", "truncate", _ORIGINAL),
    },
}
# The families whose version 4 code can rotate a part of each head.
_PARTIAL = {"glm", "gpt_neox", "moonshine", "nemotron", "phi", "phi3", "stablelm"}
# The families with one base for global layers and one for local layers.
_TWO_BASES = {
    "modernbert": ("global_rope_theta", "local_rope_theta"),
    "gemma3_text": ("rope_theta", "rope_local_base_freq"),
}


def saved_by_version_5(settings: dict[str, Any]) -> bool:
    major = str(settings.get("transformers_version")).partition(".")[0]
    return major.isdecimal() and int(major) >= 5


def _untranslatable(setting: str, value: Any) -> KilnError:
    return KilnError(
        ErrorCode.UNTRANSLATABLE_SETTING,
        f"The checkpoint was saved by transformers 5 with {setting} = {str(value)[:120]}, which "
        "transformers 4 cannot express, and Optimum runs under 4.49 to 4.57. Use --exporter traced "
        "(exporter in a request), or export it yourself and name the .onnx file.",
    )


def translate_config(settings: dict[str, Any]) -> dict[str, Any]:
    """A config of version 4 comes back as it is."""
    if not saved_by_version_5(settings) and "rope_parameters" not in settings:
        return settings
    return _translate(settings)


def _translate(settings: dict[str, Any]) -> dict[str, Any]:
    settings = {
        key: _translate(value) if isinstance(value, dict) and "model_type" in value else value
        for key, value in settings.items()
    }
    model_type = settings["model_type"]
    for key, value in (_BUILT_IN_EVERYWHERE | _BUILT_IN.get(model_type, {})).items():
        if settings.get(key) not in (None, value):
            raise _untranslatable(key, settings[key])
    if rope := settings.pop("rope_parameters", None):
        # It makes a decoder attend in both directions.
        if settings.get("is_causal") is False and model_type != "modernbert":
            raise _untranslatable("is_causal", False)
        settings |= _translate_rope(rope, settings)
    for new, old in _RENAMED.get(model_type, {}).items():
        if settings.get(new) is not None:
            settings[old] = settings[new]
    if model_type == "modernbert" and settings.get("layer_types"):
        settings["global_attn_every_n_layers"] = _global_period(settings["layer_types"])
    if model_type == "mt5":
        settings["scale_decoder_outputs"] = False
    if model_type in _T5_FAMILY and "scale_decoder_outputs" in settings:
        settings["tie_word_embeddings"] = settings.pop("scale_decoder_outputs")
    return settings


def _global_period(layers: list[str]) -> int:
    is_global = [kind == "full_attention" for kind in layers]
    for period in range(1, len(layers) + 1):
        if is_global == [index % period == 0 for index in range(len(layers))]:
            return period
    raise _untranslatable("layer_types", layers)


def settle_output_head(settings: dict[str, Any], tensors: Collection[str]) -> bool:
    """Set `tie_word_embeddings` from the stored tensors, and say if the head must be filled in.

    Version 5 keeps a stored head whatever the config says, where version 4 would overwrite it.
    And it ties an unscaled T5's head, which in version 4 is untied and needs a copy of its own.
    """
    if not saved_by_version_5(settings):
        return False
    stored = "lm_head.weight" in tensors
    if settings["model_type"] in _T5_FAMILY and settings.get("tie_word_embeddings") is False:
        return not stored
    embeddings = ("embed_tokens.weight", "shared.weight", "wte.weight", "word_embeddings.weight")
    both = stored and any(name.endswith(embeddings) for name in tensors)
    if both and settings.get("tie_word_embeddings"):
        if settings.get("is_encoder_decoder"):
            raise _untranslatable("tie_word_embeddings", "true, beside a separate lm_head.weight")
        settings["tie_word_embeddings"] = False
    return False


def _translate_rope(rope: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """The version 4 settings that mean what `rope` means."""
    by_layer = {kind: value for kind, value in rope.items() if isinstance(value, dict)}
    if not by_layer:
        return _one_kind(rope, settings)
    kinds = {kind: _one_kind(value, settings) for kind, value in by_layer.items()}
    first = next(iter(kinds.values()))
    if settings["model_type"] not in _TWO_BASES:
        if any(other != first for other in kinds.values()):
            raise _untranslatable("rope_parameters", rope)
        return first
    full, local = kinds.get("full_attention", first), kinds.get("sliding_attention", first)
    scaled = local["rope_scaling"] or (
        settings["model_type"] == "modernbert" and full["rope_scaling"]
    )
    if scaled or "rope_theta" not in full or "rope_theta" not in local:
        raise _untranslatable("rope_parameters", rope)
    full_base, local_base = _TWO_BASES[settings["model_type"]]
    return {
        "rope_scaling": full["rope_scaling"],
        full_base: full["rope_theta"],
        local_base: local["rope_theta"],
    }


def _one_kind(rope: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    model_type = settings["model_type"]
    scaling = {key: value for key, value in rope.items() if value is not None}
    kind = scaling.pop("rope_type", scaling.pop("type", "default"))
    result: dict[str, Any] = {"rope_scaling": None}
    if "rope_theta" in scaling:
        result["rope_theta"] = scaling.pop("rope_theta")
    if "partial_rotary_factor" in scaling:
        share = result["partial_rotary_factor"] = scaling.pop("partial_rotary_factor")
        if share != 1 and model_type not in _PARTIAL:
            raise _untranslatable("rope_parameters.partial_rotary_factor", share)
    if model_type == "gpt_neox":
        older = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
        result |= {older[key]: result[key] for key in older if key in result}

    # Earlier releases read fewer of YaRN's settings.
    if kind not in _SCALING_KEYS or (
        kind == "yarn" and Version(metadata.version("transformers")) < Version("4.57")
    ):
        raise _untranslatable("rope_parameters.rope_type", kind)
    if kind == "default":
        return result
    if unknown := sorted(set(scaling) - _SCALING_KEYS[kind] - {_ORIGINAL}):
        raise _untranslatable(f"rope_parameters.{unknown[0]}", scaling[unknown[0]])
    if kind == "longrope":
        return result | _longrope(scaling, settings)
    return result | {"rope_scaling": {"rope_type": kind, **scaling}}


def _longrope(scaling: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Version 4 reads the original length from the config, and derives the factor from it."""
    longest = settings["max_position_embeddings"]
    original = scaling.pop(_ORIGINAL, settings.get(_ORIGINAL, longest))
    if (factor := scaling.pop("factor", longest / original)) != longest / original:
        raise _untranslatable("rope_parameters.factor", factor)
    if "attention_factor" in scaling and settings["model_type"] == "phi3":
        raise _untranslatable("rope_parameters.attention_factor", scaling["attention_factor"])
    return {_ORIGINAL: original, "rope_scaling": {"type": "longrope", **scaling}}
