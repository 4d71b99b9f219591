"""`genai_config.json`, from the graph's description and the source's generation config."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxkiln_workers.exporters.bundle.generation import Prompting
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.exporters.bundle.stored import read_config
from onnxkiln_workers.passes.engine.rewrite import Form

# The engine runs these as it runs a "decoder", and applications choose their prompts by the name.
# Its "gpt2" wants keys and values in one tensor.
_PLAIN_TYPES = frozenset(
    "ernie4_5 gemma gemma2 gemma3_text gemma4_text granite llama mistral nemotron olmo phi phi3 "
    "phimoe qwen2 qwen3 smollm3".split()
)
# The settings that the engine has too, each with its default in transformers.
_FOLLOWED: dict[str, Any] = {
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "num_beams": 1,
    "length_penalty": 1.0,
    "early_stopping": False,
}
# It lacks these. They change the tokens even of a greedy search...
_STEERING = (
    "bad_words_ids begin_suppress_tokens encoder_no_repeat_ngram_size encoder_repetition_penalty "
    "exponential_decay_length_penalty forced_bos_token_id forced_eos_token_id guidance_scale "
    "sequence_bias suppress_tokens watermarking_config"
).split()
# ...and these only what is sampled, or where it stops.
_OTHERS = (
    "epsilon_cutoff eta_cutoff max_new_tokens max_time min_new_tokens min_p stop_strings top_h "
    "typical_p"
).split()
_NEUTRAL = {"encoder_repetition_penalty": 1.0, "guidance_scale": 1.0, "typical_p": 1.0}
# The engine wants a limit, also of a model that sets none.
_ANY_CONTEXT = 32_768
# It allocates a shared buffer for the whole of `max_length` at once, and fills it with zeros.
_USUAL_BUFFER_BYTES, _FLOAT_BYTES, _ROUND_LENGTH = 2**30, 4, 1024


@dataclass(frozen=True)
class Config:
    content: dict[str, Any]
    costs: list[str]
    chooses_alike: bool  # whether a greedy search follows the rules of the source's

    @property
    def model(self) -> dict[str, Any]:
        return self.content["model"]

    def write(self, folder: Path) -> None:
        (folder / "genai_config.json").write_text(json.dumps(self.content, indent=2) + "\n")


def context_of(prompting: Prompting) -> int:
    return prompting.max_length or _ANY_CONTEXT


def configure(
    folder: Path, graph: Graph, form: Form, prompting: Prompting, model_type: str, vocabulary: int
) -> Config:
    # As in transformers, the model's config serves only where there is no generation config.
    own = read_config(folder / "generation_config.json") or read_config(folder / "config.json")
    given = {name: value for name, value in own.items() if value is not None}
    tokens, costs = _special_tokens(given, prompting, vocabulary)
    context = context_of(prompting)
    search = _search(given, context, vocabulary) | {"past_present_share_buffer": not form.obstacle}
    if not form.obstacle and (fits := _affordable_length(graph)) < search["max_length"]:
        search["max_length"] = fits
        costs.append(
            f"The engine allocates its whole cache at once, so max_length is {fits:,} unless a "
            f"call sets it. The model takes {context:,} tokens."
        )
    lacking = [n for n in _STEERING + _OTHERS if given.get(n) and given[n] != _NEUTRAL.get(n)]
    lacking += ["num_beams"] * (search["num_beams"] != given.get("num_beams", 1))
    if lacking:
        costs.append(f"The engine does not follow the generation config's {', '.join(lacking)}.")
    model = {
        "type": model_type if model_type in _PLAIN_TYPES else "decoder",
        "context_length": context,
        "vocab_size": vocabulary,
        **tokens,
        "decoder": _decoder(graph),
    }
    return Config({"model": model, "search": search}, costs, not {*lacking} & {*_STEERING})


def _special_tokens(
    given: dict[str, Any], prompting: Prompting, vocabulary: int
) -> tuple[dict[str, Any], list[str]]:
    def valid(value: Any) -> list[int]:
        listed = value if isinstance(value, list) else [value]
        return [each for each in listed if isinstance(each, int) and 0 <= each < vocabulary]

    first, ends, pads = (valid(given.get(f"{name}_token_id")) for name in ("bos", "eos", "pad"))
    costs = []
    if not ends:
        ends = valid(prompting.end_token) or pads or [0]
        costs.append(f"The model names no end token and the engine needs one, so {ends[0]} ends.")
    tokens = {"eos_token_id": ends, "pad_token_id": (pads or ends)[0]}
    return tokens | ({"bos_token_id": first[0]} if first else {}), costs


def _search(given: dict[str, Any], context: int, vocabulary: int) -> dict[str, Any]:
    search = {name: given.get(name, usual) for name, usual in _FOLLOWED.items()}
    own = None if "max_new_tokens" in given else given.get("max_length")
    return search | {
        "max_length": min(context, own or context),
        "top_k": min(search["top_k"], vocabulary),
        "num_beams": 1 if search["do_sample"] else search["num_beams"],  # It samples no beams.
        "early_stopping": search["early_stopping"] is True,
    }


def _affordable_length(graph: Graph) -> int:
    shapes: list[Any] = [each.dims for each in graph.inputs if each.is_cache]
    per_token = _FLOAT_BYTES * sum(heads * size for _, heads, _, size in shapes)
    return max(2, _USUAL_BUFFER_BYTES // per_token // _ROUND_LENGTH) * _ROUND_LENGTH


def _decoder(graph: Graph) -> dict[str, Any]:
    """Where layers differ in their heads, the engine reads them off the graph."""
    names = {each.meaning: each.name for each in graph.inputs}
    caches = [each for each in graph.inputs if each.is_cache]
    _, kv_heads, _, head_size = caches[0].dims
    return {
        "filename": graph.file,
        "session_options": {"provider_options": []},
        "num_hidden_layers": len(caches) // 2,
        "num_attention_heads": graph.num_heads or kv_heads,
        "num_key_value_heads": kv_heads,
        "head_size": head_size,
        **({"hidden_size": graph.hidden_size} if graph.hidden_size else {}),
        "inputs": {
            "input_ids": names["ids"],
            "attention_mask": names["mask"],
            "past_key_names": "past_key_values.%d.key",
            "past_value_names": "past_key_values.%d.value",
        },
        "outputs": {
            "logits": graph.logits,
            "present_key_names": "present.%d.key",
            "present_value_names": "present.%d.value",
        },
    }
