"""Inputs to trace a model on, from the arguments that it takes; and the axes that they vary."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.exporters.bundle.agreement import Tensors
from onnxkiln_workers.exporters.bundle.masks import mask_of
from onnxkiln_workers.exporters.inputs.media import audio_inputs, image_inputs
from onnxkiln_workers.exporters.inputs.signature import MODALITIES, part_config, signature_of
from onnxkiln_workers.exporters.inputs.text import text_inputs, vocabulary_of
from onnxkiln_workers.exporters.pytorch.model import LoadedModel

# An axis by its sizes in two calls.
AxisNames = dict[tuple[int, int], str]
_SECONDS_PER_TOKEN = 0.07


def dummy_inputs(source: LoadedModel, batch: int, length: int) -> Tensors:
    """A padded batch, for a whole model or for an encoder."""
    signature = signature_of(source)
    inputs: Tensors = {}
    length = min(length, signature.max_length or length)
    for name in read_inputs(source):
        if MODALITIES[name] == "text":
            inputs |= _text(source, batch, length)
        elif MODALITIES[name] == "image":
            # Two towers compare any number of texts with any number of images.
            inputs |= image_inputs(source, batch + 2 * has_towers(source))
        else:
            seconds = [_SECONDS_PER_TOKEN * (length - 2 * (row % 3)) for row in range(batch)]
            inputs |= audio_inputs(source, seconds, ())
    is_whole = source.config.is_encoder_decoder and not signature.decoder
    if is_whole and source.accepts("decoder_input_ids"):
        mask = np.ones((batch, length), np.int64)
        inputs["decoder_input_ids"] = vocabulary_of(source, "decoder").fill(mask)
    return inputs


def has_towers(source: LoadedModel) -> bool:
    return all(hasattr(source.model, f"get_{side}_features") for side in ("text", "image"))


def read_inputs(source: LoadedModel) -> list[str]:
    """Its main input, and any other that it cannot do without."""
    parameters = inspect.signature(source.model.forward).parameters
    taken = [name for name in MODALITIES if name in parameters]
    needed = [name for name in taken if parameters[name].default is inspect.Parameter.empty]
    main = ["input_ids", "pixel_values"] if has_towers(source) else [source.main_input]
    if source.main_input not in taken:
        main = taken[:1]
    if not (names := [name for name in taken if name in (*main, *needed)]):
        raise KilnError(
            ErrorCode.UNSUPPORTED_ARCHITECTURE,
            f"{type(source.model).__name__} reads {source.main_input}, and only models that read "
            "text, images or sound are traced. Export it with torch.onnx.export, and name the "
            ".onnx file.",
        )
    return names


def _text(source: LoadedModel, batch: int, length: int) -> Tensors:
    choices = 2 * batch if source.task == "multiple-choice" else 1
    mask = mask_of([max(1, length - 2 * (row % 3)) for row in range(batch * choices)])
    types = getattr(part_config(source.config, "encoder"), "type_vocab_size", None) or 0
    has_types = source.tokenizer is None and types > 1 and source.accepts("token_type_ids")
    names = ["token_type_ids"] * has_types
    inputs = text_inputs(source, vocabulary_of(source, "encoder"), mask, names)
    if source.accepts("bbox"):
        corners = np.random.default_rng(0).integers(0, 60, (*mask.shape, 2))
        inputs["bbox"] = np.concatenate([corners, 2 * corners + 1], -1)
    if choices > 1:
        return {name: v.reshape(batch, choices, *v.shape[1:]) for name, v in inputs.items()}
    return inputs


def free_axes(
    one: Mapping[str, Any], other: Mapping[str, Any], names: AxisNames
) -> dict[str, dict[int, str]]:
    """Those whose size differs between two calls. `names` gains the ones that it lacks."""
    axes: dict[str, dict[int, str]] = {}
    for tensor in one:
        sizes = enumerate(zip(one[tensor].shape, other[tensor].shape, strict=True))
        axes[tensor] = {
            axis: names.setdefault(pair, _axis_name(tensor, axis, one[tensor].ndim, names))
            for axis, pair in sizes
            if pair[0] != pair[1]
        }
    return axes


def _axis_name(tensor: str, axis: int, rank: int, names: AxisNames) -> str:
    name = f"{tensor.replace('.', '_')}_{axis}"
    if axis == 0:
        name = "image_batch_size" if tensor == "pixel_values" and names else "batch_size"
    elif tensor == "pixel_values" and rank == 4:
        name = ("num_channels", "height", "width")[axis - 1]
    elif tensor in MODALITIES and (axis == rank - 1 or tensor == "input_features"):
        name = "sequence_length"
    return name if name not in names.values() else f"{tensor.replace('.', '_')}_{axis}"
