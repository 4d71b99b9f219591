"""Any error becomes one line with its code, and an exit status."""

import sys
import traceback

import typer

from onnxkiln.library.failures import WrongUsage
from onnxkiln_workers.contract.errors import ErrorCode, KilnError, disk_full, is_disk_full
from onnxkiln_workers.reporting.captions import printable

FAILED = 1
WRONG_USAGE = 2


def report_failure(error: Exception, verbose: bool) -> int:
    if verbose and not isinstance(error, KilnError | typer.TyperException):
        traceback.print_exception(error)
    failure = _explain(error)
    print(f"error [{failure.code}]: {printable(failure.message)}", file=sys.stderr)
    return WRONG_USAGE if isinstance(failure, WrongUsage) else FAILED


def _explain(error: Exception) -> KilnError:
    if isinstance(error, KilnError):
        return error
    if isinstance(error, typer.TyperException):
        # Typer does not export the class.
        unknown = type(error).__name__ == "NoSuchOption"
        command = getattr(getattr(error, "ctx", None), "command_path", "onnxkiln")
        sentence = error.format_message()
        stop = "" if sentence.endswith((".", "?", ")")) else "."
        return WrongUsage(
            ErrorCode.UNKNOWN_FIELD if unknown else ErrorCode.INVALID_VALUE,
            f"{sentence}{stop} See '{command} --help'.",
        )
    if is_disk_full(error):
        return disk_full("The")
    return KilnError(
        ErrorCode.INTERNAL,
        f"onnxkiln met an error that it did not expect ({type(error).__name__}: {error}). "
        "Please report it.",
    )
