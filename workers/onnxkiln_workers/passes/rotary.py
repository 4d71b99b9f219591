"""Fuse rotary position embeddings.

    before                                     after
    x * cos + Concat(-x[half:], x[:half]) * sin    RotaryEmbedding(x, cos[:half], sin[:half])

No spelling is matched. For each channel, the result's formula must be that of a rotation of a
pair of x's channels, by an angle that both share; channels past the rotated ones must be x's own.
That covers halves, interleaved pairs and partial rotation, however they were sliced and joined.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import layout, nodes
from onnxkiln_workers.passes.analysis.elements import Apply, Elements, Leaf, Number, Term
from onnxkiln_workers.passes.analysis.facts import Facts, facts_of
from onnxkiln_workers.passes.analysis.layout import View
from onnxkiln_workers.passes.editing import opset
from onnxkiln_workers.passes.editing.builder import Builder, Size, UnreadableSize, editing
from onnxkiln_workers.passes.options import Outcome, PassOptions

# The operators that may stand between x and a product, or between a sum and the result.
_JOINS = nodes.RESHAPES | {"Cast", "Concat", "Identity"}
_PICKS = _JOINS | {"Gather", "Mul", "Neg", "Slice", "Split"}
_RANK = 4  # (batch, heads, tokens, channels), or with heads and tokens swapped


@dataclass(frozen=True)
class Rotation:
    source: ir.Value
    cos: ir.Value
    sin: ir.Value
    result: ir.Value
    heads_axis: int
    width: int  # how many channels are rotated
    interleaved: bool


def fuse_rotary_embeddings(model: ir.Model, options: PassOptions) -> Outcome:
    outcome = Outcome()
    if not any(_products(node) for node in model.graph.all_nodes()):
        return outcome
    facts = facts_of(model).assuming_equal_dims()
    is_modern = not opset.obstacle(facts, options.target)
    if not is_modern and not options.target.takes_older_forms:
        return outcome
    recogniser = _Recogniser(facts)
    with editing(facts) as builders:
        for builder in builders:
            for add in builder.find("Add"):
                if (rotation := recogniser.recognise(add)) is None:
                    continue
                try:
                    _lower(builder, rotation, is_modern)
                except UnreadableSize:
                    continue
                outcome.changes["rotary embeddings fused"] += 1
    return outcome


def _products(node: ir.Node) -> list[ir.Node]:
    if nodes.kind(node) != "Add":
        return []
    found = [times for value in node.inputs if (times := nodes.made_by(value, "Mul"))]
    return found if len(found) == 2 else []


class _Recogniser:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._is_paired = cache(self._repeats_in_pairs)  # every layer shares the tables

    def recognise(self, add: ir.Node) -> Rotation | None:
        if not (products := _products(add)):
            return None
        for first, second in product(*map(nodes.either_order, products)):
            ours, theirs = ([*_picked_from(self._facts, each[0])] for each in (first, second))
            shared = [value for value in ours if value in theirs]
            # The widest match first: it takes in the channels that are only passed on.
            for result, source in product([*_joined_into(add.outputs[0])][::-1], shared):
                for cos, sin in ((first[1], second[1]), (second[1], first[1])):
                    if rotation := self._prove(source, cos, sin, result):
                        return rotation
        return None

    def _prove(
        self, source: ir.Value, cos: ir.Value, sin: ir.Value, result: ir.Value
    ) -> Rotation | None:
        facts = self._facts
        shape, table = facts.shape(result), facts.shape(cos)
        if not shape or not table or shape != facts.shape(source) or table != facts.shape(sin):
            return None
        if facts.dtype(source) not in nodes.FLOATS:
            return None
        spread = (1,) * (_RANK - len(table)) + table
        channels, columns = shape[-1], table[-1]
        if len(shape) != _RANK or not isinstance(channels, int) or not isinstance(columns, int):
            return None
        heads = [axis for axis in (1, 2) if spread[axis] == 1 and isinstance(shape[axis], int)]
        if not heads or channels % 2:
            return None
        elements = Elements(facts, stop={source, cos, sin})
        place = tuple(elements.index(str(axis), size) for axis, size in enumerate(shape[:-1]))

        def term(channel: int, column: int, of: ir.Value) -> frozenset[Term | None]:
            entry = elements.broadcast(of, (*place, column), (*shape[:-1], columns))
            return frozenset({Leaf(source, (*place, channel)), entry})

        def holds(channel: int, width: int, interleaved: bool) -> bool:
            found = elements.at(result, (*place, channel))
            if channel >= width:
                return found == Leaf(source, (*place, channel))
            pair, partner = _pair(channel, width, interleaved)
            column = channel if columns == width else pair
            sign = -1 if channel < partner else 1
            wanted = {term(channel, column, cos): 1, term(partner, column, sin): sign}
            return _sum_of_products(found) == wanted

        for width, interleaved in product((columns, 2 * columns), (False, True)):
            if width % 2 or width > channels:
                continue
            if all(holds(channel, width, interleaved) for channel in range(channels)) and (
                columns < width or all(self._is_paired(t, interleaved) for t in (cos, sin))
            ):
                return Rotation(source, cos, sin, result, heads[0], width, interleaved)
        return None

    def _repeats_in_pairs(self, table: ir.Value, interleaved: bool) -> bool:
        *shape, width = self._facts.shape(table) or (0,)
        assert isinstance(width, int)
        elements = Elements(self._facts)
        place = tuple(elements.index(str(axis), size) for axis, size in enumerate(shape))
        columns = [elements.at(table, (*place, column)) for column in range(width)]
        return all(columns[c] == columns[_pair(c, width, interleaved)[1]] for c in range(width))


def _pair(channel: int, width: int, interleaved: bool) -> tuple[int, int]:
    """The number of the channel's pair, and the other channel in it."""
    if interleaved:
        return channel // 2, channel ^ 1
    return channel % (width // 2), (channel + width // 2) % width


def _sum_of_products(term: Term) -> dict[frozenset[Term | None], int]:
    """`a * b - c * d` as {{a, b}: 1, {c, d}: -1}."""
    match term:
        case Apply("Neg", (inner,)) | Apply("Mul", (inner, Number(-1)) | (Number(-1), inner)):
            return {factors: -sign for factors, sign in _sum_of_products(inner).items()}
        case Apply("Add" | "Sub" as kind, (left, right)):
            total = _sum_of_products(left)
            for factors, sign in _sum_of_products(right).items():
                total[factors] = total.get(factors, 0) + (sign if kind == "Add" else -sign)
            return total
        case Apply("Mul", (left, right)):
            match [*_sum_of_products(left).items()], [*_sum_of_products(right).items()]:
                case [(first, a)], [(second, b)] if not first & second:
                    return {first | second: a * b}
    return {frozenset({term}): 1}


def _picked_from(facts: Facts, value: ir.Value) -> Iterator[ir.Value]:
    yield value
    while (node := nodes.made_by(value, *_PICKS)) is not None:
        sources = [each for each in nodes.operands(node) if facts.of(each).tensor is None]
        if not sources or (nodes.kind(node) == "Mul" and -1 not in map(facts.scalar, node.inputs)):
            return
        yield (value := sources[0])


def _joined_into(value: ir.Value) -> Iterator[ir.Value]:
    yield value
    while (node := nodes.only_reader(value)) is not None and nodes.kind(node) in _JOINS:
        yield (value := node.outputs[0])


def _lower(builder: Builder, rotation: Rotation, is_modern: bool) -> None:
    """Rotate on (batch, tokens, hidden), the layout that projections give and attention takes."""
    facts = builder.facts
    shape = facts.shape(rotation.source) or ()
    axes = layout.fresh(shape)
    heads, tokens = axes[rotation.heads_axis], axes[3 - rotation.heads_axis]
    flat = (axes[0], tokens, heads + axes[3])
    inputs = [
        builder.arrange(layout.earliest(facts, View(rotation.source, axes)), flat),
        *(_half_table(builder, rotation, table) for table in (rotation.cos, rotation.sin)),
    ]
    # The operator does not broadcast.
    sizes = [builder.broadcast_size(*(builder.size(v, axis) for v in inputs)) for axis in (0, 1)]
    x, *tables = (builder.expand(each, [*sizes, None]) for each in inputs)
    if is_modern:
        opset.raise_to(facts)
    rotated = builder.op(
        "RotaryEmbedding" if is_modern else "com.microsoft.RotaryEmbedding",
        x,
        *(tables if is_modern else _by_position(builder, rotation, tables, sizes)),
        num_heads=layout.size(heads),
        interleaved=int(rotation.interleaved),
        rotary_embedding_dim=rotation.width,
    )
    builder.replace(rotation.result, builder.arrange(View(rotated, flat), axes))


def _by_position(
    builder: Builder, rotation: Rotation, tables: list[ir.Value], sizes: list[Size]
) -> list[ir.Value]:
    """onnxruntime's own operator looks its angles up. Each token gets a row of its own."""
    grid = builder.op("Concat", *(size.value for size in sizes), axis=0)
    zero, one = (builder.constant(number, ir.DataType.INT64) for number in (0, 1))
    places = builder.op("Range", zero, builder.op("ReduceProd", grid, keepdims=0), one)
    rows = (builder.op("Reshape", each, builder.ints(-1, rotation.width // 2)) for each in tables)
    return [builder.op("Reshape", places, grid), *rows]


def _half_table(builder: Builder, rotation: Rotation, table: ir.Value) -> ir.Value:
    """One angle per pair, as (rows, tokens, pairs)."""
    if (builder.facts.shape(table) or ())[-1] == rotation.width:
        end, step = (rotation.width, 2) if rotation.interleaved else (rotation.width // 2, 1)
        table = builder.slice(table, -1, 0, end, step)
    own = builder.facts.shape(table) or ()
    kept = list((1,) * (_RANK - len(own)) + own)
    del kept[rotation.heads_axis]
    return builder.reshape(table, own, tuple(kept))
