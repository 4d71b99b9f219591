"""Turn `rope_parameters` back into `rope_theta`, `rope_scaling` and each family's own names."""

from typing import Any

import transformers
from packaging.version import Version

from onnxkiln_workers.exporters.checkpoint.transformers5.version import untranslatable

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


def translate_rope(rope: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """The version 4 settings that mean what `rope` means."""
    by_layer = {kind: value for kind, value in rope.items() if isinstance(value, dict)}
    if not by_layer:
        return _one_kind(rope, settings)
    kinds = {kind: _one_kind(value, settings) for kind, value in by_layer.items()}
    first = next(iter(kinds.values()))
    if settings["model_type"] not in _TWO_BASES:
        if any(other != first for other in kinds.values()):
            raise untranslatable("rope_parameters", rope)
        return first
    full, local = kinds.get("full_attention", first), kinds.get("sliding_attention", first)
    scaled = local["rope_scaling"] or (
        settings["model_type"] == "modernbert" and full["rope_scaling"]
    )
    if scaled or "rope_theta" not in full or "rope_theta" not in local:
        raise untranslatable("rope_parameters", rope)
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
            raise untranslatable("rope_parameters.partial_rotary_factor", share)
    if model_type == "gpt_neox":
        older = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
        result |= {older[key]: result[key] for key in older if key in result}

    # Earlier releases read fewer of YaRN's settings.
    if kind not in _SCALING_KEYS or (
        kind == "yarn" and Version(transformers.__version__) < Version("4.57")
    ):
        raise untranslatable("rope_parameters.rope_type", kind)
    if kind == "default":
        return result
    if unknown := sorted(set(scaling) - _SCALING_KEYS[kind] - {_ORIGINAL}):
        raise untranslatable(f"rope_parameters.{unknown[0]}", scaling[unknown[0]])
    if kind == "longrope":
        return result | _longrope(scaling, settings)
    return result | {"rope_scaling": {"rope_type": kind, **scaling}}


def _longrope(scaling: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Version 4 reads the original length from the config, and derives the factor from it."""
    longest = settings["max_position_embeddings"]
    original = scaling.pop(_ORIGINAL, settings.get(_ORIGINAL, longest))
    if (factor := scaling.pop("factor", longest / original)) != longest / original:
        raise untranslatable("rope_parameters.factor", factor)
    if "attention_factor" in scaling and settings["model_type"] == "phi3":
        raise untranslatable("rope_parameters.attention_factor", scaling["attention_factor"])
    return {_ORIGINAL: original, "rope_scaling": {"type": "longrope", **scaling}}
