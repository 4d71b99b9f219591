"""Run the passes over each of a bundle's graphs, into a new folder."""

import shutil
from pathlib import Path

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, one_line
from onnxkiln_workers.contract.graphs import GraphReport
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.exporters.bundle.manifest import Graph, Manifest
from onnxkiln_workers.passes.fit.limits import Unfit, seal
from onnxkiln_workers.passes.options import PassOptions
from onnxkiln_workers.passes.releases import remove_bar
from onnxkiln_workers.passes.run import describe_result, run_passes
from onnxkiln_workers.passes.tokens.kept_logits import offer_logits_from, remove_logits_from
from onnxkiln_workers.passes.tokens.unread import keep_last_token
from onnxkiln_workers.pipeline.build import Build, Passes
from onnxkiln_workers.pipeline.optimize.first_cache import accept_the_loaders_cache
from onnxkiln_workers.pipeline.runtime.graph_files import load_graph, save_graph
from onnxkiln_workers.pipeline.runtime.machine import release_free_memory
from onnxkiln_workers.pipeline.runtime.progress import doing
from onnxkiln_workers.targets import Target


def optimize(bundle: Bundle, passes: Passes, target: Target, folder: Path) -> Build:
    """A pass that raises gives a build with an error, for the search to find and leave out."""
    shutil.copytree(bundle.files, folder)
    try:
        reports = [_optimize(bundle, g, passes, target, folder) for g in bundle.manifest.graphs]
    except (KilnError, OSError, MemoryError):
        raise  # the machine's fault, or the request's
    except Exception as error:
        if not passes and isinstance(error, Unfit):
            message = f"{bundle.manifest.source.model_id} cannot be made for {target.name}. {error}"
            raise KilnError(ErrorCode.INVALID_VALUE, message) from None
        if not passes:
            raise
        cause = f"It raised {type(error).__name__}: {one_line(error)}"
        return Build(folder, passes, [], error=KilnError(ErrorCode.INTERNAL, cause))
    release_free_memory()
    return Build(folder, passes, reports)


def _optimize(
    bundle: Bundle, graph: Graph, passes: Passes, target: Target, folder: Path
) -> GraphReport:
    doing(f"reading {graph.file}")
    model = load_graph(bundle.plain / graph.file)
    remove_bar(model)  # The graph may be an artifact.
    has_optional_inputs = target.consumer == "onnxruntime"
    if graph.logits and not has_optional_inputs:
        remove_logits_from(model)
    if bundle.manifest.last_logits and graph.logits:
        keep_last_token(model, graph.logits)
    caches = frozenset(each.name for each in graph.inputs if each.holds_keys)
    options = PassOptions(target, graph.num_heads, graph.hidden_size, graph.is_one_stack, caches)
    report = run_passes(
        model,
        passes,
        options,
        graph.file,
        on_pass=lambda name: doing("pass", passes.index(name) + 1, len(passes)),
    )
    if graph.logits and has_optional_inputs and _reads_long_prompts(bundle.manifest):
        for each in (each for each in report.passes if each.name == "skip-unread-tokens"):
            if reached := offer_logits_from(model, graph.logits):
                each.changes["nodes run from logits_from on"] = reached
    # After the passes, which learn the head count from the cache's declared shape.
    accept_the_loaders_cache(model, graph)
    seal(model, target)
    report = report.model_copy(update=describe_result(model))
    doing(f"saving {graph.file}")
    save_graph(model, folder / graph.file)
    return report


def _reads_long_prompts(manifest: Manifest) -> bool:
    """And returns all their logits. Behind an encoder, a prompt is a token or four."""
    return not manifest.last_logits and all(graph.role != "encoder" for graph in manifest.graphs)
