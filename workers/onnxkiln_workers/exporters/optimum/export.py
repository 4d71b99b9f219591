"""The export stage: a loaded PyTorch model in, Optimum's plain fp32 graphs out."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx_ir as ir
import torch
from optimum.utils import DEFAULT_DUMMY_SHAPES
from transformers import PreTrainedModel

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, first_line
from onnxkiln_workers.exporters.checkpoint.architectures import exported_task
from onnxkiln_workers.exporters.checkpoint.loading import encoder_alone_config, quiet, save_configs
from onnxkiln_workers.exporters.inputs.signature import signature_of
from onnxkiln_workers.exporters.optimum.merging import merge_decoders, share_tied_weights
from onnxkiln_workers.exporters.optimum.torch_model import TorchModel, split_for_export
from onnxkiln_workers.exporters.optimum.tracing import (
    add_sentence_embedding,
    trace_at_the_configured_image_size,
    trace_graph,
    trace_on_a_real_cache,
)
from onnxkiln_workers.pipeline.runtime.graph_files import load_graph, save_graph
from onnxkiln_workers.pipeline.runtime.progress import counted, doing

_FIRST_STEP = "decoder_model.onnx"
_CACHED_STEP = "decoder_with_past_model.onnx"
_MERGED = "decoder_model_merged.onnx"


def export_model(
    model: PreTrainedModel,
    task: str,
    folder: Path,
    *,
    sentence_head: torch.nn.Module | None = None,
    preprocessors: list[Any] | None = None,
) -> list[Path]:
    """Write the graphs and configs into `folder`, and return the graphs' paths.

    The attention is the one that the model was loaded with, and the model is left as it came.
    """
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(dir=folder) as traced, _restored(model), quiet():
            names = _trace(model, task, Path(traced), sentence_head, preprocessors)
            subsamples = model.main_input_name != "input_ids"
            names = [name for name in names if name != _CACHED_STEP]
            files = [_finish(Path(traced), name, folder, subsamples) for name in names]
    except (KilnError, MemoryError, OSError):
        raise
    except Exception as error:
        cause = first_line(error).replace(f"{folder}/", "")
        raise KilnError(
            ErrorCode.EXPORT_FAILED,
            f"Optimum could not export this {model.config.model_type} model for {task} "
            f"({cause}). Check that the task suits the model; if it does, the "
            "exporter cannot trace this configuration.",
        ) from error
    save_configs(model, folder)
    return files


def _trace(
    model: PreTrainedModel,
    task: str,
    folder: Path,
    sentence_head: torch.nn.Module | None,
    preprocessors: list[Any] | None,
) -> list[str]:
    asked = exported_task(model.config.model_type, task)
    config, parts = split_for_export(model, asked, preprocessors)
    for part, part_config in parts.values():
        if getattr(part_config, "use_past_in_inputs", False):
            trace_on_a_real_cache(part, part_config)
        if not preprocessors:
            trace_at_the_configured_image_size(part_config)
    if (encoder_alone := encoder_alone_config(model)) is not None:
        parts = {"model": (model, encoder_alone)}
    if sentence_head is not None:
        add_sentence_embedding(model, parts["model"][1], sentence_head)

    opset, shapes = config.DEFAULT_ONNX_OPSET, _dummy_shapes(model, task)
    for name in counted(parts, "tracing graph"):
        part, part_config = parts[name]
        trace_graph(part, part_config, folder / f"{name}.onnx", opset, shapes)
    return [f"{name}.onnx" for name in parts]


def _finish(traced: Path, name: str, folder: Path, subsamples: bool) -> Path:
    model = load_graph(traced / name)
    share_tied_weights(model)
    _free_image_sizes(model.graph)
    if name == _FIRST_STEP and (traced / _CACHED_STEP).exists():
        doing("merging the decoders")
        cached = load_graph(traced / _CACHED_STEP)
        share_tied_weights(cached)
        model, name = merge_decoders(model, cached), _MERGED
    if subsamples:
        _name_the_source_mask_apart(model.graph)
    doing(f"writing {name}")
    save_graph(model, folder / name)
    return folder / name


def _free_image_sizes(graph: ir.Graph) -> None:
    """Optimum writes a feature map's traced size into the graph, though it follows the image's."""

    def sides(value: ir.Value) -> tuple[Any, ...]:
        return value.shape[2:] if value.shape is not None and len(value.shape) == 4 else ()

    image = [
        side for value in graph.inputs if value.name == "pixel_values" for side in sides(value)
    ]
    if all(isinstance(side, int) for side in image):
        return
    maps = [value for value in graph.outputs if any(isinstance(s, int) for s in sides(value))]
    for value in maps:
        assert value.shape is not None
        value.shape = ir.Shape([*value.shape[:2], f"{value.name}_height", f"{value.name}_width"])


def _name_the_source_mask_apart(graph: ir.Graph) -> None:
    """It spans the encoder's input, but Optimum gives it the length of the shorter output."""
    for value in graph.inputs:
        if value.name == "encoder_attention_mask" and value.shape and len(value.shape) == 2:
            value.shape = ir.Shape([value.shape[0], "encoder_input_length"])


def _dummy_shapes(model: PreTrainedModel, task: str) -> dict[str, int]:
    shapes = dict(DEFAULT_DUMMY_SHAPES)
    signature = signature_of(TorchModel(model, task))
    for limit in filter(None, (signature.max_length, signature.max_decoder_length)):
        # A cached step is traced with as many new tokens as cached ones.
        shapes["sequence_length"] = min(shapes["sequence_length"], max(2, limit // 2))
    if model.config.model_type == "whisper":
        # Its encoder takes one length only, and halves it.
        shapes["nb_max_frames"] = 2 * model.config.max_source_positions
    return shapes


@contextmanager
def _restored(model: PreTrainedModel) -> Iterator[None]:
    """Undo what exporting does to a model, which is afterwards the reference for parity."""
    modules = list(model.modules())
    configs = {id(m.config): m.config for m in modules if getattr(m, "config", None)}.values()
    settings = [
        (config, {k: v if hasattr(v, "to_dict") else deepcopy(v) for k, v in vars(config).items()})
        for config in configs
    ]
    unpatched = [module for module in modules if "forward" not in vars(module)]
    children = dict(model._modules)
    try:
        yield
    finally:
        for config, values in settings:
            vars(config).clear()
            vars(config).update(values)
        for module in unpatched:
            vars(module).pop("forward", None)
        for name in set(model._modules) - set(children):
            delattr(model, name)
