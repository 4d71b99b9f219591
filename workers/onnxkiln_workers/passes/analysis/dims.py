"""Sizes that are not known until run time, as integer polynomials over named symbols.

A `Dim` is a plain int or a `Poly`. Both are in normal form, so `==` means "equal at every input
size", and `!=` means only "not shown to be equal".
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce

Monomial = tuple[str, ...]
# Symbols stand for sizes, which are never negative, unless their name starts with this.
SIGNED = "?"


@dataclass(frozen=True, slots=True)
class Poly:
    """A sum of terms, the highest first; at least one of them holds a symbol."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Dim) -> Dim:
        return _collect((*self.terms, *terms(other)))

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        pairs = ((left, right) for left in self.terms for right in terms(other))
        return _collect((tuple(sorted(m + n)), a * b) for (m, a), (n, b) in pairs)

    def __neg__(self) -> Dim:
        return Poly(tuple((monomial, -count) for monomial, count in self.terms))

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        return "+".join("*".join(m if c == 1 and m else (str(c), *m)) for m, c in self.terms)


Dim = int | Poly
Shape = tuple[Dim, ...]


def _collect(parts: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = {}
    for monomial, count in parts:
        sums[monomial] = sums.get(monomial, 0) + count
    kept = sorted(((m, c) for m, c in sums.items() if c), key=lambda t: (-len(t[0]), t[0]))
    if not kept:
        return 0
    return Poly(tuple(kept)) if kept[0][0] else kept[0][1]


def symbol(name: str) -> Poly:
    return Poly((((name,), 1),))


def terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(dim, Poly):
        return dim.terms
    return (((), dim),) if dim else ()


def symbols(dim: Dim) -> set[str]:
    return {name for monomial, _ in terms(dim) for name in monomial}


def lone_symbol(dim: Dim) -> str | None:
    match terms(dim):
        case (((name,), 1),):
            return name
    return None


def constant_term(dim: Dim) -> int:
    return dict(terms(dim)).get((), 0)


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def static(shape: Iterable[Dim] | None) -> tuple[int, ...] | None:
    """The shape as plain ints, if it holds nothing else."""
    if shape is None:
        return None
    dims = tuple(shape)
    ints = tuple(dim for dim in dims if isinstance(dim, int))
    return ints if len(ints) == len(dims) else None


def never_negative(dim: Dim) -> bool:
    return all(c > 0 and not any(n.startswith(SIGNED) for n in m) for m, c in terms(dim))


def is_data(dim: Dim) -> bool:
    """Whether it holds a number that was not read off any shape."""
    return any(name.startswith(SIGNED) for name in symbols(dim))


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    if isinstance(dim, int) or not any(n in values for m, _ in dim.terms for n in m):
        return dim
    return sum(c * product(values.get(n, symbol(n)) for n in m) for m, c in dim.terms)


def divide(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Long division: `dividend == quotient * divisor + remainder`."""
    if divisor == 0:
        return 0, dividend
    lead, lead_count = terms(divisor)[0]
    quotient: Dim = 0
    remainder: Dim = 0
    while dividend != 0:
        monomial, count = terms(dividend)[0]
        times = count // lead_count
        if times and not Counter(lead) - Counter(monomial):
            rest = tuple(sorted((Counter(monomial) - Counter(lead)).elements()))
            step = _collect([(rest, times)])
            quotient, dividend = quotient + step, dividend - step * divisor
        else:
            step = _collect([(monomial, count)])
            remainder, dividend = remainder + step, dividend - step
    return quotient, remainder


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    if divisor == 0:
        return None
    if dividend == divisor:
        return 1
    quotient, remainder = divide(dividend, divisor)
    return quotient if remainder == 0 else None


def factors(sizes: Iterable[Dim]) -> list[Dim]:
    """Of their product: one number, the symbols, and the sums."""
    number, rest = 1, list[Dim]()
    for size in sizes:
        match terms(size):
            case ((monomial, count),):
                number *= count
                rest += map(symbol, monomial)
            case _:
                rest.append(size)
    return [number, *rest]


def simplest_equation(first: Dim, second: Dim) -> tuple[Dim, Dim]:
    """Both sides of `first == second`, without the terms and then the factors that they share."""
    parts = terms(first - second)
    if not parts:
        return 0, 0
    sides = [(m, c) for m, c in parts if c > 0], [(m, -c) for m, c in parts if c < 0]
    if not all(sides):  # It would say that a size is 0.
        return 0, 0
    shared = reduce(operator.and_, (Counter(monomial) for monomial, _ in parts))
    times = math.gcd(*(count for _, count in parts))
    left, right = (
        _collect((tuple(sorted((Counter(m) - shared).elements())), c // times) for m, c in side)
        for side in sides
    )
    return left, right
