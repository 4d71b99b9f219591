"""Attention on packed tokens. Each feed takes the quickest of three ways that is right for it.

    the mask                        attention
    has no padding                  once, on the packed tokens as they lie
    pads enough, on the right       in a Loop, on each row's own tokens
    any other                       once, on tokens that are spread out and then packed again

The first two hold no padded key, so they need no mask. A bias that says more, such as a window or
relative positions, is cut to the row. They also leave out the bias of the keys' projection: it adds
one number to all of a query's scores, which the Softmax ignores.
"""

from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.passes.editing.node_builder import NodeBuilder
from onnxkiln_workers.passes.tokens.packing import PackedTokens, is_zero

OLDEST_OPSET = 13  # in which a Loop carries a sequence
# What a turn of the Loop costs, about 25 microseconds, in scores times the queries' width.
_TURN_COST = 400_000
# A narrower score is no cheaper. With this, a right-padded parity case takes the Loop at any width.
_LEAST_WIDTH = 128
_FLOAT, _INT64, _BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL


def attend(tokens: PackedTokens, attention: ir.Node, only_pads: bool) -> ir.Value:
    """The packed result of a block whose query, key and value are packed.

    `only_pads` says that its mask does nothing but hide padding.
    """
    builder, entries = tokens.builder, tokens.entries
    query, _, value, *_ = nodes.operands(attention)
    key, key_bias = _key_and_bias(builder.facts, attention)
    widths = [tokens.per_token(each)[0] for each in (query, key, value, attention.outputs[0])]
    zero, one = (builder.constant(number, _FLOAT) for number in (0, 1))
    counts = builder.reduce_last_axis("ReduceL1", entries)
    lengths = builder.cast(builder.op("Max", counts, one), _INT64)
    on_the_right = builder.cast(builder.op("Less", tokens.positions, lengths), _FLOAT)
    longest = builder.cast(tokens.length, _FLOAT)
    spared = builder.op("Sub", *(builder.op("Mul", each, each) for each in (longest, counts)))
    cost = builder.constant(_TURN_COST / max(widths[0], _LEAST_WIDTH), _FLOAT)
    gain = builder.op("ReduceSum", builder.op("Sub", spared, cost), keepdims=0)
    is_right_padded = is_zero(builder, builder.op("Sub", entries, on_the_right))
    by_row = builder.op("And", is_right_padded, builder.op("Greater", gain, zero))

    at = nodes.ATTENTION[nodes.kind(attention)]
    bias = None if only_pads else nodes.operand(attention, at.bias)
    block = _Block(tokens, attention, (query, key, value), widths, key_bias, bias)

    def with_padding(inner: NodeBuilder) -> ir.Value:
        rows = inner.subgraph(partial(block.row_by_row, lengths))
        spread = inner.subgraph(block.spread_out)
        return inner.op("If", by_row, then_branch=rows, else_branch=spread)

    result = builder.op(
        "If",
        is_zero(builder, builder.op("Sub", entries, one)),
        then_branch=builder.subgraph(block.as_it_lies),
        else_branch=builder.subgraph(with_padding),
    )
    # A branch that ended in this Reshape would copy its result.
    return builder.op("Reshape", result, builder.ints(1, -1, widths[-1]))


def _key_and_bias(facts: Facts, attention: ir.Node) -> tuple[ir.Value, ir.Value | None]:
    """The key, apart from a summand that the Softmax ignores."""
    whole = nodes.operands(attention)[1]
    if (add := nodes.made_by(whole, "Add")) and not nodes.attribute(attention, "softcap"):
        for key, bias in nodes.either_order(add):
            if facts.rank(bias) == 1 and facts.shape(key) == facts.shape(whole):
                return key, bias
    return whole, None


