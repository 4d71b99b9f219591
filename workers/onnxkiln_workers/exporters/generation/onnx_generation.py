"""Generate tokens from the ONNX graphs in a folder, with numpy and onnxruntime alone.

    model = load(folder)
    tokens = model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=32)
    for step in model.stream(input_ids=ids, do_sample=True, seed=0):
        print(step)  # the next token of each row

Settings are named as in transformers, and default to the folder's generation_config.json. A warning
names each one that is not followed. This file is the same in every onnxkiln artifact.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

# fmt: off
DEFAULTS: dict[str, Any] = {
    "max_new_tokens": None, "min_new_tokens": None, "max_length": None, "min_length": 0,
    "bos_token_id": None, "eos_token_id": None, "pad_token_id": None,
    "decoder_start_token_id": None, "forced_bos_token_id": None, "forced_eos_token_id": None,
    "do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0, "seed": None,
    "repetition_penalty": 1.0, "encoder_repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0,
    "sequence_bias": (), "bad_words_ids": (), "suppress_tokens": (), "begin_suppress_tokens": (),
    "remove_invalid_values": False, "logits_processor": (),
}
WHISPER_DEFAULTS: dict[str, Any] = {
    "language": None, "task": None, "lang_to_id": {}, "task_to_id": {},
    "forced_decoder_ids": (), "no_timestamps_token_id": None,
}
# Each with the value at which it does nothing.
NOT_FOLLOWED: dict[str, Any] = {
    "num_beams": 1, "num_beam_groups": 1, "diversity_penalty": 0.0, "num_return_sequences": 1,
    "typical_p": 1.0, "epsilon_cutoff": 0.0, "eta_cutoff": 0.0, "top_h": None,
    "penalty_alpha": None, "dola_layers": None, "guidance_scale": 1.0, "force_words_ids": None,
    "exponential_decay_length_penalty": None, "watermarking_config": None, "token_healing": False,
    "stop_strings": None, "max_time": None, "prompt_lookup_num_tokens": None,
    "return_dict_in_generate": False, "return_timestamps": False, "no_speech_threshold": None,
    "logprob_threshold": None, "compression_ratio_threshold": None,
}
# These change no token, or only together with a setting above.
WITHOUT_EFFECT = {
    "transformers_version", "use_cache", "cache_implementation", "cache_config", "compile_config",
    "disable_compile", "output_attentions", "output_hidden_states", "output_scores",
    "output_logits", "renormalize_logits", "length_penalty", "early_stopping", "is_multilingual",
    "alignment_heads", "max_initial_timestamp_index", "prev_sot_token_id",
}
# From the sequence so far, its mask, and how many of its tokens are in the cache.
STEP_INPUTS: dict[str, Callable[[np.ndarray, np.ndarray, int], Any]] = {
    "input_ids": lambda ids, mask, read: ids[:, read:],
    "decoder_input_ids": lambda ids, mask, read: ids[:, read:],
    "attention_mask": lambda ids, mask, read: mask,
    "decoder_attention_mask": lambda ids, mask, read: mask,
    "position_ids": lambda ids, mask, read: np.maximum(mask.cumsum(-1)[:, read:] - 1, 0),
    "cache_position": lambda ids, mask, read: np.arange(read, ids.shape[1]),
    "use_cache_branch": lambda ids, mask, read: [read > 0],
}
TYPES = {
    "tensor(float)": "float32", "tensor(float16)": "float16", "tensor(double)": "float64",
    "tensor(int64)": "int64", "tensor(int32)": "int32", "tensor(bool)": "bool",
}
# fmt: on
DECODERS = ("decoder_model_merged.onnx", "decoder_model.onnx", "model.onnx")
ENCODER, LATER_STEPS = "encoder_model.onnx", "decoder_with_past_model.onnx"
USUAL_NEW_TOKENS = 20  # as in transformers, where no length is set
CUDA = "CUDAExecutionProvider"
STOP_SPINNING = "session.force_spinning_stop"
ERRORS_ONLY = 3

Values = dict[str, Any]
# By the number of tokens that must come before, and by those tokens: a token and its bias.
Biases = dict[int, dict[tuple[int, ...], list[tuple[int, float]]]]


def load(
    folder: str | Path = ".",
    providers: Sequence[Any] = ("CPUExecutionProvider",),
    session_options: ort.SessionOptions | None = None,
) -> Model:
    """`providers` and `session_options` are those of `onnxruntime.InferenceSession`."""
    folder = Path(folder)
    first = next((name for name in DECODERS if (folder / name).exists()), None)
    if first is None:
        raise FileNotFoundError(f"{folder} holds none of {', '.join(DECODERS)}.")
    names = [first]
    if first == "decoder_model.onnx" and (folder / LATER_STEPS).exists():
        names.append(LATER_STEPS)
    options = _options(session_options)
    decoders, encoder = [Graph(folder / name, providers, options) for name in names], None
    if first != "model.onnx" and (folder / ENCODER).exists():
        encoder = Graph(folder / ENCODER, providers, options)
    config = _read(folder / "config.json")
    settings = _read(folder / "generation_config.json")
    return Model(decoders, encoder, config, settings or _among(config, DEFAULTS))


def not_followed(settings: Values, config: Values) -> list[str]:
    """The names of the settings that ask for something that this file does not do."""
    known = {*_defaults(config), *WITHOUT_EFFECT}
    return sorted(
        name
        for name, value in settings.items()
        if name not in known and name[0] != "_" and value not in (None, NOT_FOLLOWED.get(name))
    )


def _options(options: ort.SessionOptions | None) -> ort.SessionOptions:
    if options is None:
        options = ort.SessionOptions()
        options.log_severity_level = ERRORS_ONLY  # It would warn of each optional input.
        options.enable_mem_pattern = False  # It plans for one set of shapes, and no step repeats.
    try:
        options.get_session_config_entry(STOP_SPINNING)
    except RuntimeError:  # A session's threads would spin on, on the cores that the next one needs.
        options.add_session_config_entry(STOP_SPINNING, "1")
    return options


class Graph:
    """A session whose outputs stay where it computes, so that a cache is never copied."""

    def __init__(self, path: Path, providers: Sequence[Any], options: Any) -> None:
        wanted = providers[0] if isinstance(providers[0], str) else providers[0][0]
        if wanted == CUDA and hasattr(ort, "preload_dlls"):
            ort.preload_dlls()  # CUDA and cuDNN, if pip installed them
        self.session = ort.InferenceSession(str(path), options, providers=list(providers))
        if wanted not in self.session.get_providers():
            raise RuntimeError(f"onnxruntime could not start {wanted}. Install it, or use another.")
        self.device = ("cpu", 0)
        if wanted == CUDA:
            self.device = ("cuda", int(self.session.get_provider_options()[CUDA]["device_id"]))
        self.required = {item.name: item for item in self.session.get_inputs()}
        optional = {item.name: item for item in self.session.get_overridable_initializers()}
        self.inputs = self.required | optional
        self.types = {name: TYPES.get(item.type) for name, item in self.inputs.items()}
        self.outputs = [item.name for item in self.session.get_outputs()]

    def taken(self, offered: Values) -> Values:
        """What it has an input for, in that input's type."""
        return {
            name: value
            if isinstance(value, ort.OrtValue)
            else np.ascontiguousarray(value, self.types[name])
            for name, value in _among(offered, self.inputs).items()
        }

    def run(self, feed: Values, outputs: list[str]) -> list[Any]:
        """Arrays on a CPU, where they are the session's own buffers. On a GPU, the logits alone."""
        if missing := sorted(self.required.keys() - feed.keys()):
            raise ValueError(f"The model needs {', '.join(missing)}.")
        if self.device[0] == "cpu":
            return self.session.run(outputs, feed)
        return self._run_bound(feed, outputs)

    def _run_bound(self, feed: Values, outputs: list[str]) -> list[Any]:
        binding = self.session.io_binding()
        for name, value in feed.items():
            if isinstance(value, ort.OrtValue):
                binding.bind_ortvalue_input(name, value)
            else:
                binding.bind_cpu_input(name, value)
        for name in outputs:
            binding.bind_output(name, *(("cpu", 0) if name == "logits" else self.device))
        binding.synchronize_inputs()
        self.session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        binding.clear_binding_inputs()  # The outputs keep the binding, and it would the old cache.
        found = enumerate(binding.get_outputs())
        return [value.numpy() if outputs[at] == "logits" else value for at, value in found]


