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


def error_and_bound(error: float, bound: float) -> tuple[str, str]:
    """A computed bound is not worth all its digits, so both get as many as tell them apart."""
    for digits in range(1, 17):
        texts = f"{error:.{digits}e}", f"{bound:.{digits}e}"
        if texts[0] != texts[1] or error == bound:
            break
    return texts
