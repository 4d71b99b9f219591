"""Attention that writes into one cache buffer, in place of copying its cache at every step.

    before                                          after
    Attention(Rotary(q), Rotary(k), v, bias, past)  GroupQueryAttention(qkv, past, lengths, tables)

The new operator takes no mask. It keeps each row's keys from the start of the buffer, without the
padding, and lets a query see the keys up to its own, or a window of them. That is what the old one
does to a row alone, if its bias is such a mask and nothing else reads the mask or the cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.attention.block import Refusal
from onnxkiln_workers.passes.editing.node_builder import NodeBuilder
from onnxkiln_workers.passes.engine.decoder import CallFacts
from onnxkiln_workers.passes.engine.formulas import Unproven, is_all, sinks_of, table_of, window_of
from onnxkiln_workers.passes.engine.packing import packed
from onnxkiln_workers.passes.engine.sinks import behind_sinks

OPERATOR = "com.microsoft.GroupQueryAttention"
# The operator takes heads, and the pairs of channels that it rotates, in multiples of this.
_ALIGNMENT = 8
_SINKS_INPUT = 11
_UNDERSTOOD = frozenset(
    "num_heads q_num_heads kv_num_heads scale softcap is_causal unidirectional "
    "mask_filter_value".split()
)


@dataclass(frozen=True)
class Layer:
    node: ir.Node
    operands: tuple[ir.Value, ...]  # query, key and value, each (rows, tokens, all heads' channels)
    pasts: tuple[ir.Value, ...]
    outputs: tuple[ir.Value, ...]  # the result, and the presents
    guard: ir.Node | None  # a Mul that zeroes the result where a query is padding
    heads: int
    kv_heads: int
    head_size: int
    window: int
    sinks: np.ndarray | None
    # Where the operator is to rotate queries and keys itself: the cosines and sines.
    tables: tuple[ir.TensorProtocol, ...] = ()
    interleaved: bool = False


def recognise_layers(facts: CallFacts) -> list[Layer]:
    """Raises a `Refusal` unless every layer can share its buffer: the engine has one switch."""
    reader = _Reader(facts)
    found = (node for node in facts.model.graph if nodes.kind(node) in nodes.ATTENTION)
    layers = [reader.with_rotary(reader.layer(node)) for node in found]
    if {past for layer in layers for past in layer.pasts} != facts.decoder.caches.keys():
        raise Refusal("not every attention block is fused")
    needed = _needed(facts.decoder.logits, layers)
    if not needed.isdisjoint({facts.decoder.mask, *facts.decoder.caches}):
        raise Refusal("the graph reads its mask or its cache outside the attention too")
    return layers


def lower_layers(
    facts: CallFacts, builder: NodeBuilder, layers: Sequence[Layer], *lengths: ir.Value
) -> None:
    """`lengths` are the place of each row's last key, and the length of the mask."""
    stored: dict[int, ir.Value] = {}
    for table in (table for layer in layers for table in layer.tables):
        stored[id(table)] = stored.get(id(table)) or builder.weight(table)
    for layer in layers:
        builder.anchor, whole = layer.node, packed(facts, builder, layer.operands)
        operands = (whole, None, None) if whole else layer.operands
        inputs = [*operands, *layer.pasts, *lengths, *(stored[id(each)] for each in layer.tables)]
        if layer.sinks is not None:
            inputs += [*[None] * (_SINKS_INPUT - len(inputs)), builder.constant(layer.sinks)]
        results = builder.node(
            OPERATOR,
            inputs,
            outputs=3,
            num_heads=layer.heads,
            kv_num_heads=layer.kv_heads,
            scale=nodes.attribute(layer.node, "scale"),
            softcap=nodes.attribute(layer.node, "softcap"),
            local_window_size=layer.window,
            do_rotary=int(bool(layer.tables)),
            rotary_interleaved=int(layer.interleaved),
        )
        for old, new in zip(layer.outputs, results, strict=True):
            facts.record(new, facts.of(old))
            builder.replace(old, new)
        if layer.guard:
            builder.replace(layer.guard.outputs[0], nodes.operands(layer.guard)[0])


