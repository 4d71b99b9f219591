"""The pipeline's and a producer's process: take one order, and explain whatever ends it."""

import errno
import faulthandler
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, disk_full
from onnxkiln_workers.contract.orders import Failed, Message, Result
from onnxkiln_workers.contract.progress import Emit
from onnxkiln_workers.contract.report import CheckFailed
from onnxkiln_workers.contract.secrets import hide_values
from onnxkiln_workers.contract.urls import hide_credentials
from onnxkiln_workers.pipeline.runtime.gpu_memory import OutOfGpuMemory

_MAX_CAUSE_CHARACTERS = 500
# These blame the model for any exception of a library, also for one that was the machine's fault.
_CATCH_ALLS = (ErrorCode.EXPORT_FAILED, ErrorCode.INVALID_MODEL_FILE, ErrorCode.UNRUNNABLE_MODEL)
# PyTorch, onnxruntime and safetensors raise their general exceptions for both; only the text tells.
_NO_MEMORY = re.compile(
    r"can(no|')t allocate memory|failed to allocate memory|bad_alloc|out of memory", re.IGNORECASE
)
_NO_SPACE = re.compile("|".join(map(os.strerror, (errno.ENOSPC, errno.EDQUOT))))


class Died(BaseException):
    """A producer's process ended without a word."""

    def __init__(self, status: int) -> None:
        self.status = status


def serve(carry_out: Callable[[bytes, Emit], Result | None]) -> NoReturn:
    """Read the order from standard input, and write a line to standard output for each message."""
    # Libraries print, also from C. Keep the real standard output for messages alone.
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    faulthandler.enable()
    lock = threading.Lock()

    def send(message: Message) -> None:
        with lock:
            channel.write(message.model_dump_json().encode() + b"\n")
            channel.flush()

    result = None
    try:
        if order := sys.stdin.buffer.read():  # There is none if the parent died first.
            result = carry_out(order, send)
    except Died as death:  # The same end, so that the worker tells a kill from a crash as ever.
        if death.status < 0:
            os.kill(os.getpid(), -death.status)
        os._exit(1)
    except Exception as error:
        sys.stderr.write(without_secrets(traceback.format_exc()))
        report = error.report if isinstance(error, CheckFailed) else None
        result = Failed(error=explain(error).info, report=report)
    sys.stdout.flush()
    if result is not None:
        send(result)
    os._exit(0)  # Tearing PyTorch down takes a second.


def explain(error: Exception) -> KilnError:
    for cause in _chain(error):
        if isinstance(cause, OutOfGpuMemory):
            return cause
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
            return disk_full("The")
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


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and cause not in chain:
        chain.append(cause)
    return chain
