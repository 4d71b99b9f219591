"""Show that a mask keeps padded tokens out of a result."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.analysis.dims import Dim
from onnxkiln_workers.passes.analysis.elements import FUNCTIONS, Apply, Elements, Leaf, Number, Term
from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.passes.attention.scores import ABSORBING, HIDING
from onnxkiln_workers.passes.tokens import rows


@dataclass(frozen=True)
class Unknown:
    """A value that the mask's entry does not settle."""

    may_hide: bool = False
    is_positive: bool = False


@dataclass(frozen=True)
class KeyMasking:
    """An attention hides padded keys, and each real token sees some key."""

    # Whether a padded query may see no key in a row that has real ones.
    may_mask_all_keys: bool


class PaddingMask:
    """Token j of row b is padding where `mask[b, j]` is 0."""

    def __init__(self, facts: Facts, mask: ir.Value) -> None:
        self.facts, self.mask = facts, mask
        self.shape = facts.shape(mask) or ()
        self._elements = Elements(facts)
        self._row, self._token = map(self._elements.index, "bj", self.shape)
        self._entry = Leaf(mask, (self._row, self._token))

    def has_tokens(self, value: ir.Value | None) -> bool:
        return (self.facts.shape(value) or ())[:2] == self.shape

    def key_masking(self, attention: ir.Node) -> KeyMasking | None:
        at_input = nodes.ATTENTION[nodes.kind(attention)]
        key_mask, bias = (nodes.operand(attention, index) for index in at_input[:2])
        if not rows.is_stateless(attention):
            return None
        query, *sources = (self.facts.shape(value) or () for value in attention.inputs[:3])
        if len(query) != 3 or any(len(shape) != 3 or shape[:2] != self.shape for shape in sources):
            return None
        if key_mask is not None and bias is None:
            term = self._elements.broadcast(key_mask, (self._row, self._token), self.shape)
            is_the_mask = [self._given(term, entry) for entry in (0, 1)] == [0, 1]
            hides = nodes.attribute(attention, "mask_filter_value", HIDING) <= HIDING
            return KeyMasking(rows.is_positional(attention)) if is_the_mask and hides else None
        shape = self.facts.shape(bias)
        if bias is None or key_mask is not None or not shape or len(shape) != 4:
            return None
        scores = (self.shape[0], shape[1], query[1], self.shape[1])
        head = self._elements.index(f"head of {shape[1]}", shape[1])

        def at(position: Dim, entry: int) -> float | Unknown:
            index = (self._row, head, position, self._token)
            return self._given(self._elements.broadcast(bias, index, scores), entry)

        anywhere = self._elements.index(f"query of {query[1]}", query[1])
        if isinstance(hidden := at(anywhere, 0), Unknown) or hidden > HIDING:
            return None
        if not rows.is_positional(attention) and not _may_hide(at(anywhere, 1)):
            return KeyMasking(may_mask_all_keys=False)
        sees_itself = query[1] == self.shape[1] and not _may_hide(at(self._token, 1))
        return KeyMasking(may_mask_all_keys=True) if sees_itself else None

    def ignores(self, node: ir.Node, index: int) -> bool:
        """Whether the node drops its input `index` at padded tokens."""
        kind, result = nodes.kind(node), node.outputs[0]
        if self.facts.rank(node.inputs[index]) != self.facts.rank(result):
            return False
        if kind == "GatherElements":
            return index == 0 and self.has_tokens(node.inputs[0]) and self._picks_real(node)
        if kind == "Where":
            return index > 0 and self._at_token(node.inputs[0], result, 0) == index - 1
        if kind not in ("Add", "Mul"):
            return False
        settles = [
            found == 0 if kind == "Mul" else not isinstance(found, Unknown) and found <= ABSORBING
            for found in (self._at_token(value, result, 0) for value in node.inputs)
        ]
        # Where each would make the other needless, one must still be computed.
        return settles[1] if index == 0 else settles == [True, False]

    def is_marked_by(self, node: ir.Node) -> bool:
        """Whether the node writes the model's own value at padded tokens, as a masked logit."""
        kind = nodes.kind(node)
        if kind == "Where":
            return self.ignores(node, 1) or self.ignores(node, 2)
        operands = node.inputs if kind in ("Add", "Sub", "Sum") else ()
        found = (self._at_token(value, node.outputs[0], 0) for value in operands)
        return any(not isinstance(each, Unknown) and abs(each) >= -HIDING for each in found)

    def _picks_real(self, gather: ir.Node) -> bool:
        """Whether it takes the token of the highest score, and padding scores lowest."""
        indices = gather.inputs[1]
        while expand := nodes.made_by(indices, "Expand"):
            indices = expand.inputs[0]
        best, rank = nodes.made_by(indices, "ArgMax"), self.facts.rank(gather.inputs[0])
        if best is None or self.facts.rank(indices) != rank:
            return False
        axes = {nodes.attribute(node, "axis", 0) % rank for node in (gather, best)}
        if axes != {rows.TOKENS} or not nodes.attribute(best, "keepdims", 1):
            return False
        padded, real = (self._at_token(best.inputs[0], best.inputs[0], entry) for entry in (0, 1))
        return padded == 0 and _is_positive(real)

    def _at_token(
        self, value: ir.Value | None, like: ir.Value | None, entry: int
    ) -> float | Unknown:
        """Any element that `value`, broadcast to the shape of `like`, has for this token."""
        shape = self.facts.shape(like)
        if value is None or shape is None or not self.has_tokens(like):
            return Unknown()
        rest = (self._elements.index(f"{size} {i}", size) for i, size in enumerate(shape[2:]))
        index = (self._row, self._token, *rest)
        return self._given(self._elements.broadcast(value, index, shape), entry)

    def _given(self, term: Term | None, entry: int) -> float | Unknown:
        """The formula's value when the mask holds `entry` for this token."""
        known: dict[int, float | Unknown] = {}

        def value(term: Term | None) -> float | Unknown:
            if isinstance(term, Apply):
                if id(term) not in known:
                    known[id(term)] = _apply(term, [value(each) for each in term.args])
                return known[id(term)]
            if isinstance(term, int | Number):
                return term if isinstance(term, int) else term.value
            if term == self._entry:
                return entry
            return self._unknown(term.value) if isinstance(term, Leaf) else Unknown()

        return value(term)

    def _unknown(self, value: ir.Value) -> Unknown:
        if count := nodes.made_by(value, "CumSum"):
            summands = (self._at_token(count.inputs[0], value, entry) for entry in (0, 1))
            is_inclusive = not nodes.attribute(count, "exclusive")
            return Unknown(is_positive=is_inclusive and all(map(_is_positive, summands)))
        dtype = self.facts.dtype(value)
        is_fed_bias = value.is_graph_input() and dtype is not None and dtype.is_floating_point()
        return Unknown(may_hide=is_fed_bias and value is not self.mask)


def _may_hide(value: float | Unknown) -> bool:
    return value.may_hide if isinstance(value, Unknown) else value <= HIDING


def _is_positive(value: float | Unknown) -> bool:
    return value.is_positive if isinstance(value, Unknown) else value > 0


def _apply(term: Apply, args: list[float | Unknown]) -> float | Unknown:
    numbers = [arg for arg in args if not isinstance(arg, Unknown)]
    if term.kind == "Where":
        condition, *choices = args
        if not isinstance(condition, Unknown):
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
    return Unknown(any(map(_may_hide, args)), term.kind == "Mul" and all(map(_is_positive, args)))
