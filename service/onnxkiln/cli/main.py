"""The entry of the `onnxkiln` command. Nothing leaves it as a traceback."""

import sys


def main() -> None:
    try:
        from onnxkiln.cli.commands import app  # Here, so that an early Ctrl-C is caught too.

        status = app(prog_name="onnxkiln", standalone_mode=False)
    except KeyboardInterrupt:
        status = 130
    except Exception as error:
        from onnxkiln.cli.failures import report_failure

        status = report_failure(error, verbose="--verbose" in sys.argv)
    sys.exit(status)
