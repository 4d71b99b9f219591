"""The entry of the `onnxkiln` command. Nothing leaves it as a traceback."""

import io
import sys


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # On Windows a pipe is not UTF-8.
    try:
        from onnxkiln.cli.commands import app  # Here, so that an early Ctrl-C is caught too.

        if _works_locally(sys.argv[1:]):
            from onnxkiln.library.failures import require_posix

            require_posix("Every command but `submit`")
        status = app(prog_name="onnxkiln", standalone_mode=False)
    except KeyboardInterrupt:
        status = 130
    except Exception as error:
        from onnxkiln.cli.failures import report_failure

        status = report_failure(error, verbose="--verbose" in sys.argv)
    sys.exit(status)


def _works_locally(arguments: list[str]) -> bool:
    """Whether they name a command that does its work on this machine, and not for its help."""
    names_a_command = bool(arguments) and not arguments[0].startswith("-")
    return names_a_command and arguments[0] != "submit" and not {"-h", "--help"} & set(arguments)
