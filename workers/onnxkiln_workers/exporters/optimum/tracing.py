"""Trace one graph with Optimum. The names and types of inputs and outputs stay its own."""

import functools
import inspect
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnxruntime
import torch
from optimum.exporters.onnx import OnnxConfig, export
from optimum.utils.input_generators import (
    Dinov2DummyInputGenerator,
    DummyVisionInputGenerator,
    DummyVisionStaticInputGenerator,
)
from transformers import PreTrainedModel

from onnxkiln_workers.exporters.inputs.media import at_image_size
from onnxkiln_workers.exporters.pytorch.weights import weights_apart
from onnxkiln_workers.pipeline.runtime.machine import release_free_memory
from onnxkiln_workers.pipeline.runtime.sessions import within_the_cpu_limit


def trace_graph(
    model: PreTrainedModel, config: OnnxConfig, path: Path, opset: int, shapes: dict[str, int]
) -> set[int]:
    """Optimum's export of one graph, with the weights in a file of their own.

    Returns the addresses of the weights that the graph reads.
    """
    with weights_apart(path) as reached:
        export(model, config, path, opset, input_shapes=shapes, disable_dynamic_axes_fix=True)
    release_free_memory()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_prepacking", "1")  # It is one more copy.
    with within_the_cpu_limit(), mock.patch("onnxruntime.SessionOptions", lambda: options):
        config.fix_dynamic_axes(path, input_shapes=shapes, dtype="fp32")
    return reached


def trace_on_a_real_cache(model: PreTrainedModel, config: OnnxConfig) -> None:
    """Trace a cached step on several new tokens, and on a cache of the shape that the model makes.

    Optimum gives an encoder-decoder one new token. One token needs no causal mask, so none is
    recorded, and the graph is silently wrong for two. It also derives the cache's shape from the
    config, and misses grouped heads or an explicit head size in some architectures.
    """

    def full_length(generator: Any, name: str, framework: str, input_shapes: Any) -> Any:
        return generator.generate(
            name, framework=framework, int_dtype=config.int_dtype, float_dtype=config.float_dtype
        )

    config.overwrite_shape_and_generate_input = full_length
    generate = config.generate_dummy_inputs
    real = _cache_of(model) if config.task == "text-generation" else None

    def with_real_cache(framework: str = "pt", **shapes: int) -> dict[str, Any]:
        inputs = generate(framework=framework, **shapes)
        dummy = inputs.get("past_key_values")
        if not dummy or not all(isinstance(t, tuple) and t[0].ndim == 4 for t in dummy):
            return inputs
        # Cross-attention has the decoder's heads; Optimum gives it the encoder's.
        layers = real or [(*layer[:2], *layer[:2]) for layer in dummy]
        zeros = torch.zeros if framework == "pt" else functools.partial(np.zeros, dtype=np.float32)
        inputs["past_key_values"] = [
            tuple(
                zeros((given.shape[0], right.shape[1], given.shape[2], right.shape[3]))
                for given, right in zip(*pair, strict=False)
            )
            for pair in zip(dummy, layers, strict=True)
        ]
        return inputs

    config.generate_dummy_inputs = with_real_cache


def _cache_of(model: PreTrainedModel) -> list[Any]:
    tokens = torch.zeros((1, 2), dtype=torch.int64)
    with torch.no_grad():
        output = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=True)
    cache = output.past_key_values
    if hasattr(cache, "key_cache") and not hasattr(cache, "layers"):
        return list(zip(cache.key_cache, cache.value_cache, strict=True))
    layers = cache.to_legacy_cache() if hasattr(cache, "to_legacy_cache") else cache
    return [layer[:2] if isinstance(layer, tuple) else layer for layer in layers]


def trace_at_the_configured_image_size(config: OnnxConfig) -> None:
    """Optimum takes some models' image size from their processor, and fails where there is none."""
    needs_processor = (Dinov2DummyInputGenerator, DummyVisionStaticInputGenerator)
    config.DUMMY_INPUT_GENERATOR_CLASSES = tuple(
        DummyVisionInputGenerator if generator in needs_processor else generator
        for generator in config.DUMMY_INPUT_GENERATOR_CLASSES
    )


def trace_at_image_size(config: OnnxConfig, size: tuple[int, int]) -> None:
    generate = config.generate_dummy_inputs

    def resized(framework: str = "pt", **shapes: int) -> dict[str, Any]:
        inputs = generate(framework=framework, **shapes)
        images = {name: np.asarray(v) for name, v in inputs.items() if name.startswith("pixel_")}
        convert = torch.from_numpy if framework == "pt" else np.asarray
        return inputs | {name: convert(v) for name, v in at_image_size(images, size).items()}

    config.generate_dummy_inputs = resized


def add_sentence_embedding(
    model: PreTrainedModel, config: OnnxConfig, head: torch.nn.Module
) -> None:
    """Give the graph a second output: `head(last_hidden_state, attention_mask)`."""
    outputs = {
        "last_hidden_state": config.outputs["last_hidden_state"],
        "sentence_embedding": {0: "batch_size"},
    }
    # `outputs` is a property, so only a class can replace it.
    config.__class__ = type(type(config).__name__, (type(config),), {"outputs": outputs})
    # As a child module, its weights are exported as initializers.
    model.add_module("sentence_head", head)
    patch = config.patch_model_for_export

    def patch_with_head(*args: Any, **kwargs: Any) -> Any:
        patcher = patch(*args, **kwargs)
        encode = patcher.patched_forward

        @functools.wraps(encode)
        def embed(*args: Any, **kwargs: Any) -> dict[str, torch.Tensor]:
            mask = inspect.signature(encode).bind(*args, **kwargs).arguments["attention_mask"]
            hidden = encode(*args, **kwargs)["last_hidden_state"]
            return {"last_hidden_state": hidden, "sentence_embedding": head(hidden, mask)}

        patcher.patched_forward = embed
        return patcher

    config.patch_model_for_export = patch_with_head
