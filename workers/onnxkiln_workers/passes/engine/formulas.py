"""What a mask or a rotary table comes to in a row without padding, at every length.

There the mask is all ones, and token i has the position `past + i`. A bias is then a formula of
comparisons between positions, which has finitely many cases; a table is one of the position alone.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import dims, nodes
from onnxkiln_workers.passes.analysis.dims import Dim, Poly, Shape
from onnxkiln_workers.passes.analysis.elements import FUNCTIONS, Apply, Elements, Number, Term
from onnxkiln_workers.passes.engine.decoder import CallFacts

NO_WINDOW = -1
# Against a bias this low, no score of a working model leaks. -10,000 can.
_HIDES = -1e9
# More kinds of comparison than this are no plain mask, and the cases multiply.
_MAX_FORMS = 4
# 64 MiB. A context of millions of tokens would make tables that outweigh a model.
_MAX_TABLE = 2**24
_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {**FUNCTIONS, "Cos": np.cos, "Sin": np.sin}


class Unproven(Exception):
    """It is no such formula, or cannot be shown to be one."""


def window_of(facts: CallFacts, bias: ir.Value | None, is_causal: bool) -> int:
    """How many keys a query sees, its own being the last, if it sees them all alike."""
    distance, values = _by_distance(facts, bias)
    sees, hidden = (values, ~values) if values.dtype == bool else (values == 0, values <= _HIDES)
    if is_causal:
        sees, hidden = sees & (distance >= 0), hidden | (distance < 0)
    too_far = distance[hidden & (distance > 0)]
    wanted = (distance >= 0) & (distance < too_far.min(initial=distance.max() + 1))
    if not (sees == wanted).all() or not (hidden == ~wanted).all():
        raise Unproven
    return int(too_far.min()) if too_far.size else NO_WINDOW


def sinks_of(facts: CallFacts, bias: ir.Value | None, heads: int) -> np.ndarray:
    """Each head's bias in a column past the last key."""
    elements, scores = _Unpadded(facts), (facts.rows, heads, facts.tokens, facts.keys + 1)
    row, query = elements.index("b", facts.rows), elements.index("i", facts.tokens)
    places = ((row, head, query, facts.keys) for head in range(heads))
    terms = (elements.broadcast(bias, place, scores) if bias else None for place in places)
    return np.array([_evaluate(term, _unproven, _unproven) for term in terms], np.float32)


def is_all(facts: CallFacts, value: ir.Value, number: int) -> bool:
    elements = _Unpadded(facts)
    if (shape := facts.shape(value)) is None:
        return False
    anywhere = tuple(elements.index(str(axis), size) for axis, size in enumerate(shape))
    try:
        return bool(_evaluate(elements.at(value, anywhere), _unproven, _unproven) == number)
    except Unproven:
        return False


def table_of(facts: CallFacts, value: ir.Value) -> np.ndarray:
    """A tensor of (rows, tokens, columns) as one of (positions, columns), for the whole context."""
    elements, shape = _Unpadded(facts), facts.shape(value) or ()
    if len(shape) != 3 or shape[1] != facts.tokens or not isinstance(shape[2], int):
        raise Unproven
    if facts.decoder.context * shape[2] > _MAX_TABLE:
        raise Unproven
    row, token = elements.index("b", shape[0]), elements.index("i", facts.tokens)
    positions = np.arange(facts.decoder.context)

    def position(dim: Dim) -> np.ndarray:
        offset = dim - facts.past - token
        return positions + offset if isinstance(offset, int) else _unproven(dim)

    terms = (elements.at(value, (row, token, column)) for column in range(shape[2]))
    columns = (_evaluate(term, position, position) for term in terms)
    return np.stack([np.broadcast_to(column, positions.shape) for column in columns], axis=1)


