"""Hand model types to trial processes, one for each core."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from typing import Any

from onnxkiln_workers.exporters.checkpoint.transformers5 import environment

Result = dict[str, Any]
_ROOT = Path(__file__).parents[2]
_LIST = "import transformers; print(*sorted(transformers.CONFIG_MAPPING))"


def all_types() -> list[str]:
    command = [sys.executable, "-c", _LIST]
    return subprocess.check_output(command, env=environment.variables(), text=True).split()


def sweep(types: Sequence[str], cores: int) -> Iterator[Result]:
    with TemporaryDirectory() as folder:
        left = []
        for result in _trials(types, cores, folder, environment.variables()):
            if result.get("left"):
                left.append(result["type"])
            else:
                yield result
        if left:
            yield from _trials(left, cores, folder, {**os.environ, "HF_HUB_OFFLINE": "1"})


def _trials(
    types: Sequence[str], cores: int, folder: str, variables: dict[str, str]
) -> Iterator[Result]:
    idle: SimpleQueue[subprocess.Popen[str]] = SimpleQueue()

    def ask(model_type: str) -> Result:
        process = idle.get()
        try:
            assert process.stdin is not None and process.stdout is not None
            print(model_type, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())
        finally:
            idle.put(process)

    with ExitStack() as running:
        for core in range(cores):
            process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.coverage.trial", folder, str(core)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=_ROOT,
                env=variables,
                text=True,
            )
            idle.put(running.enter_context(process))
        yield from running.enter_context(ThreadPoolExecutor(cores)).map(ask, types)
