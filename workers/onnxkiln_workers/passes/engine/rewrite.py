"""The whole rewrite, and its account."""

from dataclasses import dataclass

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.attention.block import Refusal
from onnxkiln_workers.passes.editing.node_builder import NodeBuilder, building
from onnxkiln_workers.passes.editing.prune import prune
from onnxkiln_workers.passes.engine.decoder import CallFacts, Decoder, call_facts
from onnxkiln_workers.passes.engine.padding import Padding
from onnxkiln_workers.passes.engine.shared_cache import lower_layers, recognise_layers


@dataclass(frozen=True)
class Form:
    obstacle: str | None  # why the cache grows, if the layers do not share their buffers
    windows: tuple[int, ...] = ()  # of the layers that do


def rewrite_for_engine(decoder: Decoder) -> Form:
    facts, graph = call_facts(decoder), decoder.model.graph
    _drop_idle_nodes(facts)
    try:
        layers = recognise_layers(facts)
        form = Form(None, tuple(layer.window for layer in layers))
    except Refusal as refusal:
        layers, form = [], Form(str(refusal))
    returned = list(graph.outputs)
    with building(decoder.model, NodeBuilder, prefix="engine_") as (builder, *_):
        padding = Padding(facts, builder, is_shared=bool(layers))
        padding.fit_inputs()
        if layers:
            lower_layers(facts, builder, layers, *padding.lengths())
        padding.keep_last_token()
    _declare(decoder, dict(zip(returned, graph.outputs, strict=True)))
    return form


def _drop_idle_nodes(facts: CallFacts) -> None:
    """Those that only serve feeds whose sizes do not fit each other."""
    for node in facts.model.graph:
        if nodes.kind(node) in ("Expand", "Reshape") and not node.outputs[0].is_graph_output():
            source, shape = nodes.operands(node)[0], facts.shape(node.outputs[0])
            if shape is not None and shape == facts.shape(source):
                node.outputs[0].replace_all_uses_with(source)
    prune(facts.model.graph)


def _declare(decoder: Decoder, outputs: dict[ir.Value, ir.Value]) -> None:
    """The engine sizes its buffers by these shapes, and a session believes the names in them."""
    for node in decoder.model.graph.all_nodes():
        for value in (value for value in node.outputs if not value.is_graph_output()):
            value.shape = None
    decoder.ids.shape = ir.Shape(["batch_size", "sequence_length"])
    decoder.mask.shape = ir.Shape(["batch_size", "total_sequence_length"])
    for past, present in decoder.caches.items():
        assert past.shape is not None
        heads, size = past.shape[1], past.shape[3]
        past.shape = ir.Shape(["batch_size", heads, "past_sequence_length", size])
        outputs[present].shape = ir.Shape(["batch_size", heads, "present_sequence_length", size])
    logits = outputs[decoder.logits]
    logits.shape = ir.Shape(["batch_size", 1, logits.shape[-1] if logits.shape else None])
