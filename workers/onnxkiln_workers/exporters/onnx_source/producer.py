"""From graphs that are ONNX already to a bundle. The input graphs are the reference."""

import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.contract.graphs import EXACT_PASSES, PASS_NAMES
from onnxkiln_workers.contract.progress import Emit, Log, StageStarted
from onnxkiln_workers.contract.report import Source
from onnxkiln_workers.exporters.bundle.accuracy import AccuracySet
from onnxkiln_workers.exporters.bundle.agreement import compare
from onnxkiln_workers.exporters.bundle.cases import Load
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.exporters.bundle.manifest import Graph, Manifest
from onnxkiln_workers.exporters.bundle.orders import Noise, ProducerOrder, Usage
from onnxkiln_workers.exporters.checkpoint.hub import open_repository
from onnxkiln_workers.exporters.checkpoint.repository import Repository, license_of
from onnxkiln_workers.exporters.inputs.cases import case_notes
from onnxkiln_workers.exporters.inputs.plan import InputPlan
from onnxkiln_workers.exporters.inputs.preprocessing import keep_preprocessing
from onnxkiln_workers.exporters.inputs.snippets import bare_sessions, run_snippet
from onnxkiln_workers.exporters.inputs.trials import samples_of
from onnxkiln_workers.exporters.onnx_source.bare_graphs import BareGraphs
from onnxkiln_workers.exporters.onnx_source.onnx_file import read_model
from onnxkiln_workers.exporters.onnx_source.probing import Prober
from onnxkiln_workers.exporters.onnx_source.reference import NoTask, save_jittered, unrunnable
from onnxkiln_workers.exporters.onnx_source.selection import select_graphs
from onnxkiln_workers.exporters.onnx_source.survey import Survey, survey_of
from onnxkiln_workers.pipeline.runtime.graph_files import load_graph, save_graph
from onnxkiln_workers.pipeline.runtime.host_lock import heavy_work
from onnxkiln_workers.pipeline.runtime.progress import counted, doing
from onnxkiln_workers.pipeline.runtime.runner import GraphRunner
from onnxkiln_workers.samples import Samples
from onnxkiln_workers.targets import TARGETS

if TYPE_CHECKING:
    from onnxkiln_workers.exporters.onnx_source.graph_model import GraphModel

# One rounding step of fp16 is 1e-3, and fused operators round at other places.
HALF_BOUND = 2e-2
UNKNOWN = "unknown"
# What travels even where transformers reads none of it.
_COMPANIONS = re.compile(
    r"(\w+_)?config\.json|tokenizer\.json|modules\.json|\d+_\w+/(config\.json|model\.safetensors)"
    r"|(licen[cs]e|notice)[^/]*",
    re.IGNORECASE,
)
_PREPROCESSORS = {"tokenizer.json", "tokenizer_config.json", "preprocessor_config.json"}
QUANTIZED_NOTE = (
    "The graph is quantized already, and stays so. A pass that only rounds differently can move "
    "one of its values to the next integer, and is then left out."
)
RANDOM_NOTE = (
    "The graph draws random numbers. It was checked with the same draws on both sides, and the "
    "result still draws its own."
)


def produce(order: ProducerOrder, bundle: Bundle, emit: Emit) -> None:
    request = order.request
    bundle.plain.mkdir(parents=True)
    bundle.files.mkdir()
    samples = samples_of(request, order.samples)
    source, paths, companions = _fetch(order, bundle, emit)
    probers = [
        _take(order, source.model_id, path, bundle.plain / file, among_others=len(paths) > 1)
        for file, path in paths.items()
    ]
    manifest = Manifest(
        "onnx_source",
        source,
        tuple(prober.graph for prober in probers),
        (),
        {},
        "" if order.graph else bare_sessions(request.provider),
        passes=EXACT_PASSES,
    )
    # Once: running the task's cases may still show that the graphs have no task.
    start_export = cache(lambda: emit(StageStarted(stage="export")))
    try:
        model = _graph_model(order, companions, bundle, probers, samples)
        plan = InputPlan.of(request, model, order.samples)
        emit(Log(message=f"{source.model_id}: ONNX, {model.config.model_type}, {model.task}"))
        start_export()
        with heavy_work(emit):
            manifest = _with_a_task(order, model, plan, manifest, bundle)
    except NoTask as why:
        graphs = BareGraphs.of(request, probers, samples, str(why))
        start_export()
        with heavy_work(emit):
            manifest = _without_a_task(order, graphs, str(why), manifest, bundle)
    bundle.write("manifest", _with_its_caveats(manifest, [p.survey for p in probers]), Manifest)


def measure_noise(order: ProducerOrder, bundle: Bundle, emit: Emit) -> Noise:
    manifest = bundle.manifest
    noise = Noise()
    with TemporaryDirectory(dir=bundle.folder) as folder:
        for graph in manifest.graphs:
            save_jittered(load_graph(bundle.plain / graph.file), Path(folder, graph.file))
        runner = GraphRunner(Path(folder), manifest.graphs, TARGETS[order.request.provider])
        for key in counted(order.cases, "rounding of case"):
            reference, noise[key] = bundle.reference(key), []
            for (_, outputs), call in zip(
                reference.calls, runner.run(reference.case), strict=False
            ):
                moved = call.outputs
                if manifest.last_logits:
                    moved = moved | {"logits": moved["logits"][:, -1:]}
                noise[key] += [
                    (output.line, compare(moved[name], output.expected, manifest.peaks[name]))
                    for name, output in outputs.items()
                    if output.expected and name in moved
                ]
    return noise


