"""Retype a model's weights and values by the plan, with a Cast wherever two types meet."""

from collections.abc import Collection, Mapping
from types import MappingProxyType

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.passes.attention.flash import add_flash_paths
from onnxkiln_workers.passes.editing.builder import Builder, editing
from onnxkiln_workers.passes.half.operators import BIAS_OF, floats, half_inputs, sources
from onnxkiln_workers.passes.half.plan import cache_of, half_nodes
from onnxkiln_workers.passes.half.ranges import LARGEST, Ranges, is_weight
from onnxkiln_workers.targets import CPU, Target

HALF, FULL = ir.DataType.FLOAT16, ir.DataType.FLOAT
# What hides a key. With any score in range added, it stays finite and below every other score.
HIDDEN = -2 * LARGEST


def to_half(
    model: ir.Model,
    keep: Collection[str] = (),
    peaks: Mapping[str, float] = MappingProxyType({}),
    target: Target = CPU,
) -> set[str]:
    """Convert in place, and name the nodes that still compute in fp32.

    `keep` names nodes that must. `peaks` has the largest finite magnitude of each of the
    `watched_values`, in fp32. Inputs and outputs keep their types, but for the cache's. Weights
    that are quantized in blocks keep their codes, and get scales in fp16.
    """
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    facts = Facts(model)
    ranges = Ranges(facts, peaks)
    half = half_nodes(facts, ranges, frozenset(keep), target)
    left = {
        nodes.label(node)
        for node in model.graph.all_nodes()
        if node not in half and nodes.kind(node) != "If" and sources(facts, node)
    }
    conversion = _Conversion(facts, ranges, half)
    with editing(facts) as builders:
        for builder in builders:
            conversion.connect(builder)
    if target.computes_in_half:
        add_flash_paths(model, target, HIDDEN)
    return left


class _Conversion:
    """`facts` keeps the types from before the conversion throughout."""

    def __init__(self, facts: Facts, ranges: Ranges, half: set[ir.Node]) -> None:
        self._facts, self._ranges = facts, ranges
        self._cache = cache_of(facts)
        self._wanted = {(node, index) for node in half for index in half_inputs(facts, node)}
        self._halved: set[ir.Value] = set()
        for node in half:
            for value in floats(facts, node.outputs):
                self._retype(value)
                if nodes.kind(node) == "Cast":
                    node.attributes["to"] = ir.AttrInt64("to", HALF)
            if nodes.kind(node) == "com.microsoft.MultiHeadAttention":
                node.attributes["mask_filter_value"] = ir.AttrFloat32("mask_filter_value", HIDDEN)
        for value in self._cache:
            if value.is_graph_input() or nodes.made_by(value, "If"):
                self._retype(value)
        for graph in facts.model.graphs():
            for value in floats(facts, graph.initializers.values()):
                self._halve_if_only_read_so(value)

    def connect(self, builder: Builder) -> None:
        """Give each node of one graph, and the graph's caller, the types that they expect."""
        facts, graph = self._facts, builder.graph
        for node in list(graph):
            builder.anchor = node
            for index, value in enumerate(node.inputs):
                if not floats(facts, [value]) or not sources(facts, node):
                    continue
                assert value is not None
                wanted = (node, index) in self._wanted
                if wanted and index == BIAS_OF.get(nodes.kind(node)) and value not in self._halved:
                    value = _within_range(builder, value)
                node.replace_input_with(index, self._as(builder, value, wanted))
        for value in floats(facts, dict.fromkeys(graph.outputs)):
            wanted = value in self._cache
            if wanted != (value in self._halved):
                place = graph.outputs.index(value)
                builder.replace_output(value, self._as(builder, value, wanted))
                graph.outputs[place].type = ir.TensorType(HALF if wanted else FULL)

    def _as(self, builder: Builder, value: ir.Value, half: bool) -> ir.Value:
        if half == (value in self._halved):
            return value
        if value.const_value is not None and value in self._ranges.fixed and not is_weight(value):
            return builder.constant(value.const_value.numpy(), HALF)
        # Not `builder.cast`, which goes by the old types.
        return builder.op("Cast", value, to=int(HALF if half else FULL))

    def _retype(self, value: ir.Value) -> None:
        self._halved.add(value)
        if value.type is not None:
            value.type = ir.TensorType(HALF)

    def _halve_if_only_read_so(self, value: ir.Value) -> None:
        uses = [use for use in value.uses() if sources(self._facts, use.node)]
        is_plain = value in self._ranges.fixed and not value.is_graph_output()
        if is_plain and self._ranges.fits(value) and self._wanted.issuperset(uses):
            assert value.const_value is not None
            value.const_value = ir.Tensor(value.const_value.numpy().astype(np.float16))
            self._retype(value)


def _within_range(builder: Builder, bias: ir.Value) -> ir.Value:
    """An fp32 attention bias that fp16 can hold, however many masks were summed into it."""
    if (builder.facts.shape(bias) or (1, 1))[1] != 1:
        # ALiBi grows with the position until fp16 cannot tell neighbours apart. Softmax ignores a
        # row's offset, so the keys that matter most are moved to zero.
        lowest = builder.constant(np.finfo(np.float32).min)
        finite = builder.op("Max", bias, lowest)
        bias = builder.op("Sub", finite, builder.reduce_last_axis("ReduceMax", finite))
    return builder.op("Max", bias, builder.constant(HIDDEN, FULL))