class _Unpadded(Elements):
    def __init__(self, facts: CallFacts) -> None:
        super().__init__(facts)
        self.facts = facts

    def at(self, value: ir.Value, index: Shape) -> Term:
        facts = self.facts
        if value is facts.decoder.mask:
            return 1
        if value is facts.decoder.positions:
            return facts.past + index[1]
        if node := nodes.made_by(value, "MatMul"):
            return self._outer_product(node, index) or super().at(value, index)
        if node := nodes.made_by(value, "ReduceMax"):
            return self._highest_bias(node) or super().at(value, index)
        return super().at(value, index)

    def _outer_product(self, node: ir.Node, index: Shape) -> Term | None:
        """As of frequencies and positions."""
        facts, (left, right) = self.facts, nodes.operands(node)
        shape = facts.shape(node.outputs[0]) or ()
        if min(map(facts.rank, (left, right))) < 2 or (facts.shape(left) or ())[-1] != 1:
            return None
        first = self.broadcast(left, (*index[:-1], 0), (*shape[:-1], 1))
        second = self.broadcast(right, (*index[:-2], 0, index[-1]), (*shape[:-2], 1, shape[-1]))
        if first is None or second is None:
            return None
        return Apply("Mul", (first, second), facts.dtype(left))

    def _highest_bias(self, node: ir.Node) -> Term | None:
        """Over a query's keys, where that is the bias of its own key: every query has one."""
        facts, bias = self.facts, nodes.operands(node)[0]
        dtype, shape = facts.dtype(bias), facts.shape(bias) or ()
        over_keys = facts.argument(node, "axes", 1) in ((-1,), (len(shape) - 1,))
        if dtype is None or not over_keys or shape[-1:] != (facts.keys,):
            return None
        distance, values = _by_distance(facts, bias)
        is_own = (values[distance == 0] == values.max()).all()
        return Number(float(values.max()), dtype) if is_own else None


def _by_distance(facts: CallFacts, bias: ir.Value | None) -> tuple[np.ndarray, np.ndarray]:
    """For every way in which its comparisons can turn out: how far the key lies before the query,
    and the bias. Cases that cannot occur may be among them, which only makes a proof harder."""
    elements = _Unpadded(facts)
    *_, heads, _, columns = (1, 1, 1, *(facts.shape(bias) or ()))
    scores = (facts.rows, heads, facts.tokens, facts.keys)
    index = tuple(map(elements.index, "bnij", scores))
    frame = (*scores[:3], columns) if columns == facts.keys + 1 else scores  # with sinks
    formula = 0 if bias is None else elements.broadcast(bias, index, frame)
    ahead = index[3] - index[2] - facts.past
    samples: dict[Dim, np.ndarray] = {ahead: np.zeros(1, int)}
    thresholds = {0}

    def excess(dim: Dim) -> np.ndarray:
        if elements.below(dim, 0) or elements.below(-dim, 0):
            return np.asarray(-1 if elements.below(dim, 0) else 1)
        constant = dims.constant_term(dim)
        sign = -1 if dict(dims.terms(dim)).get(("#j",), 1) < 0 else 1
        thresholds.add(-sign * constant)
        return sign * samples.setdefault(sign * (dim - constant), np.zeros(1, int)) + constant

    _evaluate(formula, _unproven, excess)  # It finds the forms that are compared, and with what.
    if len(samples) > _MAX_FORMS:
        raise Unproven
    points = sorted({threshold + step for threshold in thresholds for step in (-1, 0, 1)})
    grid = dict(zip(samples, map(np.ravel, np.meshgrid(*[points] * len(samples))), strict=True))
    ordered = [grid[a] >= grid[b] for a in grid for b in grid if dims.never_negative(a - b)]
    samples |= {form: column[np.all(ordered, axis=0)] for form, column in grid.items()}
    values = _evaluate(formula, _unproven, excess)
    return -samples[ahead], np.broadcast_to(values, samples[ahead].shape)


def _evaluate(
    formula: Term | None, size: Callable[[Dim], np.ndarray], excess: Callable[[Dim], np.ndarray]
) -> np.ndarray:
    """`size` gives the values of a position, and `excess` those of two that are compared: a - b."""
    known: dict[int, np.ndarray] = {}

    def value(term: Term | None) -> np.ndarray:
        if id(term) not in known:
            known[id(term)] = np.asarray(compute(term))
        return known[id(term)]

    def compute(term: Term | None) -> np.ndarray | int:
        match term:
            case int():
                return term
            case Poly():
                return size(term)
            case Number(number, dtype):
                return np.asarray(number).astype(dtype.numpy())
            case Apply(kind, (int() | Poly() as a, int() | Poly() as b)) if (
                kind in nodes.COMPARISONS
            ):
                return FUNCTIONS[kind](a - b if isinstance(a - b, int) else excess(a - b), 0)
            case Apply(kind, args, dtype) if kind in _FUNCTIONS and (
                len(args) < 3 or kind == "Where"
            ):
                result = np.asarray(_FUNCTIONS[kind](*map(value, args)))
                return result.astype(dtype.numpy()) if dtype else result
        raise Unproven

    with np.errstate(all="ignore"):
        return value(formula)


def _unproven(_: Dim) -> np.ndarray:
    raise Unproven
