"""Translate a config.json."""

from collections.abc import Collection
from typing import Any

from onnxkiln_workers.exporters.checkpoint.transformers5.rope import translate_rope
from onnxkiln_workers.exporters.checkpoint.transformers5.version import (
    saved_by_version_5,
    untranslatable,
)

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
            raise untranslatable(key, settings[key])
    if rope := settings.pop("rope_parameters", None):
        # It makes a decoder attend in both directions.
        if settings.get("is_causal") is False and model_type != "modernbert":
            raise untranslatable("is_causal", False)
        settings |= translate_rope(rope, settings)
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
    raise untranslatable("layer_types", layers)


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
            raise untranslatable("tie_word_embeddings", "true, beside a separate lm_head.weight")
        settings["tie_word_embeddings"] = False
    return False