class _Reader:
    def __init__(self, facts: CallFacts) -> None:
        self._facts = facts
        # Layers share their masks and tables.
        self._window = cache(partial(window_of, facts))
        self._is_all_ones = cache(partial(is_all, facts, number=1))
        self._table = cache(lambda value: ir.Tensor(table_of(facts, value)))

    def layer(self, node: ir.Node) -> Layer:
        facts, at = self._facts, nodes.ATTENTION[nodes.kind(node)]
        own = nodes.operands(node)[:3], list(filter(None, node.inputs[at.past_key :])), node.outputs
        with_sinks = None if own[1] else behind_sinks(facts, node)
        operands, pasts, outputs = map(tuple, with_sinks or own)
        if len(pasts) != 2 or tuple(map(facts.decoder.caches.get, pasts)) != outputs[1:]:
            raise Refusal("a block does not keep a cache of its own")
        _, kv_heads, _, size = facts.shape(pasts[0]) or ()
        assert isinstance(kv_heads, int) and isinstance(size, int)
        width = (facts.shape(operands[0]) or (0,))[-1]
        heads = width // size if isinstance(width, int) else 0
        shapes = [(facts.rows, facts.tokens, n * size) for n in (heads, kv_heads, kv_heads)]
        is_causal = any(nodes.attribute(node, name) for name in ("is_causal", "unidirectional"))
        if (
            list(map(facts.shape, operands)) != shapes
            or any(node.inputs[3 : at.bias])
            or not node.attributes.keys() <= _UNDERSTOOD
            or (with_sinks and is_causal)
        ):
            raise Refusal("its attention has a form that GroupQueryAttention lacks")
        if size % _ALIGNMENT:
            raise Refusal(f"its head size of {size} is no multiple of {_ALIGNMENT}")
        bias = nodes.operand(node, at.bias)
        try:
            window = self._window(bias, is_causal)
            sinks = sinks_of(facts, bias, heads) if with_sinks else None
        except Unproven:
            raise Refusal(
                "its attention adds more to the scores than a causal mask and a window"
            ) from None
        guard = self._guard(outputs[0])
        return Layer(node, operands, pasts, outputs, guard, heads, kv_heads, size, window, sinks)

    def with_rotary(self, layer: Layer) -> Layer:
        """The rotation stays outside where its angles depend on more than a token's position."""
        query, key = (nodes.made_by(value, "RotaryEmbedding") for value in layer.operands[:2])
        if query is None or key is None or layer.head_size % (2 * _ALIGNMENT):
            return layer
        if not _rotate_alike(query, key, layer):
            return layer
        try:
            tables = tuple(map(self._table, nodes.operands(query)[1:]))
        except Unproven:
            return layer
        if tables[0].shape.numpy()[1] % _ALIGNMENT or tables[0].numpy().dtype != np.float32:
            return layer
        operands = (nodes.operands(query)[0], nodes.operands(key)[0], layer.operands[2])
        interleaved = bool(nodes.attribute(query, "interleaved"))
        return replace(layer, operands=operands, tables=tables, interleaved=interleaved)

    def _guard(self, result: ir.Value) -> ir.Node | None:
        if (pick := nodes.only_reader(result)) and nodes.kind(pick) == "Gather":  # of one token
            result = pick.outputs[0]
        times = nodes.only_reader(result)
        if times is None or nodes.kind(times) != "Mul" or times.inputs[0] is not result:
            return None
        is_same = self._facts.shape(times.outputs[0]) == self._facts.shape(result)
        return times if is_same and self._is_all_ones(times.inputs[1]) else None


def _rotate_alike(query: ir.Node, key: ir.Node, layer: Layer) -> bool:
    heads = [nodes.attribute(each, "num_heads") for each in (query, key)]
    names = "interleaved", "rotary_embedding_dim"
    ways = {(*n.inputs[1:], *(nodes.attribute(n, name) for name in names)) for n in (query, key)}
    return len(ways) == 1 and len(query.inputs) == 3 and heads == [layer.heads, layer.kv_heads]


def _needed(logits: ir.Value, layers: Sequence[Layer]) -> set[ir.Value]:
    """What the logits are computed from, once each layer reads its operands alone."""
    results = {layer.outputs[0] for layer in layers}
    guards = {layer.guard for layer in layers}
    needed: set[ir.Value] = set()
    waiting = [logits, *(operand for layer in layers for operand in layer.operands)]
    while waiting:
        if (value := waiting.pop()) in needed:
            continue
        needed.add(value)
        if value not in results and (node := value.producer()) is not None:
            waiting += nodes.operands(node)[: 1 if node in guards else None]
            waiting += [last for _, body in nodes.subgraphs(node) for last in body.outputs]
    return needed
