"""Have a producer write a bundle, and call it back. Its process ends after each order."""

import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.contract.orders import MESSAGE, Failed, Result
from onnxkiln_workers.contract.progress import Emit
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.exporters.bundle.orders import Noise, ProducerOrder, Usage
from onnxkiln_workers.exporters.checkpoint.transformers5 import environment
from onnxkiln_workers.pipeline.runtime.machine import release_free_memory
from onnxkiln_workers.pipeline.runtime.process import Died

_COMMAND = (sys.executable, "-P", "-m", "onnxkiln_workers.exporters")


@dataclass(frozen=True)
class ProducerProcess:
    order: ProducerOrder
    emit: Emit

    def produce(self) -> Bundle:
        return self._ask()

    def measure_noise(self, cases: Sequence[str]) -> Noise:
        return self._ask(action="measure_noise", cases=list(cases)).read("noise", Noise)

    def use(self, folder: Path, exact: bool) -> Usage:
        return self._ask(action="use", folder=folder, exact=exact).read("usage", Usage)

    def _ask(self, **changes: object) -> Bundle:
        release_free_memory()
        carry_out(self.order.model_copy(update=changes), self.emit)
        return Bundle(self.order.bundle)


def carry_out(order: ProducerOrder, emit: Emit) -> None:
    """In this process's group, so that whatever ends or limits a run does so for both."""
    variables = environment.variables() if order.producer == "traced" else None
    pipe = subprocess.PIPE
    with subprocess.Popen(_COMMAND, stdin=pipe, stdout=pipe, env=variables) as process:
        assert process.stdin is not None and process.stdout is not None
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(order.model_dump_json().encode())
        for message in map(MESSAGE.validate_json, process.stdout):
            if isinstance(message, Failed):
                raise KilnError(message.error.code, message.error.message)
            assert not isinstance(message, Result)
            emit(message)
    if process.returncode:
        raise Died(process.returncode)
