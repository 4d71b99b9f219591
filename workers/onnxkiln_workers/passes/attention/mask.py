"""Show that a bias is no more than a causal mask, a padding mask, or both.

The bias at (row b, head n, query i, key j) is taken as a formula. It may depend on positions only
through comparisons, and on data only through one entry of a (batch, keys) tensor. That leaves
finitely many cases, and all are computed. A window of 4,096 is one more comparison, with a case of
its own, so it cannot pass for causal.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import dims, nodes
from onnxkiln_workers.passes.analysis.dims import Dim, Poly, Shape
from onnxkiln_workers.passes.analysis.elements import FUNCTIONS, Apply, Elements, Leaf, Number, Term
from onnxkiln_workers.passes.analysis.facts import Facts

# More comparisons than this is no plain mask, and the cases multiply.
_MAX_FORMS = 4


@dataclass(frozen=True)
class Padding:
    """Key j of row b is visible if `(source[b, j] == marker) == marks_visible`."""

    source: ir.Value
    shape: Shape  # each of its two axes is 1, or at least as long as the batch and the keys
    marker: int
    marks_visible: bool


@dataclass(frozen=True)
class Mask:
    """A bias that is 0 where a key is visible."""

    causal: bool
    padding: Padding | None
    hidden: frozenset[float]  # what it is elsewhere


def classify_mask(facts: Facts, bias: ir.Value, scores: Shape) -> Mask | None:
    """What the bias means, or None if it is more than a mask or cannot be read."""
    elements = Elements(facts)
    row, head, query, key = map(elements.index, "bnij", scores)
    formula = elements.broadcast(bias, (row, head, query, key), scores)
    if formula is None:
        return None
    ahead = key - query - (scores[3] - scores[2])  # above 0 for a key after the query
    try:
        cases = _Cases(facts, elements, formula, ahead)
        values, future, entries = cases.compute()
    except _NotAMask:
        return None
    leaf = cases.leaf
    if leaf is not None and _positions(facts, elements, leaf) not in ([row, key], [key]):
        return None

    visible = values == 0
    hidden = frozenset(map(float, values[~visible]))
    if not all(number < 0 for number in hidden):
        return None
    for causal in (False, True):
        allowed = ~future if causal else np.ones_like(future)
        if (visible == allowed).all():
            return Mask(causal, None, hidden)
        for marker in sorted(set(entries.tolist()), key=abs) if leaf else ():
            for marks_visible in (False, True):
                if leaf and (visible == (allowed & ((entries == marker) == marks_visible))).all():
                    padding = _padding(facts, leaf, marker, marks_visible)
                    return Mask(causal, padding, hidden) if padding else None
    return None


def _positions(facts: Facts, elements: Elements, leaf: Leaf) -> list[Dim]:
    """The leaf's index, as it is once the leaf's tensor has been broadcast."""
    found = []
    for index, size in zip(leaf.index, facts.shape(leaf.value) or (), strict=False):
        position, length = elements.unless_one.get(index, (index, None))
        found += [] if index == 0 else [position if length == size else index]
    return found


def _padding(facts: Facts, leaf: Leaf, marker: int, marks_visible: bool) -> Padding | None:
    axes = list(zip(facts.shape(leaf.value) or (), leaf.index, strict=True))
    if any(size != 1 for size, index in axes if index == 0):
        return None
    shape = (1, *(size for size, index in axes if index != 0))[-2:]
    return Padding(leaf.value, shape, int(marker), marks_visible)


class _NotAMask(Exception):
    pass


class _Cases:
    """Every way in which a formula's comparisons and its one data entry can turn out."""

    def __init__(self, facts: Facts, elements: Elements, formula: Term, ahead: Dim) -> None:
        self._facts, self._elements, self._formula = facts, elements, formula
        self._future = Apply("Greater", (ahead, 0))
        self.leaf: Leaf | None = None
        self._thresholds: set[int] = set()
        self._numbers = {0, 1}
        self._samples: dict[Dim | Leaf, np.ndarray] = {}
        self._forms: list[Dim] = []
        self._results: dict[int, np.ndarray] = {}
        self._seen: set[int] = set()
        for term in (formula, self._future):
            self._survey(term)

    def compute(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Per case: the bias, whether the key is after the query, and the data entry."""
        if len(self._forms) > _MAX_FORMS:
            raise _NotAMask
        positions = sorted(_around(self._thresholds))
        entries = np.array(sorted(_around(self._numbers) | {-(2**30), 2**30}))
        dtype = self._facts.dtype(self.leaf.value) if self.leaf else None
        entries = np.unique(entries.astype(dtype.numpy())) if dtype else entries[:1]
        grid = np.meshgrid(entries, *[positions] * len(self._forms))
        entry, *columns = (axis.ravel() for axis in grid)
        possible = np.ones(len(entry), bool)
        for form, column in zip(self._forms, columns, strict=True):
            for other, other_column in zip(self._forms, columns, strict=True):
                if dims.never_negative(form - other):
                    possible &= column >= other_column
        self._samples = dict(zip(self._forms, columns, strict=True))
        if self.leaf is not None:
            self._samples[self.leaf] = entry
        with np.errstate(all="ignore"):
            found = self._value(self._formula), self._value(self._future), entry
        values, future, entry = (np.broadcast_to(a, entry.shape)[possible] for a in found)
        return values, future, entry

    def _survey(self, term: Term) -> None:
        if id(term) in self._seen:
            return
        self._seen.add(id(term))
        if (excess := _excess(term)) is not None:
            if self._sign(excess) is None:
                form, sign = _form(excess)
                self._thresholds.add(-sign * dims.constant_term(excess))
                self._forms += [form] if form not in self._forms else []
        elif isinstance(term, Leaf):
            dtype = self._facts.dtype(term.value)
            is_discrete = dtype is not None and (dtype.is_integer() or dtype == ir.DataType.BOOL)
            if not is_discrete or self.leaf not in (None, term):
                raise _NotAMask
            self.leaf = term
        elif isinstance(term, int | Number):
            number = term if isinstance(term, int) else term.value
            self._numbers |= {int(number), -int(number)} if abs(number) < 2**30 else set()
        elif isinstance(term, Apply) and term.kind in FUNCTIONS and len(term.args) <= 3:
            for argument in term.args:
                self._survey(argument)
        else:
            raise _NotAMask

    def _sign(self, excess: Dim) -> int | None:
        """Of a difference of positions, where it is the same everywhere."""
        if isinstance(excess, int):
            return int(np.sign(excess))
        if self._elements.below(excess, 0):
            return -1
        return 1 if self._elements.below(-excess, 0) else None

    def _value(self, term: Term) -> np.ndarray:
        if isinstance(term, Leaf):
            return self._samples[term]
        if isinstance(term, Number):
            return np.asarray(term.value).astype(term.dtype.numpy())
        if not isinstance(term, Apply):
            return np.asarray(term)
        if id(term) not in self._results:
            result = FUNCTIONS[term.kind](*self._arguments(term))
            dtype = term.dtype.numpy() if term.dtype else None
            self._results[id(term)] = np.asarray(result).astype(dtype or result.dtype)
        return self._results[id(term)]

    def _arguments(self, term: Apply) -> list[np.ndarray | int]:
        if (excess := _excess(term)) is None:
            if len(term.args) > 2 and term.kind != "Where":
                raise _NotAMask
            return [self._value(argument) for argument in term.args]
        if (sign := self._sign(excess)) is not None:
            return [sign, 0]
        form, sign = _form(excess)
        return [sign * self._samples[form] + dims.constant_term(excess), 0]


def _excess(term: Term) -> Dim | None:
    """`a - b`, for a comparison of two positions or sizes."""
    match term:
        case Apply(kind, (int() | Poly() as a, int() | Poly() as b)) if kind in nodes.COMPARISONS:
            return a - b
    return None


def _form(excess: Dim) -> tuple[Dim, int]:
    """`excess == sign * form + constant`, with the key's position counted upwards in `form`."""
    varying = excess - dims.constant_term(excess)
    counts = dict(dims.terms(varying))
    sign = 1 if counts.get(("#j",), next(iter(counts.values()))) > 0 else -1
    return sign * varying, sign


def _around(numbers: set[int]) -> set[int]:
    return {number + step for number in numbers for step in (-1, 0, 1)}
