"""The artifact for any runtime: checked by onnx, tried in OpenVINO, and with a snippet for that."""

import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from onnxkiln_workers.contract.errors import one_line
from onnxkiln_workers.contract.measurements import Parity
from onnxkiln_workers.exporters.bundle.agreement import Finding, Tensors, judge
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.exporters.checkpoint.transformers5 import environment
from onnxkiln_workers.exporters.inputs.snippets import bare_sessions, preparation, session_call
from onnxkiln_workers.passes.fit.limits import too_new
from onnxkiln_workers.pipeline.consumers.delivery import Delivery
from onnxkiln_workers.pipeline.package.towers import towers_in
from onnxkiln_workers.pipeline.runtime import libraries
from onnxkiln_workers.pipeline.runtime.graph_files import change_in_place, load_graph
from onnxkiln_workers.pipeline.runtime.other_runtimes import Runtime, openvino
from onnxkiln_workers.pipeline.runtime.progress import doing
from onnxkiln_workers.targets.portable import OPSET

_IN_OPENVINO = """
model = openvino.compile_model(f"{{folder}}/{file}", "CPU", {{"INFERENCE_PRECISION_HINT": "f32"}})
results = model(feed)
outputs = {{name: results[name] for name in {outputs}}}
print({{name: value.shape for name, value in outputs.items()}})
"""


def admit(bundle: Bundle) -> None:
    """Any graph may be tried."""


def finish(delivery: Delivery) -> None:
    folder, manifest = delivery.build.folder, delivery.bundle.manifest
    graphs, exact = (*manifest.graphs, *manifest.towers), delivery.build.precision == "fp32"
    defaults: Tensors = {}
    for graph in graphs if manifest.source.format == "pytorch" else ():
        defaults |= _require_inputs(folder, graph)
    verifier = replace(delivery.verifier, defaults=defaults)
    if defaults:
        names = ", ".join(defaults)
        delivery.account.costs.append(f"Other runtimes have no optional inputs: feed {names}.")
        delivery.checked_in("onnxruntime", verifier.check_graphs(folder, exact)[0])
    checker, standard = f"the checker of onnx {onnx.__version__}", _standard(folder, graphs)
    if standard.passed or _standard(delivery.bundle.plain, manifest.graphs).passed:
        delivery.checked_in(checker, standard)
    else:
        advice = "Like its source, it fails onnx's checker, and a strict runtime may refuse it."
        delivery.failed_in(checker, standard.failure, advice)
    for each in delivery.report.graphs:
        if (opset := each.opsets.get("ai.onnx", OPSET)) > OPSET:
            newer = ", ".join(too_new(load_graph(folder / each.file), OPSET))
            delivery.account.costs.append(f"{each.file} stays in opset {opset}, for its {newer}.")

    runtime = openvino()
    parity = None if runtime.missing else verifier.check_graphs(folder, exact, runtime)[0]
    if parity and parity.passed:
        parity = Parity.of([*parity.cases, *towers_in(runtime, delivery.build, verifier)])
    # A lower precision is only run there, so a fault that fp32 showed still stands.
    if not (exact or defaults) and (plain := verifier.plain_elsewhere) and not plain.passed:
        parity = plain
    if parity is None:
        delivery.not_checked_in(runtime.name, str(runtime.missing))
    elif parity.passed:
        delivery.checked_in(runtime.name, parity)
    else:  # It is one runtime of many, and the graph is right by the standard.
        delivery.failed_in(runtime.name, parity.failure, f"Do not deploy it in {runtime.name}.")
    if manifest.snippet and not manifest.graphs[-1].logits:
        works = runtime if parity and parity.passed else None
        delivery.report.usage = _snippet(delivery, works, is_stale=bool(defaults))


def _require_inputs(folder: Path, graph: Graph) -> Tensors:
    """Other runtimes take an input with a default for a constant. Returns the defaults.

    Positions may be one: their default is what the source computes.
    """
    names = [i.name for i in graph.inputs if i.has_default and i.meaning != "positions"]
    defaults: dict[str, np.ndarray] = {}
    if names:
        with change_in_place(folder / graph.file) as proto:
            for tensor in [each for each in proto.graph.initializer if each.name in names]:
                defaults[tensor.name] = onnx.numpy_helper.to_array(tensor, str(folder))
                proto.graph.initializer.remove(tensor)
    return defaults


def _standard(folder: Path, graphs: Sequence[Graph]) -> Parity:
    def finding(path: Path) -> Finding:
        try:
            onnx.checker.check_model(path)
        except onnx.checker.ValidationError as error:
            return Finding(None, one_line(error).replace(f"{folder}/", ""))
        return Finding(0.0)

    return Parity.of(judge("the graph", g.file, [finding(folder / g.file)]) for g in graphs)


def _snippet(delivery: Delivery, runtime: Runtime | None, is_stale: bool) -> str:
    """The first that runs. `is_stale` says that the producer's leaves out an input."""
    manifest, provider = delivery.bundle.manifest, delivery.request.provider
    graph = manifest.graphs[0]
    fed = tuple(i for i in graph.inputs if not (i.has_default and i.meaning == "positions"))
    graph, snippets = replace(graph, inputs=fed), []
    if runtime:
        call = _IN_OPENVINO.format(file=graph.file, outputs=list(graph.outputs))
        snippets.append(preparation(graph, "openvino") + call)
    if is_stale:
        snippets.append(preparation(graph, "onnxruntime") + session_call(graph, provider))
    folders = [environment.prepare()] if manifest.producer == "traced" else []
    folders += [runtime.folder] if runtime and runtime.folder else []
    variables = libraries.variables_with(*folders)
    for snippet in snippets:
        doing("running the model card's snippet")
        with suppress(subprocess.CalledProcessError):
            libraries.run_python("-c", snippet, environment=variables, cwd=delivery.build.folder)
            return snippet
    return bare_sessions(provider) if is_stale else manifest.snippet
