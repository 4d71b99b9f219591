"""The export stage: a loaded PyTorch model in, plain fp32 graphs out."""

from pathlib import Path
from tempfile import TemporaryDirectory

import onnx_ir as ir
import torch

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, first_line
from onnxkiln_workers.exporters.bundle.cases import Case
from onnxkiln_workers.exporters.inputs.signature import signature_of
from onnxkiln_workers.exporters.pytorch.decisions import (
    Decisions,
    Findings,
    configured_sizes,
    recording_decisions,
)
from onnxkiln_workers.exporters.pytorch.input_edits import (
    Companion,
    bound_length,
    fix_image_size,
    make_optional,
)
from onnxkiln_workers.exporters.pytorch.size_probes import Prober
from onnxkiln_workers.exporters.pytorch.weights import share_tied_weights, weights_apart
from onnxkiln_workers.exporters.traced.dummies import free_axes
from onnxkiln_workers.exporters.traced.model import TracedModel
from onnxkiln_workers.exporters.traced.parts import LENGTH, Part, parts_of
from onnxkiln_workers.exporters.traced.patches import traceable
from onnxkiln_workers.pipeline.runtime.graph_files import load_graph, save_graph
from onnxkiln_workers.pipeline.runtime.machine import release_free_memory
from onnxkiln_workers.pipeline.runtime.progress import counted, doing

OPSET = 18


class Flat(torch.nn.Module):
    """A part, with tensors in a row for its arguments and its results."""

    def __init__(self, source: TracedModel, part: Part) -> None:
        super().__init__()
        # As children, their weights become initializers.
        self.model, self.sentence_head, self.part = source.model, source.sentence_head, part

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        named = dict(zip(self.part.calls[0], inputs, strict=True))
        return tuple(self.part.run(named).values())


def export_model(source: TracedModel, folder: Path) -> Findings:
    folder.mkdir(parents=True, exist_ok=True)
    findings = Findings()
    try:
        doing("learning what the model takes and gives")
        for part in counted(parts_of(source, findings.notes), "tracing graph"):
            with TemporaryDirectory(dir=folder) as scratch:
                model = _export(source, part, Path(scratch, part.file), findings)
                doing(f"writing {part.file}")
                save_graph(model, folder / part.file)
    except (KilnError, MemoryError, OSError):
        raise
    except Exception as error:
        cause = first_line(error).replace(f"{folder}/", "")
        raise KilnError(
            ErrorCode.EXPORT_FAILED,
            f"This {source.config.model_type} model could not be traced for {source.task} "
            f"({cause}). Check that the task suits the model; if it does, export it yourself and "
            "name the .onnx file.",
        ) from error
    return findings


def _export(source: TracedModel, part: Part, path: Path, findings: Findings) -> ir.Model:
    with torch.no_grad():
        results = []
        for call in part.calls:
            with traceable(source.model, source.fuses_experts):
                results.append(part.run(call))
        names = dict(part.axis_names)
        axes = free_axes(part.calls[0], part.calls[1], names)
        axes |= free_axes(results[0], results[1], names)
        with (
            traceable(source.model, source.fuses_experts),
            weights_apart(path) as reached,
            recording_decisions() as decisions,
        ):
            torch.onnx.export(
                Flat(source, part).eval(),
                tuple(part.calls[0].values()),
                path,
                input_names=list(part.calls[0]),
                output_names=list(results[0]),
                dynamic_axes=axes,
                opset_version=OPSET,
                dynamo=False,
            )
    release_free_memory()
    decisions.sizes |= configured_sizes(source.config)
    findings.weights |= reached
    model = load_graph(path)
    _declare_outputs(model.graph, results[0], axes)
    _limit(source, part, path, model, decisions, findings)
    share_tied_weights(model)
    if source.has_towers and source.reads_padding:  # Such a model is mostly used without a mask.
        make_optional(model.graph, "attention_mask", Companion("input_ids", (0, 1), 1))
    return model


def _declare_outputs(
    graph: ir.Graph, results: dict[str, torch.Tensor], axes: dict[str, dict[int, str]]
) -> None:
    """The exporter loses track of sizes that are in fact fixed, such as a cache's heads."""
    for value, (name, result) in zip(graph.outputs, results.items(), strict=True):
        value.shape = ir.Shape([axes[name].get(n, size) for n, size in enumerate(result.shape)])


def _limit(
    source: TracedModel,
    part: Part,
    path: Path,
    model: ir.Model,
    decisions: Decisions,
    findings: Findings,
) -> None:
    """Let the graph refuse the sizes at which the model takes a path that the trace lacks."""
    signature = signature_of(source)
    one, other = (call.get("pixel_values", torch.empty(0)).shape[2:] for call in part.calls)
    if signature.decoder or one == other:
        findings.sizes |= decisions.sizes
    if signature.decoder:
        return
    usual = Case("", {name: value.numpy() for name, value in part.calls[0].items()})
    prober = Prober(source, path, usual, findings.notes)
    if one != other:
        doing("trying other sizes")
        if size := prober.fixed_image_size((one[0], one[1]), decisions):
            fix_image_size(model.graph, size)
    elif decisions.sizes and signature.reads == "text":
        doing("trying other sizes")
        if longest := prober.longest_text(LENGTH[0], decisions.sizes):
            bound_length(model, longest)
