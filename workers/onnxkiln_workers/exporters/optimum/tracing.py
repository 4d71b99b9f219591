"""Changes to how Optimum traces one graph. Names and types of inputs and outputs stay its own."""

import functools
import inspect
from typing import Any

import numpy as np
import torch
from optimum.exporters.onnx import OnnxConfig
from optimum.utils.input_generators import (
    Dinov2DummyInputGenerator,
    DummyVisionInputGenerator,
    DummyVisionStaticInputGenerator,
)
from transformers import PreTrainedModel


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
