"""One element of a tensor, at a symbolic index, as a formula.

Asking for element (b, 0, i, j) of a mask gives, say, `Where(j <= past + i, 0, -inf)`. What is
shown of that formula holds at every length, which no probe with sample inputs can show.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import dims, nodes, shape_rules, size_rules, slicing
from onnxkiln_workers.passes.analysis.dims import Dim, Poly, Shape
from onnxkiln_workers.passes.analysis.facts import Facts

# Masks and rotary tables are a few dozen nodes deep; beyond that lies the model itself.
MAX_DEPTH = 80
# A stored mask has few diagonals at which its value changes: one if causal, two with a window.
MAX_BANDS = 4
# The operators of a formula that can be computed for given entries.
FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Cast": np.asarray,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Sub": np.subtract,
    "Where": np.where,
}


@dataclass(frozen=True)
class Number:
    value: float
    dtype: ir.DataType


@dataclass(frozen=True)
class Leaf:
    """An element of which nothing more is known."""

    value: ir.Value
    index: Shape


@dataclass(frozen=True)
class Stored:
    """An element of a constant; equal contents at equal indices are equal."""

    contents: bytes
    index: Shape


@dataclass(frozen=True)
class Apply:
    kind: str
    args: tuple[Term, ...]
    dtype: ir.DataType | None = None
    attributes: object = None


Term = Dim | Number | Leaf | Stored | Apply


class Elements:
    def __init__(self, facts: Facts, stop: Collection[ir.Value] = ()) -> None:
        self._facts = facts
        self._stop = stop
        self._last: dict[str, Dim] = {}
        # Positions on an axis that may be broadcast: each is another position, or 0 if this is 1.
        self.unless_one: dict[Dim, tuple[Dim, Dim]] = {}
        self._looked_up: dict[Term, Dim] = {}
        self._memo: dict[tuple[ir.Value, Shape], Term] = {}
        self._depth = 0

    def index(self, name: str, extent: Dim) -> Dim:
        """A symbol that takes every value in `range(extent)`."""
        if extent == 1:
            return 0
        self._last[f"#{name}"] = extent - 1
        return dims.symbol(f"#{name}")

    def below(self, position: Dim, limit: Dim) -> bool:
        """Whether `position < limit` for every value of the index symbols."""
        highest = sum(
            dims.substitute(part, self._last if count > 0 else dict.fromkeys(self._last, 0))
            for monomial, count in dims.terms(position - limit)
            for part in [count * dims.product(map(dims.symbol, monomial))]
        )
        return dims.never_negative(-highest - 1)

    def at(self, value: ir.Value, index: Shape) -> Term:
        if (value, index) not in self._memo:
            found = None
            if value not in self._stop and self._depth < MAX_DEPTH:
                self._depth += 1
                found = self._derive(value, index)
                self._depth -= 1
            self._memo[value, index] = Leaf(value, index) if found is None else found
        return self._memo[value, index]

    def broadcast(self, value: ir.Value, index: Shape, shape: Shape) -> Term | None:
        """The element of `value` that broadcasting puts at `index` of a tensor of this shape."""
        own = self._facts.shape(value)
        if own is None or len(own) > len(shape):
            return None
        axes = list(zip(own, shape[len(shape) - len(own) :], strict=True))
        if any(isinstance(size, int) and size not in (1, full) for size, full in axes):
            return None
        positions = zip(axes, index[len(index) - len(own) :], strict=True)
        return self.at(
            value, tuple(i if n == full else self._within(i, n) for (n, full), i in positions)
        )

    def overwrites_all(self, scatter: ir.Node) -> bool:
        """Whether a ScatterND writes every element in its own place, as `x[..., :n] = y` may."""
        data, indices, _ = nodes.operands(scatter)
        shape = self._facts.shape(data)
        if not shape or self._facts.shape(indices) != (*shape, len(shape)):
            return False
        if nodes.attribute(scatter, "reduction", "none") != "none":
            return False
        anywhere = tuple(self.index(f"{id(scatter)} {axis}", n) for axis, n in enumerate(shape))
        return all(self.at(indices, (*anywhere, k)) == i for k, i in enumerate(anywhere))

    def _within(self, position: Dim, size: Dim) -> Dim:
        """The position on an axis that is either 1 or as long as the position's own."""
        if size == 1 or position == 0:
            return 0
        position = self.unless_one.get(position, (position,))[0]
        found = self.index(f"({position} within {size})", size)
        self.unless_one[found] = position, size
        return found

    def _derive(self, value: ir.Value, index: Shape) -> Term | None:
        facts, node = self._facts, value.producer()
        if (array := facts.array(value)) is not None:
            return _stored(array, index)
        sizes, shape = facts.sizes(value), facts.shape(value)
        if sizes is not None and len(sizes) == 1 and facts.dtype(value) in nodes.INTEGERS:
            return sizes[0] if not dims.is_data(sizes[0]) else None
        if node is None or shape is None or not node.inputs:
            return None
        kind, inputs = nodes.kind(node), nodes.operands(node)
        source = facts.shape(inputs[0])
        if facts.passes_through(node):
            return self.at(inputs[0], index)
        if kind in nodes.UNARY or kind in nodes.BROADCASTING:
            args = [self.broadcast(each, index, shape) for each in inputs]
            known = tuple(arg for arg in args if arg is not None)
            return _apply(node, known, facts.dtype(value)) if len(known) == len(args) else None
        is_spread = source and all(n in (1, full) for n, full in zip(source, shape, strict=False))
        if kind == "Expand" or (kind == "Tile" and is_spread):
            return self.broadcast(inputs[0], index, shape)
        if kind == "ConstantOfShape":
            return _stored(nodes.fill(node), ())
        if kind == "Range":
            match [facts.sizes(v) or shape_rules.size_behind_cast(facts, v) for v in inputs]:
                case [(start,), _, (step,)] if facts.dtype(value) in nodes.INTEGERS:
                    return start + step * index[0]
            return None
        if source is None:
            return None
        if kind in nodes.RESHAPES:
            # Only the first shape in a row of these matters; a flat one between would lose axes.
            while earlier := nodes.made_by(inputs[0], *nodes.RESHAPES):
                if inputs[0] in self._stop or facts.shape(earlier.inputs[0]) is None:
                    break
                inputs = nodes.operands(earlier)
            moved = self._reshaped(index, shape, facts.shape(inputs[0]) or ())
            return None if moved is None else self.at(inputs[0], moved)
        if kind == "Concat":
            return self._concat(node, index)
        if kind == "Trilu":
            return self._trilu(node, index)
        if kind == "ScatterND":
            return self.at(inputs[2], index) if self.overwrites_all(node) else None
        moved = self._source_index(node, value, index, source)
        return None if moved is None else self.at(inputs[0], moved)

    def _source_index(
        self, node: ir.Node, value: ir.Value, index: Shape, source: Shape
    ) -> Shape | None:
        """Where in its first input a node that only selects or moves elements finds this one."""
        facts, kind = self._facts, nodes.kind(node)
        if kind == "Transpose":
            perm = nodes.permutation(node, len(index))
            return tuple(index[perm.index(axis)] for axis in range(len(index)))
        if kind == "Slice" and (spans := slicing.spans(facts, node)) is not None:
            moved = list(index)
            for axis, span in spans.items():
                if span.start is None:
                    return None
                moved[axis] = span.start + span.step * index[axis]
            return tuple(moved)
        if kind == "Tile":
            axes = zip(index, source, facts.shape(value) or (), strict=True)
            within = tuple(i if n == full else dims.divide(i, n)[1] for i, n, full in axes)
            is_inside = all(map(dims.never_negative, within)) and all(
                map(self.below, within, source)
            )
            return within if is_inside else None
        axis = nodes.attribute(node, "axis", 0) % max(len(source), 1)
        if kind == "Split":
            earlier = [facts.shape(part) for part in node.outputs[: node.outputs.index(value)]]
            offset = sum(shape[axis] for shape in earlier if shape)
            return _with(index, axis, index[axis] + offset) if all(earlier) else None
        indices = nodes.operand(node, 1)
        if indices is None or (picks := facts.shape(indices)) is None:
            return None
        if kind == "Gather":
            end = axis + len(picks)
            position = self._position(self.at(indices, index[axis:end]), source[axis])
            return (*index[:axis], position, *index[end:])
        if kind == "GatherElements":
            return _with(index, axis, self._position(self.at(indices, index), source[axis]))
        is_plain = kind == "GatherND" and not nodes.attribute(node, "batch_dims")
        if is_plain and isinstance(picks[-1], int):
            row, rest = index[: len(picks) - 1], index[len(picks) - 1 :]
            found = [self.at(indices, (*row, k)) for k in range(picks[-1])]
            return (*map(self._position, found, source), *rest)
        return None

    def _position(self, picked: Term, size: Dim) -> Dim:
        """A looked-up index as a position; one that is data gets a symbol of its own."""
        if isinstance(picked, int):
            return picked + size if picked < 0 else picked
        if isinstance(picked, Poly) and dims.never_negative(picked):
            return picked
        key = Apply("position", (picked, size))
        if key not in self._looked_up:
            self._looked_up[key] = self.index(f"looked up {len(self._looked_up)}", size)
        return self._looked_up[key]

    def _reshaped(self, index: Shape, shape: Shape, source: Shape) -> Shape | None:
        if [size for size in shape if size != 1] == [size for size in source if size != 1]:
            real = iter(i for i, size in zip(index, shape, strict=True) if size != 1)
            return tuple(0 if size == 1 else next(real) for size in source)
        if shape[:1] == source[:1]:
            rest = self._reshaped(index[1:], shape[1:], source[1:])
            return None if rest is None else (index[0], *rest)
        flat: Dim = 0
        for position, size in zip(index, shape, strict=True):
            flat = flat * size + position
        result: list[Dim] = []
        for size in reversed(source[1:]):
            flat, position = dims.divide(flat, size)
            if not dims.never_negative(position) or not self.below(position, size):
                return None
            result.append(position)
        return (flat, *reversed(result))

    def _concat(self, node: ir.Node, index: Shape) -> Term | None:
        parts, axis = nodes.operands(node), nodes.attribute(node, "axis") % len(index)
        lengths = [shape[axis] for part in parts if (shape := self._facts.shape(part))]
        if len(lengths) < len(parts):
            return None
        position, result = index[axis], None
        for part, length, end in reversed([*zip(parts, lengths, accumulate(lengths), strict=True)]):
            if self.below(position, end - length) or dims.never_negative(position - end):
                continue
            here = self.at(part, _with(index, axis, position - end + length))
            inside = Apply("Less", (position, end), ir.DataType.BOOL)
            result = here if result is None else Apply("Where", (inside, here, result))
        return result

    def _trilu(self, node: ir.Node, index: Shape) -> Term | None:
        source, dtype = nodes.operands(node)[0], self._facts.dtype(node.outputs[0])
        offset = self._facts.argument(node, "k", 1)
        if offset is None or dtype is None:
            return None
        kind = "GreaterOrEqual" if nodes.attribute(node, "upper", 1) else "LessOrEqual"
        kept = Apply(kind, (index[-1] - index[-2], sum(offset)), ir.DataType.BOOL)
        return Apply("Where", (kept, self.at(source, index), Number(0, dtype)))


