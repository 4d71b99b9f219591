"""Each graph of a model as a flat function of named tensors, with two calls of different sizes.

The first call is traced. It has a padded batch and several new tokens on a filled cache, because
one row, one token and an empty cache each take shortcuts.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import EncoderDecoderCache

from onnxkiln_workers.exporters.bundle.masks import mask_of, positions_of
from onnxkiln_workers.exporters.inputs.layout import PAST, present_name
from onnxkiln_workers.exporters.inputs.media import at_image_size
from onnxkiln_workers.exporters.inputs.signature import signature_of
from onnxkiln_workers.exporters.inputs.text import vocabulary_of
from onnxkiln_workers.exporters.pytorch.model import as_torch
from onnxkiln_workers.exporters.pytorch.refusal import is_refusal
from onnxkiln_workers.exporters.pytorch.state import unchanged
from onnxkiln_workers.exporters.traced.cache import UnknownCache, cache_like, tensors_in
from onnxkiln_workers.exporters.traced.dummies import AxisNames, dummy_inputs
from onnxkiln_workers.exporters.traced.model import TorchTensors, TracedModel
from onnxkiln_workers.exporters.traced.patches import traceable

ENCODER, DECODER = "encoder_model.onnx", "decoder_model.onnx"
# In the two calls. No two axes have the same pair of sizes.
BATCH, LENGTH, NEW, CACHED = (2, 3), (16, 11), (5, 4), (7, 10)
_TOTAL = (NEW[0] + CACHED[0], NEW[1] + CACHED[1])


@dataclass(frozen=True)
class Part:
    file: str
    run: Callable[[TorchTensors], TorchTensors]
    calls: list[TorchTensors]
    axis_names: AxisNames = field(default_factory=dict)


@torch.no_grad()
def parts_of(source: TracedModel, notes: list[str]) -> list[Part]:
    decoder = signature_of(source).decoder
    if decoder == "causal":
        return [_decoder(source, notes)]
    calls = [dummy_inputs(source, *sizes) for sizes in zip(BATCH, LENGTH, strict=True)]
    if decoder == "cross":
        return _encoder_and_decoder(source, [as_torch(call) for call in calls], notes)
    if calls[1].get("pixel_values", np.empty(0)).ndim == 4:
        calls[1] = _at_another_size(source, calls[1])
    return [Part("model.onnx", source.whole, [as_torch(call) for call in calls])]


def _at_another_size(source: TracedModel, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """If the model takes images of another size."""
    height, width = inputs["pixel_values"].shape[2:]
    resized = at_image_size(inputs, (height + 32, width + 96))
    try:
        with unchanged(source.model):
            source.whole(as_torch(resized))
    except Exception as error:
        if not is_refusal(error):
            raise
        return inputs
    return resized


def _tokens(source: TracedModel, batch: int, start: int, end: int) -> TorchTensors:
    mask = mask_of([end - row for row in range(batch)], "left")
    inputs = {"input_ids": vocabulary_of(source, "decoder").fill(mask)[:, start:]}
    inputs["attention_mask"] = mask
    if source.accepts("position_ids"):
        inputs["position_ids"] = positions_of(mask)[:, start:]
    return as_torch(inputs)


def _decoder(source: TracedModel, notes: list[str]) -> Part:
    with unchanged(source.model):
        own = source.step(_tokens(source, BATCH[0], 0, CACHED[0]), None).get("cache")

    def cached(inputs: TorchTensors) -> TorchTensors:
        tokens = {name: value for name, value in inputs.items() if not name.startswith("past_")}
        keys = (value for name, value in inputs.items() if name.startswith(PAST))
        if (first := next(keys, None)) is not None:
            length = first.shape[2]
        else:
            length = tokens["attention_mask"].shape[1] - tokens["input_ids"].shape[1]
            # With states alone, a model masks the new tokens and no others.
            tokens["attention_mask"] = tokens["attention_mask"][:, length:]
        result = source.step(tokens, cache := cache_like(own, inputs, length))
        return _results(source, result) | _presents(cache)

    def uncached(inputs: TorchTensors) -> TorchTensors:
        return _results(source, source.step(inputs, None, use_cache=False))

    calls = []
    try:
        for batch, past, total in zip(BATCH, CACHED, _TOTAL, strict=True):
            with traceable(source.model):
                source.step(_tokens(source, batch, 0, past), cache := cache_like(own, {}, 0))
            calls.append(_tokens(source, batch, past, total) | tensors_in(cache))
    except UnknownCache as unknown:
        notes.append(_without_a_cache(unknown))
        calls = [_tokens(source, b, 0, n) for b, n in zip(BATCH, LENGTH, strict=True)]
        return Part("model.onnx", uncached, calls)
    names = {CACHED: "past_sequence_length", _TOTAL: "past_sequence_length + sequence_length"}
    return Part("model.onnx", cached, calls, names)


def _encoder_and_decoder(
    source: TracedModel, calls: list[TorchTensors], notes: list[str]
) -> list[Part]:
    """The encoder also gives the keys and values of cross-attention, so one decoder serves all."""
    with unchanged(source.model):
        states_class = type(source.encode(calls[0]))

    def step(inputs: TorchTensors, cache: Any) -> Any:
        given = {
            "decoder_input_ids": inputs["input_ids"],
            "encoder_outputs": states_class(last_hidden_state=inputs["encoder_hidden_states"]),
            "attention_mask": inputs.get("encoder_attention_mask"),
        }
        return source.step(given, cache)

    def context(inputs: TorchTensors, encoded: Any) -> TorchTensors:
        masks = {f"encoder_{n}": value for n, value in inputs.items() if n == "attention_mask"}
        return {"encoder_hidden_states": encoded["last_hidden_state"], **masks}

    def ids(batch: int, length: int) -> TorchTensors:
        mask = np.ones((batch, length), np.int64)
        return as_torch({"input_ids": vocabulary_of(source, "decoder").fill(mask)})

    with unchanged(source.model):
        contexts = [context(call, source.encode(call)) for call in calls]
        own = step(ids(BATCH[0], 2) | contexts[0], None).get("cache")

    masks_tokens = all(
        each.get("encoder_attention_mask", torch.empty(0)).shape
        == each["encoder_hidden_states"].shape[:2]
        for each in contexts
    )

    def cache_of(inputs: TorchTensors) -> Any:
        if not isinstance(own, EncoderDecoderCache):
            raise UnknownCache(type(own).__name__)
        return EncoderDecoderCache(
            cache_like(own.self_attention_cache, inputs, 0, "decoder."),
            cache_like(own.cross_attention_cache, inputs, 0, "encoder."),
        )

    def encoder(inputs: TorchTensors) -> TorchTensors:
        encoded = source.encode(inputs)
        outputs = {"last_hidden_state": (hidden := encoded["last_hidden_state"])}
        if is_cached:
            # Of this call, the trace keeps only the projections of the encoder's states.
            first = {"input_ids": torch.zeros((hidden.shape[0], 2), dtype=torch.int64)}
            known = context(inputs, encoded)
            if masks_tokens:  # The decoder reads none of these, so the passes may skip them.
                real = inputs["attention_mask"].bool()[..., None]
                known["encoder_hidden_states"] = torch.where(real, hidden, 0.0)
            step(first | known, cache := cache_of({}))
            outputs |= _presents(cache.cross_attention_cache, "encoder.")
        return outputs

    def decoder(inputs: TorchTensors) -> TorchTensors:
        cache: Any = cache_of(inputs) if is_cached else None
        result = _results(source, step(inputs, cache))
        return result | (_presents(cache.self_attention_cache, "decoder.") if is_cached else {})

    steps = [
        ids(batch, new) | known for batch, new, known in zip(BATCH, NEW, contexts, strict=True)
    ]
    try:
        for call, batch, past in zip(steps, BATCH, CACHED, strict=True):
            with traceable(source.model):
                step(call | ids(batch, past), cache := cache_of({}))
            call |= tensors_in(cache.self_attention_cache, "decoder.")
            call |= tensors_in(cache.cross_attention_cache, "encoder.")
        is_cached = True
    except UnknownCache as unknown:
        notes.append(_without_a_cache(unknown))
        is_cached = False
    one, other = (each["encoder_hidden_states"].shape[1] for each in contexts)
    names = {CACHED: "past_sequence_length", _TOTAL: "past_sequence_length + sequence_length"}
    return [
        Part(ENCODER, encoder, calls),
        Part(DECODER, decoder, steps, names | {(one, other): "encoder_sequence_length"}),
    ]


def _results(source: TracedModel, result: Any) -> TorchTensors:
    asked = source.asked(result).items()
    return {"logits": result["logits"]} | {n: v for n, v in asked if not n.startswith("encoder")}


def _presents(cache: Any, part: str = "") -> TorchTensors:
    return {present_name(name): value for name, value in tensors_in(cache, part).items()}


def _without_a_cache(unknown: UnknownCache) -> str:
    kind = "in no form that transformers knows" if str(unknown) == "NoneType" else f"in a {unknown}"
    return (
        f"The graph has no cache, since the model keeps its past {kind}. Each step reads the "
        "whole text again, so generating is slow."
    )
