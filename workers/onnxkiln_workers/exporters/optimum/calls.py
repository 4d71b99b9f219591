"""Call a model as transformers 4 wants, for what its graphs are compared with."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from onnxkiln_workers.exporters.bundle.agreement import MAX_KEPT_VALUES, Expected, Tensors, expect
from onnxkiln_workers.exporters.bundle.cases import Case, Decoding
from onnxkiln_workers.exporters.inputs.layout import MEANINGS
from onnxkiln_workers.exporters.inputs.signature import Signature
from onnxkiln_workers.exporters.optimum.interface import with_inner_outputs
from onnxkiln_workers.exporters.pytorch.model import Answers, LoadedModel, as_torch
from onnxkiln_workers.exporters.pytorch.reference import flat, real_positions
from onnxkiln_workers.exporters.pytorch.state import unchanged

CACHE_NAMES = {
    1: ("key_value",),
    2: ("key", "value"),
    4: ("decoder.key", "decoder.value", "encoder.key", "encoder.value"),
}


def whole_outputs(source: LoadedModel, case: Case) -> Tensors:
    inputs = as_torch(case.inputs)
    asked = {"return_dict": True} if source.accepts("return_dict") else {}
    outputs = with_inner_outputs(source.model, lambda: source.model(**inputs, **asked))
    if source.sentence_head is not None:
        hidden = outputs["last_hidden_state"]
        outputs["sentence_embedding"] = source.sentence_head(hidden, inputs["attention_mask"])
    return flat(outputs)


@torch.no_grad()
def part_outputs(module: Any, config: Any, case: Case) -> Tensors:
    """Of one graph's module as it is; through Optimum's patches only where they make them."""
    inputs = {case.source_names.get(name, name): value for name, value in case.inputs.items()}

    def run() -> Tensors:
        with unchanged(module):
            outputs = with_inner_outputs(module, lambda: module(**as_torch(inputs)))
        return flat({config.torch_to_onnx_output_map.get(k, k): v for k, v in outputs.items()})

    outputs: Tensors = {}
    if case.file in ("model.onnx", "encoder_model.onnx"):
        with suppress(TypeError):  # an argument that only the patched model takes
            outputs = run()
    if not set(config.outputs) <= set(outputs):
        with unchanged(module), _patched(module, config):
            outputs = run()
    return {name: value for name, value in outputs.items() if name in config.outputs}


@contextmanager
def _patched(module: Any, config: Any) -> Iterator[None]:
    configs = [m.config for m in module.modules() if hasattr(getattr(m, "config", 0), "use_cache")]
    settings = [item.use_cache for item in configs]
    try:
        with config.patch_model_for_export(module):
            yield
    finally:
        for item, use_cache in zip(configs, settings, strict=True):
            item.use_cache = use_cache


def continued(source: LoadedModel, decoding: Decoding, with_positions: bool) -> Answers:
    model, kept = source.model, slice(-1 if source.last_logits else 0, None)
    # The model's own choice of cache may forget what lies outside a window; the export's does not.
    takes_cache = getattr(model, "_supports_cache_class", None)
    if takes_cache is None:
        takes_cache = model._supports_default_dynamic_cache()
    cache = DynamicCache() if takes_cache else None
    names = ["input_ids", "attention_mask", *["position_ids"] * with_positions]
    names += ["cache_position"] * source.accepts("cache_position")
    reference: Answers = []
    for start, end in decoding.spans():
        given = decoding.inputs(start, end)
        inputs = as_torch({name: given[MEANINGS[name]] for name in names})
        output = model(**inputs, past_key_values=cache, use_cache=True, return_dict=True)
        cache = output.past_key_values
        real = decoding.mask[:, start:end][:, kept]
        reference.append({"logits": expect(output.logits[:, kept].numpy(), real)})
    reference[-1] |= _cache(cache, decoding.mask, None)
    return reference


def translated(
    source: LoadedModel, signature: Signature, case: Case, decoding: Decoding
) -> Answers:
    model, inputs = source.model, as_torch(case.inputs)
    encoded = model.get_encoder()(**inputs, return_dict=True)
    hidden = encoded.last_hidden_state.numpy()
    real = real_positions(source, signature, case, "last_hidden_state", hidden)
    reference: Answers = [{"last_hidden_state": expect(hidden, real)}]
    mask = {name: value for name, value in inputs.items() if name == "attention_mask"}
    cache = None
    for start, end in decoding.spans():
        output = model(
            **mask,
            encoder_outputs=encoded,
            decoder_input_ids=torch.tensor(decoding.ids[:, start:end]),
            past_key_values=cache,
            use_cache=True,
            return_dict=True,
        )
        cache = output.past_key_values
        reference.append({"logits": expect(output.logits.numpy())})
    reference[-1] |= _cache(cache, decoding.mask, real)
    return reference


def _cache(cache: Any, real: np.ndarray, real_source: np.ndarray | None) -> dict[str, Expected]:
    """The cache after the last call, which holds what every call before it wrote."""
    layers = cache.to_legacy_cache() if hasattr(cache, "to_legacy_cache") else cache or ()
    tensors = {}
    for index, layer in enumerate(layers):
        parts = [layer] if torch.is_tensor(layer) else layer
        for name, tensor in zip(CACHE_NAMES[len(parts)], parts, strict=True):
            if tensor is not None:
                tensors[f"present.{index}.{name}"] = tensor.numpy()
    expected = {}
    for name, value in tensors.items():
        marks = real_source if ".encoder." in name else real
        if marks is not None and value.ndim == 4:
            marks = marks[:, None]
        expected[name] = expect(value, marks, MAX_KEPT_VALUES // len(tensors))
    return expected
