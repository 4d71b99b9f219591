"""Run a case through PyTorch, and keep what its outputs are compared with."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from onnxkiln_workers.exporters.bundle.agreement import (
    JITTER,
    JITTER_RUNS,
    Tensors,
    expect,
)
from onnxkiln_workers.exporters.bundle.cases import Case, Output, Reference
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.exporters.inputs.layout import PAST, PRESENT, input_names
from onnxkiln_workers.exporters.inputs.signature import Signature
from onnxkiln_workers.exporters.pytorch.model import Answers, LoadedModel
from onnxkiln_workers.exporters.pytorch.state import unchanged

# Outputs with one vector for each row of the batch, and not one for each position.
POOLED_OUTPUTS = {"sentence_embedding", "pooler_output", "text_embeds", "image_embeds"}
POOLED_TASKS = {"audio-classification", "image-classification", "text-classification"}


def reference_of(
    source: LoadedModel, signature: Signature, case: Case, graphs: tuple[Graph, ...]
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
    source: LoadedModel, signature: Signature, case: Case, names: Collection[str]
) -> Answers:
    """`names` are the graphs' inputs."""
    with torch.no_grad(), unchanged(source.model):
        if case.decoding is None:
            outputs = source.outputs(case)
            return [
                {
                    n: expect(v, real_positions(source, signature, case, n, v))
                    for n, v in outputs.items()
                }
            ]
        return source.decode(signature, case, names)


def jittered_references(
    source: LoadedModel, signature: Signature, graphs: tuple[Graph, ...], case: Case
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


def real_positions(
    source: LoadedModel, signature: Signature, case: Case, name: str, value: np.ndarray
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


def flat(outputs: Mapping[str, Any]) -> Tensors:
    found = {}
    for name, value in outputs.items():
        if torch.is_tensor(value):
            found[name] = value.numpy()
        elif isinstance(value, list | tuple) and name != "past_key_values":
            found |= flat({f"{name}.{index}": item for index, item in enumerate(value)})
    return found