def use(order: ProducerOrder, bundle: Bundle) -> Usage:
    lines = [run_snippet(bundle.manifest.snippet, order.folder)[0]]
    if any(graph.logits for graph in bundle.manifest.graphs):
        from onnxkiln_workers.exporters.generation.check import compare as compare_tokens

        lines += compare_tokens(bundle, order.folder, order.request.provider, order.exact)
    return Usage(lines)


def _fetch(
    order: ProducerOrder, bundle: Bundle, emit: Emit
) -> tuple[Source, dict[str, Path], Repository | None]:
    """The graphs by their names in the artifact, and where their config may lie."""
    source = Source(model_id="", commit=None, task=UNKNOWN, model_type=UNKNOWN, format="onnx")
    if order.graph:
        source.model_id = order.graph.name
        return source, {order.file: order.graph}, None
    repository = open_repository(order.request, emit, order.pins)
    selection = select_graphs(repository, order.request)
    source.model_id, source.commit = repository.name, repository.commit
    if companions := selection.companions:
        source.license = license_of(companions) or license_of(repository)
        for file in filter(_COMPANIONS.fullmatch, sorted(companions.files)):
            (bundle.files / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(companions.fetch(file), bundle.files / file)
    return source, selection.fetch(), companions


def _take(order: ProducerOrder, name: str, path: Path, copy: Path, among_others: bool) -> Prober:
    """Read a graph, and put it into the bundle."""
    doing(f"reading {path.name}")
    model, data = read_model(path)
    try:
        survey = survey_of(model)
    except (TypeError, ValueError) as error:
        raise unrunnable(path.name, str(error)) from error
    if data:
        save_graph(model, copy)  # with its data under a name of its own, and nothing else's
    else:
        shutil.copyfile(path, copy)
    graph = Graph(
        copy.name,
        "model",
        survey.inputs,
        tuple(survey.outputs),
        num_heads=order.num_heads,
        hidden_size=order.hidden_size,
        draws_random=survey.draws_random,
    )
    target, suffix = TARGETS[order.request.provider], f", {copy.name}" if among_others else ""
    return Prober(name, copy.parent, graph, survey, target, suffix)


def _graph_model(
    order: ProducerOrder,
    companions: Repository | None,
    bundle: Bundle,
    probers: list[Prober],
    samples: Samples | None,
) -> "GraphModel":
    if samples and samples.kind == "tensors":
        raise NoTask("its samples are tensors")
    settings = {}
    if companions and "config.json" in companions.files and _PREPROCESSORS & companions.files:
        with suppress(KilnError):  # It has been fetched, so it is no JSON object.
            settings = companions.read_json("config.json")
    if not companions or "model_type" not in settings:
        raise NoTask("it has no config.json with a tokenizer or processor beside it")
    doing("loading the libraries")
    from onnxkiln_workers.exporters.onnx_source.graph_model import load_graph_model

    return load_graph_model(order.request, companions, bundle.files, probers)


def _with_a_task(
    order: ProducerOrder, model: "GraphModel", plan: InputPlan, manifest: Manifest, bundle: Bundle
) -> Manifest:
    signature = model.sampler.signature
    if signature.reads == "dummy" and not signature.decoder:
        graphs = BareGraphs(order.request, model.probers, [])
        cases, peaks = bundle.write_references(graphs.references())
        notes = [f"A {model.task} model is checked and timed on generated inputs.", *graphs.notes]
    else:
        cases, peaks = bundle.write_references(model.references())
        notes = case_notes(model) if signature.reads != "dummy" else []
        manifest = replace(manifest, passes=PASS_NAMES)
    plan.write(model.sampler, bundle)
    keep_preprocessing(order.request, model, bundle)
    if signature.decoder:
        from onnxkiln_workers.exporters.onnx_source.generating import offer_loader

        snippet, on_loader = offer_loader(model, order.request.provider, bundle)
        manifest = replace(manifest, snippet=snippet or manifest.snippet)
        notes += on_loader
    named = {"task": model.task, "model_type": str(model.config.model_type)}
    return replace(
        manifest,
        source=manifest.source.model_copy(update=named),
        graphs=model.graphs,
        cases=cases,
        peaks=peaks,
        last_logits=order.request.logits == "last",
        notes=(*model.notes, *notes),
    )


def _without_a_task(
    order: ProducerOrder, graphs: BareGraphs, why: str, manifest: Manifest, bundle: Bundle
) -> Manifest:
    cases, peaks = bundle.write_references(graphs.references())
    notes = graphs.notes
    bundle.write("loads", graphs.loads() if order.request.benchmark else [], list[Load])
    if not order.graph and graphs.feeds:
        bundle.write("accuracy", graphs.accuracy(), AccuracySet)
    elif not order.graph:
        notes.append(
            f"The model was checked on generated inputs, as {why}. Real ones check and time it "
            "better: give them as --samples FILE.npz."
        )
    return replace(manifest, cases=cases, peaks=peaks, notes=tuple(notes))


def _with_its_caveats(manifest: Manifest, surveys: Sequence[Survey]) -> Manifest:
    notes = [RANDOM_NOTE] if any(survey.draws_random for survey in surveys) else []
    if any(survey.is_quantized for survey in surveys):
        notes.append(QUANTIZED_NOTE)
        # Its scales are taken over whole tensors, so leaving positions out would change the rest.
        manifest = replace(manifest, passes=EXACT_PASSES)
    if any(survey.is_half for survey in surveys):
        notes.append(f"The graph computes in 16 bits, so the bound is {HALF_BOUND:g}.")
        manifest = replace(manifest, bound=HALF_BOUND)
    return replace(manifest, notes=(*manifest.notes, *notes))
