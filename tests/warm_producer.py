"""The producer `traced`, forked for each order from a process that has imported its libraries.

It cannot share a test's process, which has transformers 4, and importing takes longer than a tiny
job. Tests of the service start the real process.
"""

import os
import signal
import subprocess
import sys
import tempfile
from importlib import import_module

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.contract.orders import MESSAGE, Failed
from onnxkiln_workers.exporters.__main__ import main
from onnxkiln_workers.exporters.checkpoint.transformers5 import environment
from onnxkiln_workers.pipeline.runtime.process import Died, serve
from onnxkiln_workers.startup import loading_libraries


class WarmProducer:
    def __init__(self):
        self._process = self._variables = None

    def carry_out(self, order, emit):
        self._start()
        try:
            print(order.model_dump_json(), file=self._process.stdin, flush=True)
            failed = None
            while (line := self._process.stdout.readline()).startswith("{"):
                if isinstance(message := MESSAGE.validate_json(line), Failed):
                    failed = message.error
                else:
                    emit(message)
            status = int(line)
        except BaseException:
            self.close()  # Or the next order would get this one's messages.
            raise
        if failed:
            raise KilnError(failed.code, failed.message)
        if status:
            raise Died(status)

    def close(self):
        if self._process:
            with self._process:
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process = None

    def _start(self):
        """Anew if a test has changed a variable: libraries read them when they are imported."""
        variables = environment.variables() | {"PWD": os.getcwd()}  # noqa: PTH109
        variables.pop("PYTEST_CURRENT_TEST", None)
        if self._process and variables == self._variables:
            return
        self.close()
        self._variables = variables
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=variables,
            encoding="utf-8",
            start_new_session=True,
        )


def fork_for_each_order():
    """Each line is an order. Its messages are followed by a line with the fork's exit status."""
    with loading_libraries():
        import_module("onnxkiln_workers.exporters.traced.producer")
    while order := sys.stdin.buffer.readline():
        if not (fork := os.fork()):
            with tempfile.TemporaryFile(buffering=0) as file:
                file.write(order)
                file.seek(0)
                os.dup2(file.fileno(), 0)
            serve(main)
        print(os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]), flush=True)


if __name__ == "__main__":
    fork_for_each_order()
