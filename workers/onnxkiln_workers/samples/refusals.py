"""The errors of this package, and the limits that more than one reader holds."""

from collections.abc import Sequence

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.samples import SampleLimits

_SHOWN_CHARACTERS, _SHOWN_NAMES = 60, 8


def invalid(message: str) -> KilnError:
    return KilnError(ErrorCode.INVALID_SAMPLES, message)


def shown(name: str) -> str:
    """A user's name for a file or column. Its end says the most."""
    return repr(name if len(name) <= _SHOWN_CHARACTERS else "..." + name[-_SHOWN_CHARACTERS:])


def listed(names: Sequence[str], most: int = _SHOWN_NAMES) -> str:
    more = len(names) - most
    return ", ".join(map(shown, names[:most])) + (f" and {more:,} more" if more > 0 else "")


def check_count(count: int, limits: SampleLimits) -> None:
    if count > limits.count:
        raise invalid(
            f"There are more than {limits.count:,} samples, the limit of ONNXKILN_MAX_SAMPLES. "
            "A few hundred are enough."
        )


def check_bytes(count: int, limits: SampleLimits) -> None:
    if count > limits.bytes:
        raise invalid(
            f"The samples take more than {limits.bytes:,} bytes, the limit of "
            "ONNXKILN_MAX_SAMPLES_BYTES. Use fewer or smaller ones."
        )
