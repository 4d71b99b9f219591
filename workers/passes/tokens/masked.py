"""Show that a mask keeps padded tokens out of a result."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from workers.passes.analysis import nodes
from workers.passes.analysis.dims import Dim
from workers.passes.analysis.elements import FUNCTIONS, Apply, Elements, Leaf, Number, Term
from workers.passes.analysis.facts import Facts
from workers.passes.attention.scores import ABSORBING, HIDING
from workers.passes.tokens import rows


@dataclass(frozen=True)
class Open:
    """A value that the mask's entry does not settle."""

    may_hide: bool = False


@dataclass(frozen=True)
class Sight:
    """An attention hides padded keys, and each real token sees some key."""

    # Whether a padded query may see no key in a row that has real ones.
    may_be_blind: bool


class Padding:
    """Token j of row b is padding where `mask[b, j]` is 0."""

    def __init__(self, facts: Facts, mask: ir.Value) -> None:
        self.facts, self.mask = facts, mask
        self.shape = facts.shape(mask) or ()
        self._elements = Elements(facts)
        self._row, self._token = map(self._elements.index, "bj", self.shape)
        self._entry = Leaf(mask, (self._row, self._token))

    def has_tokens(self, value: ir.Value | None) -> bool:
        return (self.facts.shape(value) or ())[:2] == self.shape

    def sight(self, attention: ir.Node) -> Sight | None:
        key_mask, bias, past = (
            None if index is None else nodes.operand(attention, index)
            for index in rows.ATTENTION[nodes.kind(attention)]
        )
        if past is not None or any(v.uses() or v.is_graph_output() for v in attention.outputs[1:]):
            return None
        query, *sources = (self.facts.shape(value) or () for value in attention.inputs[:3])
        if len(query) != 3 or any(len(shape) != 3 or shape[:2] != self.shape for shape in sources):
            return None
        if key_mask is not None and bias is None:
            term = self._elements.broadcast(key_mask, (self._row, self._token), self.shape)
            is_the_mask = [self._given(term, entry) for entry in (0, 1)] == [0, 1]
            return Sight(rows.is_causal(attention)) if is_the_mask else None
        shape = self.facts.shape(bias)
        if bias is None or key_mask is not None or not shape or len(shape) != 4:
            return None
        scores = (self.shape[0], shape[1], query[1], self.shape[1])
        head = self._elements.index(f"head of {shape[1]}", shape[1])

        def at(position: Dim, entry: int) -> float | Open:
            index = (self._row, head, position, self._token)
            return self._given(self._elements.broadcast(bias, index, scores), entry)

        anywhere = self._elements.index(f"query of {query[1]}", query[1])
        if isinstance(hidden := at(anywhere, 0), Open) or hidden > HIDING:
            return None
        if not rows.is_causal(attention) and not _may_hide(at(anywhere, 1)):
            return Sight(may_be_blind=False)
        sees_itself = query[1] == self.shape[1] and not _may_hide(at(self._token, 1))
        return Sight(may_be_blind=True) if sees_itself else None

    def ignores(self, node: ir.Node, index: int) -> bool:
        """Whether a Mul or a Where drops its input `index` at padded tokens."""
        shape, kind = self.facts.shape(node.outputs[0]), nodes.kind(node)
        if kind not in ("Mul", "Where") or not shape or not self.has_tokens(node.outputs[0]):
            return False
        if len(self.facts.shape(node.inputs[index]) or ()) != len(shape):
            return False
        other = nodes.operands(node)[1 - index if kind == "Mul" else 0]
        rest = (self._elements.index(f"{size} {i}", size) for i, size in enumerate(shape[2:]))
        found = self._given(
            self._elements.broadcast(other, (self._row, self._token, *rest), shape), 0
        )
        return found == 0 if kind == "Mul" else index > 0 and found == index - 1

    def _given(self, term: Term | None, entry: int) -> float | Open:
        """The formula's value when the mask holds `entry` for this token."""
        known: dict[int, float | Open] = {}

        def value(term: Term | None) -> float | Open:
            if isinstance(term, Apply):
                if id(term) not in known:
                    known[id(term)] = _apply(term, [value(each) for each in term.args])
                return known[id(term)]
            if isinstance(term, int | Number):
                return term if isinstance(term, int) else term.value
            return entry if term == self._entry else Open()

        return value(term)


def _may_hide(value: float | Open) -> bool:
    return value.may_hide if isinstance(value, Open) else value <= HIDING


def _apply(term: Apply, args: list[float | Open]) -> float | Open:
    numbers = [arg for arg in args if not isinstance(arg, Open)]
    if term.kind == "Where":
        condition, *choices = args
        if not isinstance(condition, Open):
            return choices[0 if condition else 1]
        if len(numbers) == 2 and (numbers[0] == numbers[1] or max(numbers) <= HIDING):
            return max(numbers)
    elif len(numbers) == len(args) <= 2 and term.kind in FUNCTIONS:
        with np.errstate(all="ignore"):
            result = np.asarray(FUNCTIONS[term.kind](*map(np.float64, numbers)))
            return float(result.astype(term.dtype.numpy()) if term.dtype else result)
    elif term.kind in ("Mul", "And") and 0 in numbers:
        return 0
    elif term.kind == "Add" and numbers and numbers[0] <= ABSORBING:
        return numbers[0]
    return Open(any(map(_may_hide, args)))
