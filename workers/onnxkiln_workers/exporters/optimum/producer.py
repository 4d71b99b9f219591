"""From a checkpoint to a bundle: export it, and keep what PyTorch answers to every check."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.contract.progress import Emit, Log, StageStarted
from onnxkiln_workers.contract.report import Source
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.exporters.bundle.manifest import Graph, Manifest
from onnxkiln_workers.exporters.bundle.orders import Noise, ProducerOrder, Usage
from onnxkiln_workers.exporters.checkpoint.hub import open_repository
from onnxkiln_workers.exporters.checkpoint.loading import quiet
from onnxkiln_workers.exporters.inputs.cases import (
    Sampler,
    case_notes,
)
from onnxkiln_workers.exporters.inputs.layout import describe_graphs, input_names
from onnxkiln_workers.exporters.inputs.plan import InputPlan
from onnxkiln_workers.exporters.inputs.preprocessing import keep_preprocessing
from onnxkiln_workers.exporters.optimum.export import export_model
from onnxkiln_workers.exporters.optimum.loader_cache import guessed_cache
from onnxkiln_workers.exporters.optimum.resolve import Checkpoint, resolve
from onnxkiln_workers.exporters.optimum.rotary import rotary_switches
from onnxkiln_workers.exporters.optimum.sentence_library import SentenceModel
from onnxkiln_workers.exporters.optimum.snippet import usage_signature
from onnxkiln_workers.exporters.optimum.torch_model import TorchModel
from onnxkiln_workers.exporters.optimum.usage import prepare_usage, snippets, use_folder
from onnxkiln_workers.exporters.pytorch.decisions import Findings
from onnxkiln_workers.exporters.pytorch.dropped_weights import account_for_weights
from onnxkiln_workers.exporters.pytorch.model import require_gpu
from onnxkiln_workers.exporters.pytorch.parity import noise_of, write_cases
from onnxkiln_workers.exporters.pytorch.towers import use_towers, with_towers
from onnxkiln_workers.pipeline.runtime.host_lock import heavy_work
from onnxkiln_workers.pipeline.runtime.machine import (
    EXPORT_LIBRARIES,
    cpu_limit,
    library_versions,
    release_free_memory,
)

torch.set_num_threads(cpu_limit())


@quiet()
def produce(order: ProducerOrder, bundle: Bundle, emit: Emit) -> None:
    request = order.request
    if request.provider == "cuda":
        require_gpu()
    with TemporaryDirectory(dir=bundle.folder.parent) as scratch:
        checkpoint = _resolve(order, scratch, emit)
        origin = checkpoint.source
        at = f" at {origin.commit[:12]}" if origin.commit else ""
        emit(Log(message=f"{origin.model_id}{at}: {origin.model_type}, {origin.task}"))
        with heavy_work(emit):
            source = replace(checkpoint.load(), last_logits=request.logits == "last")
            plan = InputPlan.of(request, source, order.samples)
            emit(StageStarted(stage="export"))
            found = export(checkpoint, source, bundle)
            notes = [*checkpoint.notes, *found.notes]
            is_chosen = bool(request.task) or isinstance(source, SentenceModel)
            notes += account_for_weights(source, found.weights, is_chosen)
            describe(source, origin, request.provider, bundle, notes, found.sizes)
            graphs = bundle.manifest.graphs
            plan.write(Sampler(source, input_names(graphs), graphs), bundle)
            keep_preprocessing(request, source, bundle)


def export(checkpoint: Checkpoint, source: TorchModel, bundle: Bundle) -> Findings:
    """Write the bundle's graphs and files."""
    findings = Findings()
    export_model(
        source.model,
        source.task,
        bundle.plain,
        sentence_head=source.sentence_head,
        preprocessors=source.preprocessors,
        findings=findings,
    )
    checkpoint.write_files(source.model, bundle.files)
    return findings


def export_copy(model: Any, task: str, folder: Path) -> TorchModel:
    export_model(model, task, folder)
    return TorchModel(model, task)


def describe(
    source: TorchModel,
    origin: Source,
    provider: Provider,
    bundle: Bundle,
    notes: list[str],
    sizes: Collection[int] = (),
) -> None:
    """Write the cases and the manifest of a bundle that has its graphs and files.

    `sizes` are those that the model compared with a size while it was traced.
    """
    release_free_memory()
    graphs = exported_graphs(source, bundle)
    sampler = Sampler(source, input_names(graphs), graphs)
    notes = [*notes, *case_notes(source, sampler.signature), *_input_notes(sampler)]
    switches = sizes, rotary_switches(source.model)
    cases, peaks = write_cases(source, sampler, bundle, switches, export_copy, notes)
    notes += prepare_usage(source, graphs, bundle)
    snippet, optimum_snippet = snippets(source, bundle, provider)
    manifest = Manifest(
        "optimum",
        origin,
        graphs,
        cases,
        peaks,
        snippet,
        optimum_snippet=optimum_snippet,
        last_logits=source.last_logits,
        versions=library_versions(EXPORT_LIBRARIES),
        notes=tuple(notes),
    )
    bundle.write("manifest", with_towers(source, manifest, bundle, provider), Manifest)


@quiet()
def measure_noise(order: ProducerOrder, bundle: Bundle, emit: Emit) -> Noise:
    with TemporaryDirectory(dir=bundle.folder.parent) as scratch:
        source = _resolve(order, scratch, emit).load()
        source.last_logits = bundle.manifest.last_logits
        return noise_of(source, bundle, order.cases, usage_signature(source))


@quiet()
def use(order: ProducerOrder, bundle: Bundle) -> Usage:
    if bundle.manifest.towers:
        return use_towers(bundle, order.folder)
    return use_folder(bundle, order.folder, order.request.provider, order.exact)


def _resolve(order: ProducerOrder, scratch: str, emit: Emit) -> Checkpoint:
    repository = open_repository(order.request, emit, order.pins)
    return resolve(order.request, repository, Path(scratch, "checkpoint"))


def exported_graphs(source: TorchModel, bundle: Bundle) -> tuple[Graph, ...]:
    return tuple(_with_loader_cache(g, source) for g in describe_graphs(bundle.plain, source))


def _with_loader_cache(graph: Graph, source: TorchModel) -> Graph:
    if not any(each.is_cache for each in graph.inputs):
        return graph
    merged = any(each.meaning == "flag" for each in graph.inputs)
    return replace(graph, loader_cache=guessed_cache(source.config, merged))


def _input_notes(sampler: Sampler) -> Iterator[str]:
    for name in (name for name, each in sampler.inputs.items() if each.has_default):
        need = "" if name == "position_ids" else " Give it whenever the preprocessing does."
        yield (
            f"The input {name} is optional.{need} Optimum's classes do not pass it on; "
            "onnxruntime's session takes it, and lists it under get_overridable_initializers."
        )