@dataclass(frozen=True)
class _Block:
    tokens: PackedTokens
    node: ir.Node
    packed: tuple[ir.Value, ...]  # the query, the key and the value
    widths: list[int]  # theirs, and the result's
    key_bias: ir.Value | None
    bias: ir.Value | None  # that real tokens need

    def as_it_lies(self, inner: NodeBuilder) -> ir.Value:
        outer = self.tokens.builder
        length = outer.op("Gather", self.tokens.grid, outer.ints(1))

        def in_rows(value: ir.Value, width: int) -> ir.Value:
            shape = outer.op("Concat", outer.ints(-1), length, outer.ints(width, 1), axis=0)
            # A session takes a width that it cannot see for 0, in the result of `Attention`.
            return inner.op("Reshape", inner.op("Reshape", value, shape), inner.ints(0, 0, width))

        return self._unmasked(inner, list(map(in_rows, self.packed, self.widths)), self.bias)

    def spread_out(self, inner: NodeBuilder) -> ir.Value:
        def pick(value: ir.Value, width: int, indices: ir.Value) -> ir.Value:
            return inner.op("Gather", inner.op("Reshape", value, inner.ints(-1, width)), indices)

        query, key, value = self.packed
        # In a row of padding under a mild mask, the scores' size decides how they are rounded.
        key = key if self.key_bias is None else inner.op("Add", key, self.key_bias)
        parts = map(partial(pick, indices=self.tokens.places), (query, key, value), self.widths)
        result = self._attend(inner, [*parts, *self.node.inputs[3:]])
        return pick(result, self.widths[-1], self.tokens.indices)

    def row_by_row(self, lengths: ir.Value, inner: NodeBuilder) -> ir.Value:
        counts = inner.op("Reshape", lengths, inner.ints(-1))
        ends = inner.op("CumSum", counts, inner.constant(0, _INT64))
        starts = inner.op("Sub", ends, counts)

        def turn(body: NodeBuilder) -> ir.Value:
            row, goes_on = (body.add_input(ir.TensorType(each), []) for each in (_INT64, _BOOL))
            so_far = body.add_input(ir.SequenceType(ir.TensorType(_FLOAT)))
            body.graph.outputs.append(still := body.op("Identity", goes_on))
            still.type, still.shape = goes_on.type, goes_on.shape
            span = (body.op("Gather", each, row) for each in (starts, ends))
            own = body.op("Range", *span, body.constant(1, _INT64))
            parts = [body.op("Gather", each, own, axis=1) for each in self.packed]
            result = self._unmasked(body, parts, self._bias_of(body, row, lengths))
            longer = body.op("SequenceInsert", so_far, result)
            longer.type = so_far.type
            return longer

        count, empty = inner.op("Size", ends), inner.op("SequenceEmpty")
        results = inner.op("Loop", count, None, empty, body=inner.subgraph(turn))
        return inner.op("ConcatFromSequence", results, axis=1)

    def _bias_of(self, body: NodeBuilder, row: ir.Value, lengths: ir.Value) -> ir.Value | None:
        if self.bias is None:
            return None
        first, length = body.op("Reshape", row, body.ints(1)), body.op("Gather", lengths, row)
        starts = body.op("Concat", first, body.ints(0, 0), axis=0)
        ends = body.op("Concat", body.op("Add", first, body.ints(1)), length, length, axis=0)
        return body.op("Slice", self.bias, starts, ends, body.ints(0, 2, 3))

    def _unmasked(
        self, inner: NodeBuilder, parts: list[ir.Value], bias: ir.Value | None
    ) -> ir.Value:
        at = nodes.ATTENTION[nodes.kind(self.node)]
        # MultiHeadAttention may add biases of its own to the three, ahead of its masks.
        inputs = [*parts, *self.node.inputs[3 : at.key_mask or at.bias]]
        return self._attend(inner, [*inputs, *[None] * (at.bias - len(inputs)), bias])

    def _attend(self, inner: NodeBuilder, inputs: list[ir.Value | None]) -> ir.Value:
        while inputs[-1] is None:
            inputs.pop()
        return inner.op(nodes.kind(self.node), *inputs, **self.node.attributes)