def _with(index: Shape, axis: int, position: Dim) -> Shape:
    return (*index[:axis], position, *index[axis + 1 :])


def _apply(node: ir.Node, args: tuple[Term, ...], dtype: ir.DataType | None) -> Term:
    match args:
        case (int() | Poly() as a, int() | Poly() as b) if node.op_type in nodes.COMPARISONS:
            if (always := size_rules.compare(node.op_type, a, b)) is not None:
                return Number(always, ir.DataType.BOOL)
    if dtype in nodes.INTEGERS:
        match node.op_type, args:
            case "Add", (int() | Poly() as a, int() | Poly() as b):
                return a + b
            case "Sub", (int() | Poly() as a, int() | Poly() as b):
                return a - b
            case "Mul", (int() | Poly() as a, int() | Poly() as b):
                return a * b
            case "Neg", (int() | Poly() as a,):
                return -a
            case "Cast", (Poly() as a,):
                return a
    return Apply(node.op_type, args, dtype, nodes.signature(node) if node.attributes else None)


def _stored(array: np.ndarray, index: Shape) -> Term | None:
    if any(isinstance(i, int) and not 0 <= i < n for i, n in zip(index, array.shape, strict=True)):
        return None
    dtype = ir.DataType.from_numpy(array.dtype)
    part = np.asarray(array[tuple(i if isinstance(i, int) else slice(None) for i in index)])
    free: Shape = tuple(i for i in index if not isinstance(i, int))
    if part.size == 0:
        return None
    for axis in reversed(range(part.ndim)):
        if (part == (first := part.take([0], axis))).all():
            part, free = first.squeeze(axis), free[:axis] + free[axis + 1 :]

    def number(element: np.ndarray) -> Term:
        return int(element) if dtype in nodes.INTEGERS else Number(float(element), dtype)

    if part.ndim == 0:
        return number(part)
    if part.ndim == 1 and dtype in nodes.INTEGERS and len(set(np.diff(part))) == 1:
        return int(part[0]) + int(part[1] - part[0]) * free[0]
    if part.ndim == 2 and (part[1:, 1:] == part[:-1, :-1]).all():
        diagonals = np.concatenate([part[:0:-1, 0], part[0]])
        changes = np.flatnonzero(diagonals[1:] != diagonals[:-1])
        if len(changes) <= MAX_BANDS:
            result = number(diagonals[-1])
            for change in reversed(changes):
                last = int(change) - (len(part) - 1)
                inside = Apply("LessOrEqual", (free[1] - free[0], last), ir.DataType.BOOL)
                result = Apply("Where", (inside, number(diagonals[change]), result))
            return result
    return Stored(repr(part.shape).encode() + part.tobytes(), free)
