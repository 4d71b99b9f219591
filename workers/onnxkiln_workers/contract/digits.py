"""Round a figure no further than keeps it on its own side of a limit."""

from decimal import Decimal
from typing import Literal


def beside(value: float, limit: float, digits: int, kind: Literal["f", "e", "g"]) -> str:
    """With `digits`, or as many more as it takes. The limit beside itself is written in full."""
    for more in range(digits, 17):
        shown = float(text := f"{value:.{more}{kind}}")
        if (shown < limit, shown > limit) == (value < limit, value > limit):
            return text
    return repr(value)


def shifted(value: float, places: int) -> float:
    """Times a power of ten, exactly: 0.07 * 100 is 7.000000000000001."""
    return float(Decimal(str(value)).scaleb(places))


def scientific(value: float, digits: int = 1) -> str:
    return f"{value:.{digits}e}".replace("e-0", "e-") if value else "0"


def digits_between(one: float, other: float) -> int:
    """For a computed limit, which is not worth all its digits: the fewest that tell two apart."""
    return next((n for n in range(1, 17) if scientific(one, n) != scientific(other, n)), 1)
