"""Find the passes that break parity, and build the result without them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from onnxkiln_workers.contract.errors import KilnError, one_line
from onnxkiln_workers.contract.graphs import PassName
from onnxkiln_workers.contract.measurements import Parity
from onnxkiln_workers.contract.report import DroppedPass

T = TypeVar("T")
Attempt = Callable[[Sequence[PassName]], tuple[T, Parity]]


@dataclass(frozen=True)
class Sound(Generic[T]):
    result: T
    # Failed only if the graph disagrees with no pass at all.
    parity: Parity
    passes: tuple[PassName, ...]
    dropped: list[DroppedPass]


def keep_sound_passes(names: Sequence[PassName], attempt: Attempt[T]) -> Sound[T]:
    """Try all passes; if that fails, start from none and keep each that holds parity.

    `attempt` builds from the untouched input with the given passes and checks the result. Its
    last call is the one returned, so every call may write to the same place.
    """
    everything = tuple(names)
    first = try_passes(attempt, everything) if everything else "no pass was asked for"
    if not isinstance(first, str):
        return Sound(*first, everything, [])
    result, parity = attempt(())
    if not parity.passed:
        return Sound(result, parity, (), [])

    kept: tuple[PassName, ...] = ()
    dropped = []
    stale = False
    for name in everything:
        trial = (*kept, name)
        outcome = first if trial == everything else try_passes(attempt, trial)
        if isinstance(outcome, str):
            dropped.append(DroppedPass(name=name, reason=outcome))
            stale = stale or trial != everything
        else:
            kept, (result, parity), stale = trial, outcome, False
    if stale:
        result, parity = attempt(kept)
    return Sound(result, parity, kept, dropped)


def try_passes(attempt: Attempt[T], names: tuple[PassName, ...]) -> tuple[T, Parity] | str:
    """The result, or why there is none."""
    try:
        result, parity = attempt(names)
    except (KilnError, OSError, MemoryError):
        raise  # the machine's fault, or the request's; not a pass's
    except Exception as error:
        return f"It raised {type(error).__name__}: {one_line(error)}"
    return (result, parity) if parity.passed else f"It broke parity. {parity.failure}"
