"""The symbols of one model: where each comes from, and which are equal."""

from collections import Counter
from collections.abc import Hashable, Iterable
from copy import copy
from itertools import permutations

from onnxkiln_workers.passes.analysis import dims
from onnxkiln_workers.passes.analysis.dims import Dim, Poly, Shape

# Two sets of the inputs' sizes that broadcast to the same size.
Equation = tuple[frozenset[Dim], frozenset[Dim]]


class Symbols:
    """Hands out one symbol per key, so that equal derivations give equal sizes.

    Sizes that an operator requires to be equal are so for every feed that the graph takes; with
    `learns` set, that is remembered. Two sizes that meet in a broadcast are equal, or one of them
    is 1. That stays open, unless `assumes_equal` is set.
    """

    def __init__(self, *, assumes_equal: bool = False, believes_names: bool = False) -> None:
        self.assumes_equal, self.learns = assumes_equal, not assumes_equal
        self.believes_names = believes_names  # of the inputs' axes
        self.ambiguities = 0
        self.equal: dict[str, Dim] = {}
        self._fixed_products: dict[Dim, int] = {}
        self.of_inputs: dict[str, int] = {}  # each with its number
        self.at_most_one: set[Dim] = set()
        # What a size is unless the graph scrambles its data; taken as known once the two meet.
        self.usually: dict[Dim, Dim] = {}
        # By the key of the length before a cut: the length after it, and the whole axis's.
        self.cuts: dict[Hashable, tuple[Dim, Dim]] = {}
        self._by_key: dict[Hashable, Poly] = {}
        self._age: dict[str, int] = {}
        # For a size, those of which it is the broadcast. It may be one of them itself.
        self._joined: dict[Dim, frozenset[Dim]] = {}
        # For a broadcast size, the inputs' sizes that give it, where they alone do.
        self._sources: dict[Dim, frozenset[Dim]] = {}
        self.equations: list[Equation] = []  # what was learnt, as far as it concerns the inputs
        # Shapes with as many elements as each other, until enough is known to draw a conclusion.
        self._same_counts: list[tuple[Shape, Shape]] = []

    def inside(self) -> "Symbols":
        """For a subgraph: what it requires holds only where it runs."""
        self.ambiguities += 1
        inner = copy(self)
        inner.equal, inner._joined, inner._same_counts = dict(self.equal), dict(self._joined), []
        inner.equations = []
        return inner

    def recall(self, equations: Iterable[Equation]) -> None:
        """Learn again what an earlier form of the graph required of its inputs."""
        for sides in equations:
            self.same(*(self.broadcast(sorted(side, key=str)) for side in sides))

    @property
    def assumptions(self) -> int:
        return len(self.equal) + len(self._fixed_products)

    def of_input(self, name: str) -> Dim:
        name = f"<{name}>"
        self.of_inputs.setdefault(name, len(self.of_inputs))
        self._age[name] = -1
        return self.resolve(dims.symbol(name))

    def size(self, *key: Hashable) -> Dim:
        return self._symbol("~", key)

    def number(self, *key: Hashable) -> Dim:
        """An integer of either sign."""
        return self._symbol(dims.SIGNED, key)

    def _symbol(self, prefix: str, key: Hashable) -> Dim:
        if key not in self._by_key:
            name = f"{prefix}{len(self._by_key)}"
            self._age[name] = len(self._by_key)
            self._by_key[key] = dims.symbol(name)
        return self.resolve(self._by_key[key])

    def resolve(self, dim: Dim) -> Dim:
        while self.equal and (better := dims.substitute(dim, self.equal)) != dim:
            dim = better
        for product, number in self._fixed_products.items():
            times, rest = dims.divide(dim, product)
            dim = times * number + rest
        return dim

    def same(self, first: Dim, second: Dim) -> Dim:
        """The size of two axes that an operator requires to be equal."""
        if self.learns and self._learn(first, second):
            self._conclude()
        if first != second and not self._equate(first, second) and isinstance(second, int):
            return second
        return self.resolve(first)

    def same_count(self, first: Shape, second: Shape) -> None:
        """Of two shapes that an operator requires to have as many elements."""
        if self.learns and dims.product(first) != dims.product(second):
            self._same_counts.append((first, second))
            if self._learn_from_counts(first, second):
                self._conclude()

    def rejoined(self, length: Dim) -> Dim:
        """The whole axis's length, if this is the sum of the two sides of a cut."""
        for key, (after, whole) in self.cuts.items():
            if key in self._by_key and self.resolve(self._by_key[key] + after) == length:
                return whole
        return length

    def members(self, size: Dim) -> frozenset[Dim]:
        """The sizes of which this one is the broadcast."""
        return self._joined.get(size, frozenset({size}))

    def broadcast(self, sizes: Iterable[Dim]) -> Dim:
        real = list(dict.fromkeys(self.resolve(size) for size in sizes if size != 1))
        if len(real) <= 1:
            return real[0] if real else 1
        for size in real if self.learns else ():
            if size in self.usually and self.resolve(self.usually[size]) in real:
                self.same(self.usually[size], size)
                if self.resolve(size) != size:
                    return self.broadcast(real)
        settled = [self._equate(real[0], other) for other in real[1:]]
        if fixed := [size for size in real if isinstance(size, int)]:
            return fixed[0]
        if all(settled):
            return self.resolve(real[0])
        members = frozenset().union(*map(self.members, real))
        if covering := [size for size in real if self.members(size) >= members]:
            return covering[0]
        joined = self.size("broadcast", members)
        self._joined[joined] = members | self._joined.get(joined, frozenset())
        if all(sources := [self._in_inputs(size) for size in real]):
            self._sources.setdefault(joined, frozenset().union(*sources))
        return joined

    def _in_inputs(self, size: Dim) -> frozenset[Dim]:
        is_plain = dims.symbols(size) <= self.of_inputs.keys()
        return frozenset({size}) if is_plain else self._sources.get(size, frozenset())

    def _learn(self, first: Dim, second: Dim) -> bool:
        """Whether the equation gave some symbol's value."""
        first, second = dims.simplest_equation(self.resolve(first), self.resolve(second))
        for gone, kept in sorted(((first, second), (second, first)), key=self._seniority)[::-1]:
            name = dims.lone_symbol(gone)
            # The older symbols stay: they can be read wherever the younger one was.
            is_older = name and all(self._age[n] <= self._age[name] for n in dims.symbols(kept))
            if name and is_older and name not in dims.symbols(kept) and dims.never_negative(kept):
                if sources := self._in_inputs(kept):
                    known = (self._in_inputs(member) for member in self.members(gone))
                    self.equations.append((sources, self._in_inputs(gone) or sources.union(*known)))
                self.equal[name] = kept
                return True
        return False

    def _learn_from_counts(self, first: Shape, second: Shape) -> bool:
        first, second = self._factors_apart(first, second)
        if self._learn(dims.product(first), dims.product(second)):
            return True
        # Each factor on one side is a broadcast of its own partner, and so at least as large.
        for joins, partners in ((first, second), (second, first)):
            for order in permutations(partners) if 1 < len(joins) == len(partners) <= 3 else ():
                pairs = list(zip(joins, order, strict=True))
                if all(self.members(join) >= self.members(own) for join, own in pairs):
                    return bool(sum(self._learn(*pair) for pair in pairs))
        return False

    def _seniority(self, sides: tuple[Dim, Dim]) -> int:
        return self.of_inputs.get(dims.lone_symbol(sides[0]) or "", len(self.of_inputs))

    def _conclude(self) -> None:
        """Learn what follows from a new equation."""
        while True:
            joined: dict[Dim, frozenset[Dim]] = {}
            for size, members in self._joined.items():
                own, now = self.resolve(size), frozenset(map(self.resolve, members))
                if own != size and own not in self._joined:
                    now |= {own}
                joined[own] = joined.get(own, frozenset()) | now
            self._joined = joined
            self._same_counts = [
                each for each in self._same_counts if any(self._factors_apart(*each))
            ]
            covered = (
                (size, member)
                for size, members in joined.items()
                for member in sorted(members, key=str)
                if size not in members and self.members(member) >= members
            )
            if not any(self._learn(*pair) for pair in covered) and not any(
                self._learn_from_counts(*pair) for pair in self._same_counts
            ):
                return

    def _factors_apart(self, first: Shape, second: Shape) -> tuple[Shape, Shape]:
        """The factors of each shape's element count that the other lacks."""
        ours, theirs = (Counter(dims.factors(map(self.resolve, each))) for each in (first, second))
        return tuple((ours - theirs).elements()), tuple((theirs - ours).elements())

    def _equate(self, first: Dim, second: Dim) -> bool:
        first, second = self.resolve(first), self.resolve(second)
        if first == second:
            return True
        self.ambiguities += 1
        if not self.assumes_equal or self.at_most_one & {first, second}:
            return False
        first, second = _without_common_factor(first, second)
        for gone, kept in ((second, first), (first, second)):
            name, others = dims.lone_symbol(gone), dims.symbols(kept)
            # The older symbols stay: they can be read wherever the younger one was.
            if name and name not in others and all(self._age[n] <= self._age[name] for n in others):
                self.equal[name] = kept
                return True
        for open_size, number in ((first, second), (second, first)):
            is_product = isinstance(open_size, Poly) and [n for _, n in open_size.terms] == [1]
            if is_product and isinstance(number, int):
                self._fixed_products[open_size] = number  # an image's patches, against a table
                return True
        # The same sum or product of other symbols, such as the two sides of an image.
        ours, theirs = dims.symbols(first), dims.symbols(second)
        apart = [sorted(only, key=self._age.__getitem__) for only in (ours - theirs, theirs - ours)]
        pairs = dict(zip(apart[0], map(dims.symbol, apart[1]), strict=False))
        if dims.lone_symbol(first) or dims.substitute(first, pairs) != second:
            return False
        return all(self._equate(dims.symbol(name), twin) for name, twin in pairs.items())


def _without_common_factor(first: Dim, second: Dim) -> tuple[Dim, Dim]:
    """`batch * n == n` says that the batch is 1."""
    for larger, smaller in ((first, second), (second, first)):
        if smaller != 1 and (quotient := dims.exact_quotient(larger, smaller)):
            return quotient, 1
    return first, second
