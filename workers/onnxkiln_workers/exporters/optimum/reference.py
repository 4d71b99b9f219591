"""Run a case through PyTorch, and keep what its outputs are compared with."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from onnxkiln_workers.exporters.bundle.agreement import (
    JITTER,
    JITTER_RUNS,
    MAX_KEPT_VALUES,
    Expected,
    Tensors,
    expect,
)
from onnxkiln_workers.exporters.bundle.cases import Case, Decoding, Output, Reference
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.exporters.inputs.layout import MEANINGS, PAST, PRESENT, input_names
from onnxkiln_workers.exporters.inputs.signature import Signature
from onnxkiln_workers.exporters.optimum.interface import with_inner_outputs
from onnxkiln_workers.exporters.optimum.state import unchanged
from onnxkiln_workers.exporters.optimum.torch_model import TorchModel, as_torch

# For each call of a case (the encoder or whole model, then each of the decoder's), its outputs.
Answers = list[dict[str, Expected]]

# Outputs with one vector for each row of the batch, and not one for each position.
POOLED_OUTPUTS = {"sentence_embedding", "pooler_output", "text_embeds", "image_embeds"}
POOLED_TASKS = {"audio-classification", "image-classification", "text-classification"}
CACHE_NAMES = {
    1: ("key_value",),
    2: ("key", "value"),
    4: ("decoder.key", "decoder.value", "encoder.key", "encoder.value"),
}


def reference_of(
    source: TorchModel, signature: Signature, case: Case, graphs: tuple[Graph, ...]
) -> Reference:
    """Padded positions are left out."""
    names, calls = input_names(graphs), []
    answers = answers_of(source, signature, case, names)
    for label, expected in zip(case.labels(), answers, strict=True):
        if case.decoding is None:
            # PyTorch returns more than is exported. On dummy inputs, the signature lists none.
            graph = next((g for g in graphs if case.file in (None, g.file)), None)
            outputs = (*(signature.outputs or expected), *(graph.outputs if graph else ()))
            calls.append((label, {n: Output((label, n), expected.get(n)) for n in outputs}))
            continue
        compared = {}
        for name, answer in expected.items():
            # A graph returns the cache that it takes. A decoder borrowed from a decoder-only model
            # keeps that model's names, and caches no cross-attention.
            for own in (name, name.replace(".decoder.", ".")):
                if not own.startswith(PRESENT):
                    compared[own] = Output((label, own), answer)
                elif own.replace(PRESENT, PAST) in names:
                    compared[own] = Output((case.name, "present"), answer)
        calls.append((label, compared))
    return Reference(case, calls)


def answers_of(
    source: TorchModel, signature: Signature, case: Case, names: Collection[str]
) -> Answers:
    """`names` are the graphs' inputs."""
    with torch.no_grad(), unchanged(source.model):
        if case.decoding is None:
            outputs = (part_outputs if signature.reads == "dummy" else _outputs)(source, case)
            return [
                {n: expect(v, _real(source, signature, case, n, v)) for n, v in outputs.items()}
            ]
        if signature.decoder == "causal":
            return _continue(source, case.decoding, "position_ids" in names)
        return _translate(source, signature, case, case.decoding)


def jittered_references(
    source: TorchModel, signature: Signature, graphs: tuple[Graph, ...], case: Case
) -> Iterator[Reference]:
    """The reference again, as if every layer had rounded its output differently."""
    generator = torch.Generator().manual_seed(0)

    def jitter(_module: Any, _inputs: Any, output: Any) -> Any:
        if not (torch.is_tensor(output) and output.is_floating_point()):
            return None
        return output * (1 + JITTER * torch.randn(output.shape, generator=generator))

    for _ in range(JITTER_RUNS):
        with ExitStack() as hooks:
            for module in source.model.modules():
                if next(module.children(), None) is None:
                    hooks.enter_context(module.register_forward_hook(jitter))
            reference = reference_of(source, signature, case, graphs)
        yield reference


def _outputs(source: TorchModel, case: Case) -> Tensors:
    inputs = as_torch(case.inputs)
    asked = {"return_dict": True} if source.accepts("return_dict") else {}
    outputs = with_inner_outputs(source.model, lambda: source.model(**inputs, **asked))
    if source.sentence_head is not None:
        hidden = outputs["last_hidden_state"]
        outputs["sentence_embedding"] = source.sentence_head(hidden, inputs["attention_mask"])
    return _flat(outputs)


@torch.no_grad()
def part_outputs(source: TorchModel, case: Case) -> Tensors:
    """Of one graph's module as it is; through Optimum's patches only where they make them."""
    module, config = source.parts()[str(case.file)]
    inputs = {case.source_names.get(name, name): value for name, value in case.inputs.items()}

    def run() -> Tensors:
        with unchanged(module):
            outputs = with_inner_outputs(module, lambda: module(**as_torch(inputs)))
        return _flat({config.torch_to_onnx_output_map.get(k, k): v for k, v in outputs.items()})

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


def _continue(source: TorchModel, decoding: Decoding, with_positions: bool) -> Answers:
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


def _translate(source: TorchModel, signature: Signature, case: Case, decoding: Decoding) -> Answers:
    model, inputs = source.model, as_torch(case.inputs)
    encoded = model.get_encoder()(**inputs, return_dict=True)
    hidden = encoded.last_hidden_state.numpy()
    real = _real(source, signature, case, "last_hidden_state", hidden)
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


def _real(
    source: TorchModel, signature: Signature, case: Case, name: str, value: np.ndarray
) -> np.ndarray | None:
    """The positions of an output that are not padding; None where it has no such axis."""
    mask = case.inputs.get("attention_mask")
    if mask is None or name in POOLED_OUTPUTS or (source.task in POOLED_TASKS and value.ndim < 3):
        return None
    if value.shape[:2] == mask.shape and (signature.reads == "text" or value.ndim > 2):
        return mask
    if signature.reads == "audio":
        frames = value.shape[1]
        return np.arange(frames) < np.floor(frames * mask.mean(-1, keepdims=True))
    return None


def _flat(outputs: Mapping[str, Any]) -> Tensors:
    flat = {}
    for name, value in outputs.items():
        if torch.is_tensor(value):
            flat[name] = value.numpy()
        elif isinstance(value, list | tuple) and name != "past_key_values":
            flat |= _flat({f"{name}.{index}": item for index, item in enumerate(value)})
    return flat
