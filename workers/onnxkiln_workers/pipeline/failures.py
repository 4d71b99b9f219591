"""Turn whatever ended a run into an error for its user."""

import errno
import os
import re
from collections.abc import Iterator

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.secrets import hide_values
from onnxkiln_workers.contract.urls import hide_credentials

_MAX_CAUSE_CHARACTERS = 500
# These blame the model for any exception of a library, also for one that was the machine's fault.
_CATCH_ALLS = (ErrorCode.EXPORT_FAILED, ErrorCode.INVALID_MODEL_FILE, ErrorCode.UNRUNNABLE_MODEL)
# PyTorch, onnxruntime and safetensors raise their general exceptions for both; only the text tells.
_NO_MEMORY = re.compile(
    r"can(no|')t allocate memory|failed to allocate memory|bad_alloc|out of memory", re.IGNORECASE
)
_NO_SPACE = re.compile("|".join(map(os.strerror, (errno.ENOSPC, errno.EDQUOT))))


def explain(error: Exception) -> KilnError:
    if isinstance(error, KilnError) and error.code not in _CATCH_ALLS:
        return error
    for cause in _chain(error):
        if isinstance(cause, KilnError):  # Its text may quote a name that the user chose.
            continue
        if isinstance(cause, MemoryError) or _NO_MEMORY.search(str(cause)):
            return KilnError(
                ErrorCode.OUT_OF_MEMORY,
                "The run is out of memory. Use a machine with more, or smaller workloads.",
            )
        if _NO_SPACE.search(str(cause)):
            message = "The disk is full. Free some space and run it again."
            return KilnError(ErrorCode.DISK_FULL, message)
    if isinstance(error, KilnError):
        return error
    text = " ".join(without_secrets(f"{type(error).__name__}: {error}").split())
    return KilnError(
        ErrorCode.INTERNAL,
        f"onnxkiln met an error that it did not expect ({text[:_MAX_CAUSE_CHARACTERS]}). Please "
        "report it, with the worker's log or the output of --verbose.",
    )


def without_secrets(text: str) -> str:
    """A failed download's exception quotes its signed URL."""
    return hide_values(hide_credentials(text), os.environ)


def _chain(error: BaseException) -> Iterator[BaseException]:
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        yield cause
        seen.append(cause)
        cause = cause.__cause__
