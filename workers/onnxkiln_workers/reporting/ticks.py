"""Round numbers for an axis."""

import math
from collections.abc import Sequence


def round_ticks(values: Sequence[float]) -> list[float]:
    """About five, evenly spaced, from at most the least value to at least the greatest."""
    low, high = min(values), max(values)
    rough = (high - low or abs(high) or 1) / 4
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    last = max(math.ceil(high / step), first + 1)
    return [index * step for index in range(first, last + 1)]
