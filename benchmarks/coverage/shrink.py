"""One rule that shrinks any config of transformers 5: by its settings' names, never by its type."""

import re
from typing import Any

VOCABULARY = 256
_LAYERS = re.compile(r"^(num|n)_(\w+_)?(layers?|blocks)$|^(encoder|decoder)_layers$|^depth$")
_NOT_LAYERS = re.compile("shared|dense|nextn|mtp|feat|conv|window|merge|adapter|per_")
# The first pattern that a setting's name matches gives its greatest value.
_MOST = [
    (re.compile(pattern), most)
    for pattern, most in (
        (r"vocab_size|^num_tokens$", VOCABULARY),
        (r"per_tok|top_?k(_experts)?$|moe_k$|selected_experts", 2),
        (r"^(n_group|topk_group|n_groups|mamba_n_groups|(num|n)_shared_experts)$", 1),
        (r"experts$", 4),
        (r"^(mamba_n_heads|mamba_num_heads|n_mamba_heads)$", 8),
        (r"(key_value|kv|linear_num_key)_heads|query_groups", 2),
        (r"heads?$(?<!d_head)(?<!dim_head)", 4),
        (r"^qk_head_dim$|^global_head_dim$", 32),
        (r"head_dim$|head_size$|^d_kv$|d_head$|^dim_head$|kv_channels|query_pre_attn_scalar", 16),
        (r"rotary_dim$|d_state$|state_size$|_rank$", 16),
        (r"per_layer_input$", 16),
        (r"intermediate|ffn|_ff$|ff_dim|mlp_dim|inner|^hidden_dim$|d_ssm$|feedforward", 128),
        (r"hidden_size$|^d_model$|n_embd|embed(ding)?_(dim|size)$|^(emb_)?dim$|_width$", 64),
        (r"projection_(dim|size)$", 64),
        (r"window(_size)?$|local_attention$|chunk_size$", 24),
        (r"^original_max_position", 128),
        (r"^max_position_embeddings$|^n_positions$|^max_seq_len$|^max_target_positions$", 256),
    )
]
# Some usual configs leave these to the checkpoint.
_UNSET = re.compile("^(vocab_size|head_dim|num_experts_per_tok|n_(routed|shared)_experts|n_group)$")
_HEAD_SIZE = re.compile("^(?!mamba).*(head_dim|head_size|rotary_dim)$")
_KEPT = re.compile("image|patch|type_vocab|conv_kernel|^window_size$|mask_")


def shrunk(settings: dict[str, Any], whole_heads: bool = False) -> dict[str, Any]:
    """With `whole_heads`, each head keeps its size, which some models have built in."""
    small = _with_few_layers(settings)
    for name, value in small.items():
        if isinstance(value, dict):
            small[name] = shrunk(value, whole_heads) if name != "id2label" else value
        elif re.search(r"token_(id|index)s?$|^pad_index$", str(name)):
            small[name] = _token(value)
        elif isinstance(value, list) and name in ("intermediate_size", "num_key_value_heads"):
            small[name] = [_size(name, each) for each in value]
        elif value is None and _UNSET.search(str(name)):
            small[name] = _size(name, 10**6)
        else:
            small[name] = _size(str(name), value)
    if "expand" in small and "num_heads" in small:
        small["num_heads"] = small["expand"] * small["hidden_size"] // small["head_dim"]
    if isinstance(heads := small.get("num_heads"), list) and small.get("embed_dim", 0) % heads[0]:
        small["embed_dim"] = 8 * heads[0]
    if small.get("is_encoder_decoder") and small.get("decoder_start_token_id") is None:
        small["decoder_start_token_id"] = small.get("bos_token_id") or 0
    if "mamba_d_head" in small:
        small["mamba_d_head"] = 16
    if settings.get("num_key_value_heads", 0) == settings.get("num_attention_heads", 1):
        small["num_key_value_heads"] = small["num_attention_heads"]
    if whole_heads:
        small |= {n: value for n, value in settings.items() if _HEAD_SIZE.search(str(n)) and value}
        width, heads = settings.get("hidden_size"), settings.get("num_attention_heads")
        if type(width) is int and type(heads) is int:
            small["hidden_size"] = width // heads * small["num_attention_heads"]
            if "head_dim" in small and not settings["head_dim"]:
                small["head_dim"] = width // heads
    elif sections := small.get("mrope_section"):
        share = int(8 * small.get("partial_rotary_factor", 1))
        rest = [share // len(sections)] * (len(sections) - 1)
        small["mrope_section"] = [share - sum(rest), *rest]
    return small


def _size(name: str, value: Any) -> Any:
    if type(value) is not int or _KEPT.search(name):
        return value
    return min(value, next((most for pattern, most in _MOST if pattern.search(name)), value))


def _token(value: Any) -> Any:
    if isinstance(value, list):
        return [_token(each) for each in value]
    is_beyond = type(value) is int and value >= VOCABULARY
    return VOCABULARY - 1 - value % 32 if is_beyond else value


def _with_few_layers(settings: dict[str, Any]) -> dict[str, Any]:
    """One layer of each kind, and two at least. Twice that, where later ones share a cache."""
    small = dict(settings)
    for name, count in settings.items():
        if type(count) is not int or not _LAYERS.search(str(name)) or _NOT_LAYERS.search(name):
            continue
        lists = {n: v for n, v in settings.items() if isinstance(v, list) and len(v) == count > 3}
        kinds = {str([each[layer] for each in lists.values()]): layer for layer in range(count)}
        kept = sorted(kinds.values())[-4:]
        kept *= 2 if len(kept) == 1 or settings.get("num_kv_shared_layers") else 1
        small |= {n: [each[layer] for layer in kept] for n, each in lists.items()}
        small[name] = min(count, len(kept))
        if own := {int(n): each for n, each in (settings.get("per_layer_config") or {}).items()}:
            small["per_layer_config"] = {
                str(new): own[old] for new, old in enumerate(kept) if old in own
            }
    for name in ("first_k_dense_replace", "num_dense_layers", "max_window_layers"):
        if small.get(name):
            small[name] = 1
    if {*(small.get("layer_types") or ())} == {"linear_attention"}:  # A hybrid needs both kinds.
        small["layer_types"][-1] = "full_attention"
    if "attn_layer_indices" in small:
        small["attn_layer_indices"] = [1]
    if "attn_layer_period" in small:
        small |= {"attn_layer_period": 2, "attn_layer_offset": 1}
    if "conv_L_cache" in small:
        small |= {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
    if small.get("num_kv_shared_layers"):
        small["num_kv_shared_layers"] = small["num_hidden_layers"] // 2
    for name in ("out_features", "out_indices", "stage_names"):  # They follow from the layers.
        small.pop(name, None)
    if isinstance(small.get("depths"), list):
        small["depths"] = [min(2, depth) for depth in small["depths"]]
    return small
