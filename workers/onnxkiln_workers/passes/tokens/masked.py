"""Show that a mask keeps padded tokens out of a result."""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.analysis.dims import Dim, Poly
from onnxkiln_workers.passes.analysis.elements import FUNCTIONS, Apply, Elements, Leaf, Number, Term
from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.passes.attention.scores import ABSORBING, HIDING
from onnxkiln_workers.passes.tokens import rows
from onnxkiln_workers.passes.tokens.places import FIRST, Place

# A causal mask with a window has up to this many, and each doubles the cases.
_MAX_COMPARISONS = 4


@dataclass(frozen=True)
class Unknown:
    """A value that the mask's entry does not settle."""

    may_hide: bool = False
    is_positive: bool = False


@dataclass(frozen=True)
class KeyMasking:
    """An attention hides padded keys, and each real token sees some key."""

    # Whether a padded query may see no key in a row that has real ones, and then reads all values.
    may_mask_all_keys: bool
    only_pads: bool  # Its mask adds nothing to the score of a real key.


class PaddingMask:
    """Token j of row b is padding where `mask[b, j]` is 0."""

    def __init__(self, facts: Facts, mask: ir.Value) -> None:
        self.facts, self.mask = facts, mask
        self.shape = facts.shape(mask) or ()
        self._elements = Elements(facts)
        self._row, self._token = map(self._elements.index, "bj", self.shape)

    def has_tokens(self, value: ir.Value | None) -> bool:
        return (self.facts.shape(value) or ())[:2] == self.shape

    def key_masking(self, attention: ir.Node) -> KeyMasking | None:
        at_input = nodes.ATTENTION[nodes.kind(attention)]
        key_mask, bias = (nodes.operand(attention, index) for index in at_input[:2])
        query, *sources = (self.facts.shape(value) or () for value in attention.inputs[:3])
        if not rows.is_stateless(attention) or {*map(len, (query, *sources))} - {3, 4}:
            return None
        if any((shape[0], shape[-2]) != self.shape for shape in sources):
            return None
        if key_mask is not None and bias is None:
            term = self._elements.broadcast(key_mask, (self._row, self._token), self.shape)
            is_the_mask = [self._given(term, entry) for entry in (0, 1)] == [0, 1]
            hides = nodes.attribute(attention, "mask_filter_value", HIDING) <= HIDING
            masking = KeyMasking(rows.is_positional(attention), only_pads=True)
            return masking if is_the_mask and hides else None
        shape = self.facts.shape(bias)
        if bias is None or key_mask is not None or not shape or len(shape) != 4:
            return None
        unguarded, sees_a_key = self._unguarded(bias)
        scores = (self.shape[0], shape[1], query[-2], self.shape[1])
        head = self._elements.index(f"head of {shape[1]}", shape[1])

        def at(position: Dim, entry: int, key: Dim = self._token) -> float | Unknown:
            index = (self._row, head, position, key)
            return self._given(self._elements.broadcast(unguarded, index, scores), entry, key)

        anywhere = self._elements.index(f"query of {query[-2]}", query[-2])
        if isinstance(hidden := at(anywhere, 0), Unknown) or hidden > HIDING:
            return None
        only_pads = at(anywhere, 1) == 0
        if not rows.is_positional(attention) and not _may_hide(at(anywhere, 1)):
            return KeyMasking(False, only_pads)
        if query[-2] == 1 and not rows.is_positional(attention):  # Position 0 alone is read.
            return None if _may_hide(at(0, 1, key=0)) else KeyMasking(True, only_pads)
        if query[-2] != self.shape[1] or _may_hide(at(self._token, 1)):
            return None
        gives_zeros = hidden == -math.inf and self._is_zeroed(attention, sees_a_key)
        return KeyMasking(not gives_zeros, only_pads)

    def overwrites(self, node: ir.Node, index: int, place: Place) -> bool:
        """Whether it is a Where that drops its input `index` at the padded tokens in this place."""
        result = node.outputs[0]
        if nodes.kind(node) != "Where" or index == 0:
            return False
        is_aligned = self.facts.rank(node.inputs[index]) == self.facts.rank(result)
        return is_aligned and self._at_token(node.inputs[0], result, 0, place) == index - 1

    def ignores(self, node: ir.Node, index: int) -> bool:
        """Whether the node drops its input `index` at padded tokens."""
        kind, result = nodes.kind(node), node.outputs[0]
        if self.facts.rank(node.inputs[index]) != self.facts.rank(result):
            return False
        if kind == "GatherElements":
            return index == 0 and self.has_tokens(node.inputs[0]) and self._picks_real(node)
        if kind == "Where":
            return self.overwrites(node, index, FIRST)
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
        indices = _behind(nodes.operands(gather)[1], "Expand")
        best, rank = nodes.made_by(indices, "ArgMax"), self.facts.rank(gather.inputs[0])
        if best is None or self.facts.rank(indices) != rank:
            return False
        axes = {nodes.attribute(node, "axis", 0) % rank for node in (gather, best)}
        if axes != {rows.TOKENS} or not nodes.attribute(best, "keepdims", 1):
            return False
        padded, real = (self._at_token(best.inputs[0], best.inputs[0], entry) for entry in (0, 1))
        return padded == 0 and _is_positive(real)

    def _unguarded(self, bias: ir.Value) -> tuple[ir.Value, ir.Value | None]:
        """The bias of the queries that see a key, and which those are, if it has a NaN guard.

        The fusion writes that as `Where(ReduceMax(own > -inf) > 0, own, 0)`.
        """
        facts, guard = self.facts, nodes.made_by(_behind(bias, "Expand"), "Where")
        if guard is None:
            return bias, None
        sees_a_key, own, _ = nodes.operands(guard)
        found, value = [], sees_a_key
        for kind in ("Greater", "ReduceMax", "Cast", "Greater"):
            if (node := nodes.made_by(value, kind)) is None:
                return bias, None
            found.append(node)
            value = nodes.operands(node)[0]
        bounds = [facts.scalar(node.inputs[1]) for node in found[::3]]
        is_by_query = facts.shape(sees_a_key) == (*(facts.shape(own) or ())[:-1], 1)
        is_guard = value is own and bounds == [0, -math.inf] and is_by_query
        return (own, sees_a_key) if is_guard else (bias, None)

    def _is_zeroed(self, attention: ir.Node, sees_a_key: ir.Value | None) -> bool:
        """Whether its result is only read times this flag of each query."""
        facts, reader = self.facts, nodes.only_reader(attention.outputs[0])
        if reader is None or nodes.kind(reader) != "Mul" or rows.is_positional(attention):
            return False
        factor = nodes.operands(reader)[1]
        return (
            _behind(factor, "Cast", *nodes.RESHAPES) is sees_a_key
            and facts.shape(sees_a_key) == (self.shape[0], 1, self.shape[1], 1)
            and facts.shape(factor) == (*self.shape, 1)
            and facts.rank(attention.outputs[0]) == 3
        )

    def _at_token(
        self, value: ir.Value | None, like: ir.Value | None, entry: int, place: Place = FIRST
    ) -> float | Unknown:
        """Any element that `value`, broadcast to the shape of `like`, has for this token."""
        shape = self.facts.shape(like) or ()
        if value is None or tuple(shape[a] for a in place if a < len(shape)) != self.shape:
            return Unknown()
        index = [self._elements.index(f"{size} {axis}", size) for axis, size in enumerate(shape)]
        index[place.rows], index[place.tokens] = self._row, self._token
        return self._given(self._elements.broadcast(value, tuple(index), shape), entry)

    def _given(self, term: Term | None, entry: int, token: Dim | None = None) -> float | Unknown:
        """The formula's value when the mask holds `entry` for this token.

        Of values that all hide a key, the highest stands for the rest.
        """
        known: dict[int, float | Unknown] = {}
        undecided: list[int] = []  # comparisons of positions
        leaf = Leaf(self.mask, (self._row, self._token if token is None else token))

        def value(term: Term | None) -> float | Unknown:
            if isinstance(term, Apply):
                if id(term) not in known:
                    known[id(term)] = _apply(term, [value(each) for each in term.args])
                    if term.kind in nodes.COMPARISONS and any(
                        isinstance(a, Poly) for a in term.args
                    ):
                        undecided.append(id(term))
                return known[id(term)]
            if isinstance(term, int | Number):
                return term if isinstance(term, int) else term.value
            if term == leaf:
                return entry
            return self._unknown(term.value) if isinstance(term, Leaf) else Unknown()

        found, comparisons = value(term), tuple(undecided)
        if not isinstance(found, Unknown) or not 0 < len(comparisons) <= _MAX_COMPARISONS:
            return found
        # `Where(causal + mask == 0, lowest, causal)` hides a padded key in each case.
        highest = -math.inf
        for truths in product((0, 1), repeat=len(comparisons)):
            known = dict(zip(comparisons, truths, strict=True))
            if isinstance(case := value(term), Unknown) or not case <= HIDING:
                return found
            highest = max(highest, case)
        return highest

    def _unknown(self, value: ir.Value) -> Unknown:
        if count := nodes.made_by(value, "CumSum"):
            summands = (self._at_token(count.inputs[0], value, entry) for entry in (0, 1))
            is_inclusive = not nodes.attribute(count, "exclusive")
            return Unknown(is_positive=is_inclusive and all(map(_is_positive, summands)))
        dtype = self.facts.dtype(value)
        is_fed_bias = value.is_graph_input() and dtype is not None and dtype.is_floating_point()
        return Unknown(may_hide=is_fed_bias and value is not self.mask)


def _behind(value: ir.Value, *kinds: str) -> ir.Value:
    while node := nodes.made_by(value, *kinds):
        value = nodes.operands(node)[0]
    return value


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
    may_hide = (all if term.kind == "Max" else any)(map(_may_hide, args))
    return Unknown(may_hide, term.kind == "Mul" and all(map(_is_positive, args)))
