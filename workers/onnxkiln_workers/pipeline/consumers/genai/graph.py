"""Which graphs the engine can drive, and their rewrite on disk."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx_ir as ir

from onnxkiln_workers.contract.graphs import GraphReport
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.exporters.bundle.generation import PROMPTING
from onnxkiln_workers.exporters.bundle.manifest import Graph, Input
from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.editing.node_builder import NodeBuilder, building
from onnxkiln_workers.passes.engine.decoder import Decoder
from onnxkiln_workers.passes.engine.formulas import NO_WINDOW
from onnxkiln_workers.passes.engine.rewrite import Form, rewrite_for_engine
from onnxkiln_workers.passes.engine.shared_cache import OPERATOR
from onnxkiln_workers.passes.quantize.rescoring import draft_of
from onnxkiln_workers.passes.releases import bar_wrong_releases, remove_bar
from onnxkiln_workers.passes.run import describe_result
from onnxkiln_workers.pipeline.runtime.graph_files import data_file, load_graph, save_graph
from onnxkiln_workers.targets.genai import ENGINE
from onnxkiln_workers.targets.target import cannot_work

_CACHE_NAME = re.compile(r"past_key_values\.(\d+\.(?:key|value))")
_OTHER_TARGET = "Ask for the target onnxruntime."
_CHECKPOINT = "Give the PyTorch checkpoint, or ask for the target onnxruntime."


def admit(bundle: Bundle) -> None:
    """Right after the export: raises if these graphs cannot suit the engine."""
    if obstacle := _obstacle(bundle):
        raise cannot_work(f"{ENGINE} cannot run {bundle.manifest.source.model_id}: {obstacle}")


def _obstacle(bundle: Bundle) -> str | None:
    graph, *others = bundle.manifest.graphs
    source, meanings = bundle.manifest.source, [each.meaning for each in graph.inputs]
    caches = [each for each in graph.inputs if each.meaning == "cache"]
    way_out = _CHECKPOINT if source.format == "onnx" else _OTHER_TARGET
    if "state" in meanings:
        return (
            "it has a recurrent or convolutional state, which the engine overwrites in place, "
            f"as only its own operators allow. {_OTHER_TARGET}"
        )
    if others or "flag" in meanings or not graph.logits:
        return f"it has no one graph for both the prompt and the steps. {way_out}"
    if unfed := [each.name for each in graph.inputs if not _is_fed(each)]:
        return f"the engine does not feed its input {unfed[0]}. {way_out}"
    if meanings.count("ids") != 1 or meanings.count("mask") != 1 or not caches:
        return f"it does not take ids, an attention mask and a cache. {way_out}"
    if not all(map(_is_a_layer, caches)):
        way_out = "Try the exporter traced." if source.exporter == "optimum" else way_out
        return f"its cache is not keys and values of (batch, heads, tokens, channels). {way_out}"
    layers = {(each.name.split(".")[1], each.dims[1::2]) for each in caches}
    if 2 * len(layers) != len(caches):
        return f"its keys and values differ in size, and the engine's do not. {_OTHER_TARGET}"
    if not bundle.has(PROMPTING):
        return "no config.json of a decoder lies beside its graph. Add the model's own."
    if source.format == "onnx" and nodes.holds(load_graph(bundle.plain / graph.file), OPERATOR):
        return f"it has GroupQueryAttention already, with a padding of its own. {_CHECKPOINT}"
    return None


def _is_fed(each: Input) -> bool:
    is_per_token = each.meaning in ("ids", "mask", "positions") and len(each.dims) == 2
    return is_per_token or each.meaning == "cache" or each.has_default


def _is_a_layer(cache: Input) -> bool:
    named = _CACHE_NAME.fullmatch(cache.name)
    is_fixed = [isinstance(size, int) for size in cache.dims]
    is_named = named is not None and cache.fed_by == f"present.{named[1]}"
    return is_named and is_fixed == [False, True, False, True]


def rewrite(folder: Path, graph: Graph, context: int, report: GraphReport) -> Form:
    """Replace the graph's file, and bring its report up to date."""
    path = folder / graph.file
    remove_bar(model := load_graph(path))
    form = rewrite_for_engine(_decoder(model, graph, context))
    bar_wrong_releases(model)
    _describe(model, form, report)
    with TemporaryDirectory(dir=folder.parent) as scratch:
        save_graph(model, Path(scratch, graph.file))
        data_file(path).unlink(missing_ok=True)
        for written in Path(scratch).iterdir():
            written.replace(path.with_name(written.name))
    return form


def save_with_float_arithmetic(source: Path, target: Path) -> None:
    """The same quantized weights, with activations that are not rounded to integers. The head is
    not rescored: at a tie, two graphs would choose other tokens for that."""
    model = load_graph(source)
    for node in model.graph.all_nodes():
        node.attributes.pop("accuracy_level", None)
    with building(model, NodeBuilder) as (builder, *_):
        for node in builder.find("ScatterElements"):
            if draft := draft_of(node):
                builder.replace(node.outputs[0], draft.outputs[0])
    save_graph(model, target)


def _decoder(model: ir.Model, graph: Graph, context: int) -> Decoder:
    values = {value.name: value for value in (*model.graph.inputs, *model.graph.outputs)}
    roles = {each.meaning: values[each.name] for each in graph.inputs if each.name in values}
    caches = {}
    for each in (each for each in graph.inputs if each.is_cache):
        values[each.name].shape = ir.Shape(each.dims)  # They may have been opened for Optimum.
        caches[values[each.name]] = values[each.fed_by]
    logits, positions = values[graph.logits], roles.get("positions")
    return Decoder(model, roles["ids"], roles["mask"], positions, caches, logits, context)


def _describe(model: ir.Model, form: Form, report: GraphReport) -> None:
    for name, value in describe_result(model).items():
        setattr(report, name, value)
    fused = (block for block in report.attention if block.fused)
    for block, size in zip(fused, form.windows, strict=False):
        window = "" if size == NO_WINDOW else f", in a window of {size}"
        sinks = ", with sinks" * ("sinks" in (block.mask or ""))
        block.operator, block.mask, block.cache = OPERATOR, f"causal{window}{sinks}", "appended"
    left = {nodes.label(node) for node in model.graph.all_nodes()}
    for expand in (each for each in report.expands if not each.removed and each.name not in left):
        expand.removed, expand.reason = True, f"The calls of {ENGINE} do not need it."
