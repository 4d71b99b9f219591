"""Fetch onnxruntime-genai, and call `driver.py` in a process of its own."""

import json
import os
import signal
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnxruntime

from onnxkiln_workers.contract.errors import one_line
from onnxkiln_workers.contract.targets import minor_of
from onnxkiln_workers.pipeline.runtime.libraries import (
    NotInstalled,
    installed,
    run_python,
    variables_with,
)
from onnxkiln_workers.pipeline.runtime.machine import release_free_memory
from onnxkiln_workers.pipeline.runtime.process import Died
from onnxkiln_workers.targets.genai import ENGINE, ENGINE_RELEASE, OLDEST_ONNXRUNTIME

RUNTIME = f"{ENGINE} {ENGINE_RELEASE}"
_DRIVER = Path(__file__).with_name("driver.py")


class EngineError(Exception):
    """What the engine said, in one line."""


@dataclass(frozen=True)
class Engine:
    variables: dict[str, str]  # of its process
    scratch: Path

    def beside(self, library: Path) -> "Engine":
        path = os.pathsep.join([str(library), self.variables["PYTHONPATH"]])
        return replace(self, variables=self.variables | {"PYTHONPATH": path})

    def call(self, function: str, folder: Path | None = None, **arguments: Any) -> Any:
        order, answer = self.scratch / "order.json", self.scratch / "answer.json"
        arguments |= {"folder": str(folder)} if folder else {}
        order.write_text(json.dumps([function, arguments]), "utf-8")
        release_free_memory()
        try:
            run_python(_DRIVER, order, answer, environment=self.variables)
        except subprocess.CalledProcessError as error:
            if error.returncode == -signal.SIGKILL:  # for memory, which is no fault of the graph
                raise Died(error.returncode) from None
            said = error.stderr.strip().splitlines() if error.returncode > 0 else []
            result = {"error": said[-1] if said else f"it crashed with status {error.returncode}"}
        else:
            result = json.loads(answer.read_text("utf-8"))
        if "error" in result:
            cause = result["error"].replace(str(folder or self.scratch), ".")
            raise EngineError(one_line(Exception(cause)))
        return result["value"]


def fetch_engine(release: str | None, scratch: Path) -> Engine:
    """With this release of onnxruntime, or else with ours if the engine takes it."""
    if release is None and minor_of(onnxruntime.__version__) < OLDEST_ONNXRUNTIME:
        release = f"1.{OLDEST_ONNXRUNTIME}"
    pins = [f"{ENGINE}=={ENGINE_RELEASE}", *([f"onnxruntime=={release}"] if release else [])]
    engine = Engine(variables_with(installed(f"{ENGINE}-{ENGINE_RELEASE}", pins)), scratch)
    try:
        engine.call("start")
    except EngineError as error:
        raise NotInstalled(f"it does not start here ({error})") from None
    return engine
