"""Failures that a run here and a job on a service have in common."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.gates import GateResult


class WrongUsage(KilnError):
    """A mistake that was found before any work began."""


@contextmanager
def checking_usage() -> Iterator[None]:
    try:
        yield
    except KilnError as error:
        raise WrongUsage(error.code, error.message) from error


def missed_gates(gates: Sequence[GateResult]) -> KilnError:
    failed = [gate for gate in gates if gate.verdict == "failed"]
    is_noise = failed and all(gate.undecided for gate in failed)
    cause = "Noise left a gate undecided." if is_noise else "The artifact missed a gate."
    details = (f"{gate.gate}: {gate.message}" for gate in failed)
    return KilnError(ErrorCode.GATE_FAILED, " ".join([cause, *details]))


def is_posix() -> bool:
    """The pipeline needs process groups and file locks, which Windows lacks."""
    return hasattr(os, "killpg")


def require_posix(what: str) -> None:
    if not is_posix():
        raise WrongUsage(
            ErrorCode.UNSUPPORTED_PLATFORM,
            f"{what} needs Linux, macOS or WSL. From Windows, send the job to a service with "
            "`onnxkiln submit` or `onnxkiln.Client`.",
        )
