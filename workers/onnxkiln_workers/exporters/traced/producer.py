"""From a checkpoint to a bundle, by tracing it under transformers 5."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import dynamic_module_utils

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.progress import Emit, Log, StageStarted
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.exporters.bundle.manifest import Graph, Manifest
from onnxkiln_workers.exporters.bundle.orders import Noise, ProducerOrder, Usage
from onnxkiln_workers.exporters.checkpoint.hub import open_repository
from onnxkiln_workers.exporters.checkpoint.loading import quiet
from onnxkiln_workers.exporters.checkpoint.staging import Staged, stage
from onnxkiln_workers.exporters.inputs.cases import Sampler, case_notes
from onnxkiln_workers.exporters.inputs.layout import describe_graphs, input_names
from onnxkiln_workers.exporters.inputs.plan import InputPlan
from onnxkiln_workers.exporters.inputs.preprocessing import keep_preprocessing
from onnxkiln_workers.exporters.inputs.signature import signature_of
from onnxkiln_workers.exporters.pytorch.dropped_weights import account_for_weights
from onnxkiln_workers.exporters.pytorch.parity import noise_of, write_cases
from onnxkiln_workers.exporters.pytorch.towers import use_towers, with_towers
from onnxkiln_workers.exporters.traced.classes import config_for, model_class, needs_eager
from onnxkiln_workers.exporters.traced.export import export_model
from onnxkiln_workers.exporters.traced.model import TracedModel
from onnxkiln_workers.exporters.traced.rotary import rotary_switches
from onnxkiln_workers.exporters.traced.sentences import library_references
from onnxkiln_workers.exporters.traced.usage import prepare_usage, use_folder
from onnxkiln_workers.pipeline.runtime.host_lock import heavy_work
from onnxkiln_workers.pipeline.runtime.machine import (
    cpu_limit,
    library_versions,
    release_free_memory,
)
from onnxkiln_workers.targets import since, target_for

torch.set_num_threads(cpu_limit())


@quiet()
def produce(order: ProducerOrder, bundle: Bundle, emit: Emit) -> None:
    request = order.request
    with TemporaryDirectory(dir=bundle.folder.parent) as scratch, heavy_work(emit):
        staged, source = _open(order, scratch, emit)
        origin = staged.source
        at = f" at {origin.commit[:12]}" if origin.commit else ""
        emit(Log(message=f"{origin.model_id}{at}: {origin.model_type}, {origin.task}, traced"))
        plan = InputPlan.of(request, source, order.samples)
        emit(StageStarted(stage="export"))
        found = export_model(source, bundle.plain)
        staged.write_files(source.model, bundle.files)
        notes = [*staged.notes, *found.notes]
        is_chosen = bool(request.task or staged.found.stack)
        notes += account_for_weights(source, found.weights, is_chosen)
        release_free_memory()

        graphs = describe_graphs(bundle.plain, source)
        _require_outputs(source, graphs)
        sampler = Sampler(source, input_names(graphs), graphs)
        notes += case_notes(source, sampler.signature)
        switches = found.sizes, rotary_switches(source.model)
        library = library_references(staged, source, graphs, notes)
        cases, peaks = write_cases(source, sampler, bundle, switches, _export_copy, notes, library)
        snippet = prepare_usage(source, graphs, bundle, request.provider, notes)
        manifest = Manifest(
            *("traced", origin, graphs, cases, peaks, snippet),
            last_logits=source.last_logits,
            versions=library_versions(("torch", "transformers")),
            notes=tuple(notes),
        )
        manifest = with_towers(source, manifest, bundle, request.provider)
        bundle.write("manifest", manifest, Manifest)
        plan.write(sampler, bundle)
        keep_preprocessing(request, source, bundle)


@quiet()
def measure_noise(order: ProducerOrder, bundle: Bundle, emit: Emit) -> Noise:
    with TemporaryDirectory(dir=bundle.folder.parent) as scratch:
        _, source = _open(order, scratch, emit)
        return noise_of(source, bundle, order.cases, signature_of(source))


@quiet()
def use(order: ProducerOrder, bundle: Bundle) -> Usage:
    if bundle.manifest.towers:
        return use_towers(bundle, order.folder)
    return use_folder(bundle, order.folder, order.request.provider, order.exact)


def _open(order: ProducerOrder, scratch: str, emit: Emit) -> tuple[Staged, TracedModel]:
    # transformers would keep a copy of a repository's code in the user's cache.
    dynamic_module_utils.HF_MODULES_CACHE = str(Path(scratch, "modules"))
    repository = open_repository(order.request, emit, order.pins)
    staged = stage(order.request, repository, Path(scratch, "checkpoint"))
    try:
        return staged, _load(staged, order)
    except KilnError as error:
        if error.code != ErrorCode.NEEDS_REMOTE_CODE or not order.request.trust_remote_code:
            raise
    staged = stage(order.request, repository, Path(scratch, "own"), misfit=True)
    return staged, _load(staged, order)


def _load(staged: Staged, order: ProducerOrder) -> TracedModel:
    kind, further = model_class(staged), tuple(order.request.outputs)
    staged.config = config_for(kind, staged.config)
    return TracedModel(
        staged.load_as(kind, needs_eager(staged, further)),
        *(staged.source.task, staged.tokenizer, staged.processor, staged.sentence_head),
        last_logits=order.request.logits == "last",
        further=further,
        fuses_experts=target_for(order.request).has_own(since.EXPERTS),
    )


def _require_outputs(source: TracedModel, graphs: tuple[Graph, ...]) -> None:
    given = " ".join(name for graph in graphs for name in graph.outputs)
    if lacking := [name for name in source.further if name not in given]:
        raise KilnError(
            ErrorCode.INVALID_VALUE,
            f"This {source.config.model_type} model gives no {lacking[0]} among its own outputs. "
            "Leave them out of --outputs (outputs in a request).",
        )


def _export_copy(model: Any, task: str, folder: Path) -> TracedModel:
    export_model(copy := TracedModel(model, task), folder)
    return copy