class Decoding:
    """One batch on its way through the decoder, with its cache."""

    def __init__(self, graphs: Sequence[Graph], encoded: Values, batch: int) -> None:
        self.graphs, self.read = graphs, 0
        graph = graphs[-1]  # Of two, the first reads the prompt and takes no cache.
        values = encoded | {"logits_from": [-1]}
        self.renewed = {}  # by output: the input that it feeds in the next step
        for name in (name for name in graph.inputs if name.startswith("past_")):
            output = name.replace("past_key_values.", "present.").replace("past_", "present_", 1)
            if output in encoded:
                values[name] = encoded[output]
                continue
            shape = [size if isinstance(size, int) else None for size in graph.inputs[name].shape]
            if name.startswith("past_key_values."):
                shape = [size or 1 for size in shape]  # Free heads: any empty cache will do.
                shape[-2] = 0
            values[name] = np.zeros([batch, *(size or 0 for size in shape[1:])], np.float32)
            self.renewed[output] = name
        self.feeds = [each.taken(values) for each in graphs]
        self.step_inputs = [_among(STEP_INPUTS, each.inputs) for each in graphs]

    def scores(self, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Of the token after `ids`, which is the whole sequence so far."""
        at = -1 if self.read else 0
        graph = self.graphs[at]
        step = {name: make(ids, mask, self.read) for name, make in self.step_inputs[at].items()}
        logits, *cache = graph.run(self.feeds[at] | graph.taken(step), ["logits", *self.renewed])
        self.feeds[-1].update(zip(self.renewed.values(), cache))  # noqa: B905 (for Python 3.9)
        if self.renewed:  # A graph without a cache reads everything again.
            if not self.read:  # The cross-attention's keys and values are those of the first step.
                self.renewed = {o: n for o, n in self.renewed.items() if ".encoder." not in n}
            self.read = ids.shape[1]
        return np.ascontiguousarray(logits[:, -1], np.float32)

    def catch_up(self, ids: np.ndarray, mask: np.ndarray) -> None:
        """Read all but the last of `ids`. On a cache, a graph may take only one token at a time."""
        while 0 < self.read < ids.shape[1] - 1:
            self.scores(ids[:, : self.read + 1], mask[:, : self.read + 1])


class Model:
    def __init__(
        self, decoders: Sequence[Graph], encoder: Graph | None, config: Values, settings: Values
    ) -> None:
        self.decoders, self.encoder = decoders, encoder
        self.config, self.generation_config = config, settings

    def generate(self, input_ids: Any = None, *, streamer: Any = None, **given: Any) -> np.ndarray:
        """Each row's prompt and new tokens, padded after its end token.

        `given` holds the other inputs, and settings. A `streamer` has `put` and `end`, as those of
        transformers do.
        """
        prompt, settings, steps = self._start(input_ids, given)
        columns = [prompt]
        if streamer is not None:
            streamer.put(prompt)
        for tokens in steps:
            columns.append(tokens[:, None])
            if streamer is not None:
                streamer.put(tokens)
        if streamer is not None:
            streamer.end()
        tokens = np.concatenate(columns, 1)
        if not _is_whisper(self.config):
            return tokens
        # In transformers, Whisper returns neither its prompt nor its end token.
        tokens = tokens[:, prompt.shape[1] :]
        ended = np.isin(tokens, settings["eos_token_id"]).cumsum(1) > 0
        return np.where(ended, settings["pad_token_id"], tokens)[:, ~ended.all(0)]

    def stream(self, input_ids: Any = None, **given: Any) -> Iterator[np.ndarray]:
        """The next token of each row, as soon as it is chosen. It takes what `generate` takes."""
        return self._start(input_ids, given)[2]

    def _start(self, input_ids: Any, given: Values) -> tuple[np.ndarray, Values, Iterator[Any]]:
        given = given | {"input_ids": input_ids}
        names = {"input_ids", "attention_mask", "token_type_ids"}
        if self.encoder:
            names |= {*self.encoder.inputs, "decoder_input_ids", "decoder_attention_mask"}
        inputs = {n: np.asarray(v) for n, v in _among(given, names).items() if v is not None}
        settings = self._settings({n: v for n, v in given.items() if n not in names})
        if "input_ids" in inputs:
            inputs["attention_mask"] = _mask_of(inputs, settings)
        if self.encoder:
            batch, encoded = self._encode(self.encoder, inputs)
            decoding = Decoding(self.decoders, encoded, batch)
            prompt, mask = self._decoder_prompt(inputs, decoding, batch, settings)
        elif "input_ids" not in inputs:
            raise ValueError("The model needs input_ids.")
        else:
            prompt, mask = inputs["input_ids"], inputs["attention_mask"]
            decoding = Decoding(self.decoders, {}, len(prompt))
            if not mask[:, -1].all():
                message = 'A row ends in padding. Give the tokenizer padding_side="left".'
                warnings.warn(message, stacklevel=3)
        prompt = prompt.astype(np.int64)
        settings |= self._lengths(settings, prompt.shape[1])
        return prompt, settings, _steps(decoding, prompt, mask, inputs.get("input_ids"), settings)

    def _settings(self, given: Values) -> Values:
        defaults = _defaults(self.config)
        known = {*defaults, *NOT_FOLLOWED, *WITHOUT_EFFECT, *self.generation_config}
        if unknown := sorted(given.keys() - known):
            raise TypeError(f"Neither an input of this model nor a setting: {', '.join(unknown)}.")
        chosen = self.generation_config | given
        if names := not_followed(chosen, self.config):
            warnings.warn(f"These settings are not followed: {', '.join(names)}.", stacklevel=4)
        settings = defaults | {name: value for name, value in chosen.items() if value is not None}
        if "top_k" in given and given["top_k"] is None:
            settings["top_k"] = 0
        ends = settings["eos_token_id"] = _listed(settings["eos_token_id"])
        if settings["pad_token_id"] is None and ends:
            settings["pad_token_id"] = ends[0]
        for name in ("suppress_tokens", "begin_suppress_tokens"):
            settings[name] = np.array(list(settings[name]), np.int64)
        if settings["do_sample"] and settings["temperature"] <= 0:
            raise ValueError("temperature must be above 0. For greedy search, set do_sample=False.")
        return settings

    def _lengths(self, settings: Values, prompt: int) -> Values:
        """The bounds on the whole sequence."""
        most, least = settings["max_length"], settings["min_length"]
        if settings["max_new_tokens"] is not None:
            most = prompt + settings["max_new_tokens"]
        elif most is None:
            most = prompt + USUAL_NEW_TOKENS
            most = min(most, self.config.get("max_position_embeddings") or most)
        if most <= prompt:
            raise ValueError(f"No room after a prompt of {prompt} tokens. Raise max_new_tokens.")
        if settings["min_new_tokens"] is not None:
            least = prompt + settings["min_new_tokens"]
        return {"max_length": most, "min_length": least}

    def _encode(self, encoder: Graph, inputs: Values) -> tuple[int, Values]:
        main = next((inputs[name] for name in encoder.required if name in inputs), None)
        if main is not None and "attention_mask" in encoder.required:
            inputs = {"attention_mask": np.ones(main.shape[:2], np.int64)} | inputs
        found = encoder.run(encoder.taken(inputs), encoder.outputs)
        encoded = dict(zip(encoder.outputs, found))  # noqa: B905 (for Python 3.9)
        states = encoded["encoder_hidden_states"] = encoded["last_hidden_state"]
        batch, length = (states.shape() if isinstance(states, ort.OrtValue) else states.shape)[:2]
        mask = inputs.get("attention_mask", np.ones((batch, length), np.int64))
        return batch, {"encoder_attention_mask": mask} | encoded

    def _decoder_prompt(
        self, inputs: Values, decoding: Decoding, batch: int, settings: Values
    ) -> tuple[np.ndarray, np.ndarray]:
        start = _listed(settings["decoder_start_token_id"]) or _listed(settings["bos_token_id"])
        first = np.broadcast_to(np.reshape(start, (-1, 1)), (batch, 1)) if start else None
        if (prompt := inputs.get("decoder_input_ids")) is None:
            if first is None:
                raise ValueError("The model needs decoder_input_ids or decoder_start_token_id.")
            if _is_whisper(self.config):
                first = self._whisper_prompt(first, decoding, settings)
            return first, np.ones_like(first)
        if prompt.ndim != 2 or len(prompt) != batch:
            raise ValueError(f"decoder_input_ids must be ({batch}, length), not {prompt.shape}.")
        mask = inputs.get("decoder_attention_mask", np.ones_like(prompt))
        # transformers puts the start token before a prompt that lacks it, but not for these two.
        is_donut = "donut" in self.config.get("encoder", {}).get("model_type", "")
        if first is None or is_donut or _is_whisper(self.config) or (prompt[:, :1] == first).any():
            return prompt, mask
        return np.hstack([first, prompt]), np.hstack([np.ones_like(first), mask])

    def _whisper_prompt(
        self, first: np.ndarray, decoding: Decoding, settings: Values
    ) -> np.ndarray:
        """The start token, the language (detected unless it is named), the task, no timestamps."""
        language, task, languages = settings["language"], settings["task"], settings["lang_to_id"]
        tokens = []
        if language is None and task is None:
            forced = settings["forced_decoder_ids"] or self.config.get("forced_decoder_ids") or ()
            tokens = [token for _, token in forced]
        if language is not None:
            codes = [f"<|{code.strip('<|>').lower()}|>" for code in _listed(language)]
            tokens = [[_look_up("language", code, languages) for code in codes]]
            task = task or ("transcribe" if settings["task_to_id"] else None)
        elif languages and (not tokens or tokens[0] is None):
            # The search goes on from this step, whose cross-attention's keys are costly.
            scores = decoding.scores(first, np.ones_like(first))
            choices = np.array(sorted(languages.values()))
            tokens[:1] = [choices[scores[:, choices].argmax(-1)]]
        if task is not None:
            tokens.append(_look_up("task", task, settings["task_to_id"]))
        if not tokens or not np.array_equal(tokens[-1], settings["no_timestamps_token_id"]):
            tokens.append(settings["no_timestamps_token_id"])
        rest = [np.broadcast_to(token, len(first)) for token in tokens if token is not None]
        return np.column_stack([first, *rest])


def _steps(
    decoding: Decoding, ids: np.ndarray, mask: np.ndarray, source: Any, settings: Values
) -> Iterator[np.ndarray]:
    random, ended = np.random.default_rng(settings["seed"]), np.zeros(len(ids), bool)
    prompt = ids.shape[1]
    processors: Sequence[Callable] = settings["logits_processor"]
    ends, biases = np.array(settings["eos_token_id"], np.int64), _biases(settings)
    decoding.catch_up(ids, mask)
    while ids.shape[1] < settings["max_length"] and not ended.all():
        scores = decoding.scores(ids, mask)
        for row, tokens in enumerate(ids):
            _add_biases(scores[row], tokens, biases)
            _discourage(scores[row], tokens, None if source is None else source[row], settings)
        _constrain(scores, ids.shape[1], prompt, settings)
        for process in processors:
            scores = process(ids, scores)
        if settings["do_sample"]:
            tokens = np.array([_sample(row, settings, random) for row in scores], np.int64)
        else:
            tokens = scores.argmax(-1)
        if ended.any():
            tokens[ended] = settings["pad_token_id"]
        new = tokens[:, None]
        ended |= (new == ends).any(1)
        ids, mask = np.concatenate([ids, new], 1), np.concatenate([mask, np.ones_like(new)], 1)
        yield tokens


def _biases(settings: Values) -> Biases:
    ends = [[token] for token in settings["eos_token_id"]]
    banned = [(words, -np.inf) for words in settings["bad_words_ids"] if list(words) not in ends]
    given = settings["sequence_bias"]
    table: Biases = {}
    for words, bias in [*(given.items() if isinstance(given, dict) else given), *banned]:
        *before, token = words
        table.setdefault(len(before), {}).setdefault(tuple(before), []).append((token, bias))
    return table


def _add_biases(scores: np.ndarray, ids: np.ndarray, biases: Biases) -> None:
    for length, table in biases.items():
        if length < len(ids):
            for token, bias in table.get(tuple(ids[len(ids) - length :].tolist()), ()):
                scores[token] += bias


def _discourage(scores: np.ndarray, ids: np.ndarray, source: Any, settings: Values) -> None:
    """Change one row's scores by what it holds so far, and by what its encoder read."""
    for seen, penalty, size in (
        (source, 1 / settings["encoder_repetition_penalty"], "encoder_no_repeat_ngram_size"),
        (ids, settings["repetition_penalty"], "no_repeat_ngram_size"),
    ):
        if seen is not None and penalty != 1:
            old = scores[seen]
            scores[seen] = np.where(old < 0, old * penalty, old / penalty)
        if seen is not None and 0 < (n := settings[size]) <= min(len(seen), len(ids) + 1):
            grams = np.lib.stride_tricks.sliding_window_view(seen, n)
            scores[grams[(grams[:, :-1] == ids[len(ids) - n + 1 :]).all(1), -1]] = -np.inf


def _constrain(scores: np.ndarray, length: int, prompt: int, settings: Values) -> None:
    """Forbid and force tokens by their place in the sequence."""

    def forbid(tokens: Any) -> None:
        if len(tokens):
            tokens = np.asarray(tokens)
            scores[:, tokens[(tokens >= 0) & (tokens < scores.shape[1])]] = -np.inf

    if length < settings["min_length"]:
        forbid(settings["eos_token_id"])
    first, last = settings["forced_bos_token_id"], settings["forced_eos_token_id"]
    for place, forced in ((1, first), (settings["max_length"] - 1, last)):
        if length == place and forced is not None:
            scores[:] = -np.inf
            scores[:, forced] = 0
    if settings["remove_invalid_values"]:
        np.nan_to_num(scores, copy=False)
    forbid(settings["suppress_tokens"])
    if length == prompt + (prompt == 1 and first is not None):
        forbid(settings["begin_suppress_tokens"])


def _sample(scores: np.ndarray, settings: Values, random: np.random.Generator) -> int:
    tokens = np.arange(len(scores))
    if 0 < (k := settings["top_k"]) < len(scores):
        tokens = np.flatnonzero(scores >= np.partition(scores, -k)[-k])
    weights = np.exp((scores[tokens].astype(float) - scores.max()) / settings["temperature"])
    if settings["top_p"] < 1:
        order = np.argsort(-weights)
        total = weights[order].cumsum()
        weights[order[1:][total[:-1] >= settings["top_p"] * total[-1]]] = 0
    weights[weights < settings["min_p"]] = 0  # The best token weighs 1.
    return random.choice(tokens, p=weights / weights.sum())


def _mask_of(inputs: Values, settings: Values) -> np.ndarray:
    """Without a mask, the padding token is padding, unless it is also an end token."""
    ids, pad = inputs["input_ids"], settings["pad_token_id"]
    if ids.ndim != 2 or ids.size == 0 or ids.dtype.kind not in "iu":
        raise ValueError(f"input_ids must be integers of shape (batch, length), not {ids.shape}.")
    real = np.ones_like(ids) if pad in (None, *settings["eos_token_id"]) else ids != pad
    mask = inputs.get("attention_mask", real)
    if mask.shape != ids.shape:
        raise ValueError(f"attention_mask is {mask.shape}, but input_ids is {ids.shape}.")
    return mask.astype(np.int64)


def _look_up(what: str, name: str, table: dict[str, int]) -> int:
    if name not in table:
        raise ValueError(f"Unknown {what} {name}. This model has: {', '.join(table) or 'none'}.")
    return table[name]


def _defaults(config: Values) -> Values:
    return DEFAULTS | WHISPER_DEFAULTS if _is_whisper(config) else DEFAULTS


def _is_whisper(config: Values) -> bool:
    return config.get("model_type") == "whisper"


def _listed(value: Any) -> list[Any]:
    return [] if value is None else np.ravel(value).tolist()


def _among(values: Values, names: Any) -> Values:
    return {name: value for name, value in values.items() if name in names}


def _read(path: Path) -> Values:
    return json.loads(path.read_text("utf-8")) if path.exists() else {}
