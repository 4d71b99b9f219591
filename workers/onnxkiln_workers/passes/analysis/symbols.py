"""The symbols of one model: where each comes from, and which are taken to be equal."""

from collections.abc import Hashable, Iterable

from onnxkiln_workers.passes.analysis import dims
from onnxkiln_workers.passes.analysis.dims import Dim, Poly


class Symbols:
    """Hands out one symbol per key, so that equal derivations give equal sizes.

    Two different symbolic sizes that meet in a broadcast are equal, or one of them is 1. By
    default that stays open. With `assumes_equal` set they are taken as equal from then on.
    """

    def __init__(self) -> None:
        self.assumes_equal = False
        self.ambiguities = 0
        self.equal: dict[str, Dim] = {}
        self._fixed_products: dict[Dim, int] = {}
        self.of_inputs: set[str] = set()
        self.at_most_one: set[Dim] = set()
        self._by_key: dict[Hashable, Poly] = {}
        self._age: dict[str, int] = {}
        self._joined: dict[Dim, frozenset[Dim]] = {}

    @property
    def assumptions(self) -> int:
        return len(self.equal) + len(self._fixed_products)

    def of_input(self, name: str) -> Dim:
        name = f"<{name}>"
        self.of_inputs.add(name)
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
        if first != second and not self._equate(first, second) and isinstance(second, int):
            return second
        return self.resolve(first)

    def broadcast(self, sizes: Iterable[Dim]) -> Dim:
        real = list(dict.fromkeys(self.resolve(size) for size in sizes if size != 1))
        if len(real) <= 1:
            return real[0] if real else 1
        settled = [self._equate(real[0], other) for other in real[1:]]
        if fixed := [size for size in real if isinstance(size, int)]:
            return fixed[0]
        if all(settled):
            return self.resolve(real[0])
        members = frozenset().union(*(self._joined.get(size, {size}) for size in real))
        joined = self.size("broadcast", members)
        self._joined[joined] = members
        return joined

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
