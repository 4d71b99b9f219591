"""From graphs that are ONNX already to a bundle. The input graph is the reference."""

from pathlib import Path
from tempfile import TemporaryDirectory

from onnxkiln_workers.contract.graphs import EXACT_PASSES
from onnxkiln_workers.contract.progress import Emit, StageStarted
from onnxkiln_workers.contract.report import Source
from onnxkiln_workers.exporters.bundle.agreement import BOUND, compare
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.exporters.bundle.manifest import Graph, Manifest
from onnxkiln_workers.exporters.bundle.orders import Noise, ProducerOrder, Usage
from onnxkiln_workers.exporters.inputs.snippets import run_snippet
from onnxkiln_workers.exporters.onnx_source.onnx_file import read_model
from onnxkiln_workers.exporters.onnx_source.reference import run_original, save_jittered
from onnxkiln_workers.pipeline.runtime.graph_files import load_graph, save_graph
from onnxkiln_workers.pipeline.runtime.host_lock import heavy_work
from onnxkiln_workers.pipeline.runtime.progress import counted
from onnxkiln_workers.pipeline.runtime.runner import GraphRunner
from onnxkiln_workers.targets import TARGETS


def produce(order: ProducerOrder, bundle: Bundle, emit: Emit) -> None:
    assert order.graph is not None
    model, _ = read_model(order.graph)
    emit(StageStarted(stage="export"))
    with heavy_work(emit):
        original = run_original(order.graph, model, order.request.provider)
        bundle.plain.mkdir(parents=True)
        bundle.files.mkdir()
        save_graph(model, bundle.plain / order.file)
    cases, peaks = bundle.write_references(original.references)
    notes = original.notes
    if original.bound != BOUND:
        notes.append(f"The graph computes in 16 bits, so the bound is {original.bound:g}.")
    graph = Graph(order.file, "model", (), num_heads=order.num_heads, hidden_size=order.hidden_size)
    source = Source(
        model_id=order.graph.name, commit=None, task="unknown", model_type="unknown", format="onnx"
    )
    manifest = Manifest(
        "onnx_source",
        source,
        (graph,),
        cases,
        peaks,
        "",
        original.bound,
        passes=EXACT_PASSES,
        notes=tuple(notes),
    )
    bundle.write("manifest", manifest, Manifest)


def measure_noise(order: ProducerOrder, bundle: Bundle, emit: Emit) -> Noise:
    graphs, noise = bundle.manifest.graphs, Noise()
    with TemporaryDirectory(dir=bundle.folder) as folder:
        for graph in graphs:
            save_jittered(load_graph(bundle.plain / graph.file), Path(folder, graph.file))
        runner = GraphRunner(Path(folder), graphs, TARGETS[order.request.provider])
        for key in counted(order.cases, "rounding of case"):
            reference = bundle.reference(key)
            noise[key] = [
                (
                    output.line,
                    compare(call.outputs[name], output.expected, bundle.usual_peak(key, name)),
                )
                for call, (_, outputs) in zip(
                    runner.run(reference.case), reference.calls, strict=True
                )
                for name, output in outputs.items()
                if output.expected and name in call.outputs
            ]
    return noise


def use(order: ProducerOrder, bundle: Bundle) -> Usage:
    return Usage([run_snippet(bundle.manifest.snippet, order.folder)[0]])
