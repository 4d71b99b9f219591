"""Replace a recognised block by the operator that suits it.

MultiHeadAttention takes what it can. The standard Attention takes the rest: grouped keys, soft
caps, and what the target asks for. Where it is out of reach, MultiHeadAttention takes all but soft
caps. GroupQueryAttention is left to `engine`: it fails on several new tokens over a cache in a
batch, and with a growing cache it is the slowest of the three on a CPU.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxkiln_workers.contract.graphs import AttentionBlock
from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.analysis.layout import Layout, View
from onnxkiln_workers.passes.attention import groups, masking
from onnxkiln_workers.passes.attention.block import Block, Refusal, count
from onnxkiln_workers.passes.attention.extent import Extent, aligned, extent_of, unfolded
from onnxkiln_workers.passes.attention.mask import Mask
from onnxkiln_workers.passes.attention.masking import Masking, build_bias, lowest, place
from onnxkiln_workers.passes.attention.scores import ABSORBING
from onnxkiln_workers.passes.attention.undefined import with_finite_scores
from onnxkiln_workers.passes.editing import opset
from onnxkiln_workers.passes.editing.builder import Builder
from onnxkiln_workers.passes.options import PassOptions
from onnxkiln_workers.targets import since


class Lowering:
    """Lowers the blocks of one graph, in order."""

    def __init__(
        self, builder: Builder, options: PassOptions, classify_mask: Callable[..., Mask | None]
    ) -> None:
        self._builder, self._target, self._classify_mask = builder, options.target, classify_mask
        self._prefers_standard = options.is_one_stack and options.target.prefers_standard_attention
        self._position = {node: index for index, node in enumerate(builder.graph)}

    def lower(self, block: Block, entry: AttentionBlock) -> AttentionBlock:
        builder = self._builder
        if builder.facts.opset < opset.OLDEST:
            raise Refusal(f"The model's opset is older than {opset.OLDEST}; export it anew.")
        obstacle = opset.obstacle(builder.facts, self._target)
        if (
            block.softcap is not None
            and block.edits
            and not self._target.has(since.CAP_BEFORE_MASK)
        ):
            raise Refusal(
                f"Its scores are capped, which {self._target.name} cannot do before the mask."
            )
        if obstacle and _has_two_sizes(block):  # MultiHeadAttention takes those only as rows.
            block = replace(block, cache=None, heads_first=False)
        builder.anchor, builder.origin = block.product, entry.name
        presents = [block.key.value, block.value.value] if block.cache else []
        builder.detach_shape_readers((*block.replaced, *presents))
        block, has_a_query = with_finite_scores(builder, block)
        bias = build_bias(builder, block)
        sink = None
        if block.sink:
            sink = builder.cast(place(builder, block.sink, block.scores), block.dtype)
        extent = extent_of(builder, block, _inputs(builder, block, False)[0], bias, sink)
        if block.cache and (
            not extent.is_whole
            or _feeds(presents, [bias, *_sources(block)], self._position)
            or not self._has_whole_vectors(block)  # It would drop the rest of an odd head.
        ):
            block = replace(block, cache=None)
            extent = extent_of(builder, block, _inputs(builder, block, False)[0], bias)
        standard, masks = self._choose(block, extent, bias, not obstacle)
        if standard and obstacle:
            raise Refusal(f"It needs the Attention operator of opset 23, but {obstacle}.")

        operands, produced = _inputs(builder, block, standard)
        inputs, bias = aligned(builder, extent, operands, masks.bias)
        if sink is not None and bias is not None:
            inputs, bias = masking.with_sink(builder, block, inputs, bias, sink)
        emit = _standard_attention if standard else self._multi_head_attention
        result, *cache = emit(builder, block, inputs, replace(masks, bias=bias))
        result = unfolded(builder, extent, result)
        for kept in filter(None, (masks.sees_a_key, has_a_query)):
            result = masking.zeroed_without_keys(builder, block, result, kept)

        views = [(View(result, produced), block.result)]
        for value, old, channels in zip(
            cache, (block.key, block.value), (block.channels, block.value_channels), strict=False
        ):
            views.append((View(value, (block.batch, block.kv_heads, block.keys, channels)), old))
        for old_value, new in [(old.value, builder.arrange(v, old.layout)) for v, old in views]:
            builder.replace(old_value, new)

        is_read = block.heads_first and block.value.value.is_graph_input()
        return entry.model_copy(
            update={
                "fused": True,
                "operator": "Attention" if standard else "com.microsoft.MultiHeadAttention",
                "num_heads": count(block.heads),
                "kv_heads": count(block.kv_heads),
                "head_size": count(block.channels),
                "mask": masks.words + (", with sinks" if block.sink else ""),
                "cache": "appended" if block.cache else "reused" if is_read else "none",
            }
        )

    def _choose(
        self, block: Block, extent: Extent, bias: ir.Value | None, has_standard: bool
    ) -> tuple[bool, Masking]:
        """Whether the standard operator is needed, and how it is to mask."""
        builder, target = self._builder, self._target
        cached = block.cache is not None or block.heads_first
        standard = block.softcap is not None or (_has_two_sizes(block) and cached)
        standard |= bool(block.group) and has_standard
        if bias is None:
            return standard, Masking()
        scores = extent.rows.dim, count(block.heads), extent.tokens.dim, extent.keys.dim
        mask = None if block.sink else self._classify_mask(bias, scores)
        if self._prefers_standard and mask and mask.padding and not mask.causal:
            standard |= has_standard
        takes_padding = not standard and target.prefers_key_mask and target.has_own_operators
        takes_causal = target.has_own_operators and (standard or not block.group)
        may_be_flags = mask is not None and (takes_causal or not mask.causal)
        if (
            mask
            and may_be_flags
            and (flags := masking.without_bias(builder, block, extent, mask, takes_padding))
        ):
            return standard, flags
        guard = masking.may_give_nan(block, mask)
        if target.may_misalign_bias and target.has_own_operators and self._has_whole_vectors(block):
            standard |= bool(block.group)
            standard |= extent.tokens.dim != extent.keys.dim or extent.shares_keys
            standard |= block.sink is not None
        if (floor := target.lowest_bias) is not None:
            bias = masking.within_range(builder, block, bias, mask, floor, keep_infinity=guard)
        if standard and (floor is None or block.dtype != ir.DataType.FLOAT):
            bias = masking.above_the_lowest(builder, block, bias, mask)
        is_plain = mask and mask.hidden == {-math.inf} and block.dtype == ir.DataType.FLOAT
        stand_in = (floor or ABSORBING) if is_plain else None
        return standard, masking.as_bias(builder, block, bias, guard, stand_in)

    def _multi_head_attention(
        self, builder: Builder, block: Block, inputs: list[ir.Value], masks: Masking
    ) -> Sequence[ir.Value]:
        query, bias, heads = inputs[0], masks.bias, count(block.kv_heads)
        if block.group:
            query, bias = groups.as_queries(builder, block, query, bias)
        if bias is not None and not self._target.has(since.SHARED_BIAS):
            bias = groups.for_heads(builder, bias, heads)
        result, *cache = builder.node(
            "com.microsoft.MultiHeadAttention",
            _trimmed([query, *inputs[1:3], None, masks.key_mask, bias, *inputs[3:]]),
            outputs=3 if block.cache else 1,
            num_heads=heads,
            scale=block.scale,
            unidirectional=int(masks.causal),
            # The default, -10,000, lets padding through when scores are large.
            mask_filter_value=lowest(block.dtype),
        )
        if block.group:
            result = groups.as_heads(builder, block, result, builder.size(inputs[0], 1))
        return result, *cache

    def _has_whole_vectors(self, block: Block) -> bool:
        sizes = count(block.channels), count(block.value_channels)
        return all((size or 1) % self._target.head_alignment == 0 for size in sizes)


def _has_two_sizes(block: Block) -> bool:
    return count(block.channels) != count(block.value_channels)


def _sources(block: Block) -> list[ir.Value]:
    parts = (block.cache.key, block.cache.value) if block.cache else ()
    factors = (factor.operand.value for factor in block.query_factors if factor.operand)
    return [
        block.query.value,
        *factors,
        *(view.value for part in parts for view in (part.past, part.new)),
    ]


def _feeds(
    presents: Sequence[ir.Value], inputs: Sequence[ir.Value | None], position: Mapping[ir.Node, int]
) -> bool:
    """Whether an input of the fused operator depends on a cache that it would itself produce."""
    first = min(position.get(node, 0) for value in presents if (node := value.producer()))
    pending, seen = list(inputs), set()
    while pending:
        value = pending.pop()
        if value in presents:
            return True
        node = value.producer() if value is not None else None
        if node is not None and node not in seen and position.get(node, first) >= first:
            seen.add(node)
            inner = (n for _, graph in nodes.subgraphs(node) for n in graph.all_nodes())
            pending += [each for reader in (node, *inner) for each in reader.inputs]
    return False


def _inputs(builder: Builder, block: Block, standard: bool) -> tuple[list[ir.Value], Layout]:
    """Query, key, value and any past key and value; and the layout of the result."""
    batch, heads, kv_heads = block.batch, block.heads, block.kv_heads
    channels = block.channels, block.value_channels
    query: Layout = (batch, block.tokens, heads + block.channels)
    result: Layout = (batch, block.tokens, heads + block.value_channels)
    rest: list[tuple[View, Layout]]
    if (cache := block.cache) is not None:
        parts = list(zip((cache.key, cache.value), channels, strict=True))
        rest = [(part.new, (batch, cache.new_tokens, kv_heads + own)) for part, own in parts]
        rest += [(part.past, (batch, kv_heads, cache.past_tokens, own)) for part, own in parts]
    else:
        pairs = zip((block.key, block.value), channels, strict=True)
        if block.heads_first:
            rest = [(view, (batch, kv_heads, block.keys, own)) for view, own in pairs]
        else:
            rest = [(view, (batch, block.keys, kv_heads + own)) for view, own in pairs]
        if block.heads_first and standard:  # it wants all three in one rank
            query, result = ((batch, heads, block.tokens, own) for own in channels)
    scaled = builder.spread(block.query, query)
    for factor in block.query_factors:
        assert factor.operand is not None
        tensor = builder.cast(place(builder, factor.operand, query), block.dtype)
        scaled = builder.op("Mul" if factor.number > 0 else "Div", scaled, tensor)
    return [scaled, *(builder.spread(view, axes) for view, axes in rest)], result


def _standard_attention(
    builder: Builder, block: Block, inputs: list[ir.Value], masks: Masking
) -> Sequence[ir.Value]:
    opset.raise_to(builder.facts)
    is_flat = block.cache is not None or not block.heads_first
    return builder.node(
        "Attention",
        _trimmed([*inputs[:3], masks.bias, *inputs[3:]]),
        outputs=3 if block.cache else 1,
        q_num_heads=count(block.heads) if is_flat else None,
        kv_num_heads=count(block.kv_heads) if is_flat else None,
        scale=block.scale,
        softcap=block.softcap,
        is_causal=int(masks.causal),
    )


def _trimmed(inputs: list[ir.Value | None]) -> list[ir.Value | None]:
    while inputs[-1] is None:
        inputs.pop()
    return inputs
