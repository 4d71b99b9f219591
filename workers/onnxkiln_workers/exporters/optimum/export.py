"""The export stage: a loaded PyTorch model in, Optimum's plain fp32 graphs out."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx_ir as ir
import torch
from optimum.utils import DEFAULT_DUMMY_SHAPES
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, first_line
from onnxkiln_workers.exporters.checkpoint.architectures import exported_task
from onnxkiln_workers.exporters.checkpoint.loading import quiet, save_configs
from onnxkiln_workers.exporters.inputs.cases import longest_reach
from onnxkiln_workers.exporters.inputs.signature import signature_of
from onnxkiln_workers.exporters.optimum.merging import merge_decoders
from onnxkiln_workers.exporters.optimum.rotary import rotary_in_the_graph
from onnxkiln_workers.exporters.optimum.speaker_pooling import pooling_in_the_graph
from onnxkiln_workers.exporters.optimum.torch_model import TorchModel
from onnxkiln_workers.exporters.optimum.tracing import (
    add_sentence_embedding,
    trace_at_image_size,
    trace_graph,
    trace_on_a_real_cache,
)
from onnxkiln_workers.exporters.pytorch.decisions import (
    Decisions,
    Findings,
    configured_sizes,
    recording_decisions,
)
from onnxkiln_workers.exporters.pytorch.input_edits import (
    bound_length,
    fix_image_size,
    make_optional,
)
from onnxkiln_workers.exporters.pytorch.size_probes import Prober
from onnxkiln_workers.exporters.pytorch.state import unchanged
from onnxkiln_workers.exporters.pytorch.weights import share_tied_weights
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
    findings: Findings | None = None,
) -> list[Path]:
    """Write the graphs and configs into `folder`, and return the graphs' paths.

    The attention is the one that the model was loaded with, and the model is left as it came.
    """
    folder.mkdir(parents=True, exist_ok=True)
    given = {isinstance(each, PreTrainedTokenizerBase): each for each in preprocessors or ()}
    source = TorchModel(model, task, given.get(True), given.get(False), sentence_head)
    try:
        with TemporaryDirectory(dir=folder) as traced, _restored(model), quiet():
            limits = _trace(source, Path(traced), findings or Findings())
            limits.pop(_CACHED_STEP, None)
            files = [_finish(source, Path(traced), name, folder, limits[name]) for name in limits]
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


@dataclass(frozen=True)
class _Limits:
    """The sizes at which a traced graph is right."""

    image_size: tuple[int, int] | None = None
    longest: int | None = None


def _trace(source: TorchModel, folder: Path, findings: Findings) -> dict[str, _Limits]:
    parts = source.parts(exported_task(source.config.model_type, source.task))
    limits = {}
    for name in counted(parts, "tracing graph"):
        decisions = _trace_part(source, *parts[name], folder / name, findings)
        limits[name] = _probe(source, *parts[name], folder / name, decisions, findings)
    return limits


def _trace_part(
    source: TorchModel, part: Any, config: Any, path: Path, findings: Findings
) -> Decisions:
    shapes, opset = (
        _dummy_shapes(source.model, source.task),
        source.export_config().DEFAULT_ONNX_OPSET,
    )
    with _restored(source.model):
        if getattr(config, "use_past_in_inputs", False):
            trace_on_a_real_cache(part, config)
        if source.sentence_head is not None:
            add_sentence_embedding(source.model, config, source.sentence_head)
        with rotary_in_the_graph(part), pooling_in_the_graph(part), recording_decisions() as found:
            findings.weights |= trace_graph(part, config, path, opset, shapes)
    found.sizes |= configured_sizes(source.config)
    return found


def _probe(
    source: TorchModel, part: Any, config: Any, path: Path, decisions: Decisions, findings: Findings
) -> _Limits:
    axes = config.inputs
    reads_images = {2, 3} <= set(axes.get("pixel_values", ())) and len(axes["pixel_values"]) <= 4
    if not reads_images:
        findings.sizes |= decisions.sizes
        return _Limits(longest=_longest_text(source, config, path, decisions, findings.notes))
    doing("trying other sizes")
    with _restored(source.model):
        prober = Prober(source, path, source.dummy_case(path.name, config), findings.notes)
        traced = prober.usual.inputs["pixel_values"].shape[2:]
        size = prober.fixed_image_size(traced, decisions)
    del prober  # with its session
    if size is not None and size != traced:
        trace_at_image_size(config, size)
        _trace_part(source, part, config, path, findings)
    return _Limits(size)


def _longest_text(
    source: TorchModel, config: Any, path: Path, decisions: Decisions, notes: list[str]
) -> int | None:
    """Of an encoder. A switch in the config that cannot be tried counts as frozen."""
    signature, tried = signature_of(source), 0
    is_encoder = signature.decoder != "causal" and not path.name.startswith("decoder")
    if not (decisions.sizes and is_encoder and "input_ids" in config.inputs):
        return None
    if signature.reads == "text":
        doing("trying other sizes")
        with _restored(source.model):
            prober = Prober(source, path, source.dummy_case(path.name, config), notes)
            traced = _dummy_shapes(source.model, source.task)["sequence_length"]
            if longest := prober.longest_text(traced, decisions.sizes):
                return longest
        tried = longest_reach(source)
    limit = signature.max_length or math.inf
    untried = (size for size in configured_sizes(source.config) if tried <= size < limit)
    if longest := min(untried, default=None):
        notes.append(
            f"The graph takes at most {longest} tokens, and raises an error for more: by its "
            "config, the model then takes a path that the trace does not hold."
        )
    return longest


def _finish(source: TorchModel, traced: Path, name: str, folder: Path, limits: _Limits) -> Path:
    model = load_graph(traced / name)
    share_tied_weights(model)
    _free_image_sizes(model.graph)
    for optional, companion in source.additions.optional_inputs.items():
        make_optional(model.graph, optional, companion)
    if limits.image_size:
        fix_image_size(model.graph, limits.image_size)
    if limits.longest:
        bound_length(model, limits.longest)
    if name == _FIRST_STEP and (traced / _CACHED_STEP).exists():
        doing("merging the decoders")
        cached = load_graph(traced / _CACHED_STEP)
        share_tied_weights(cached)
        model, name = merge_decoders(model, cached), _MERGED
    if source.main_input != "input_ids":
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
    try:
        with unchanged(model):
            yield
    finally:
        for config, values in settings:
            vars(config).clear()
            vars(config).update(values)
