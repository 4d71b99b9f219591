"""Fetch onnxruntime-genai, and call `driver.py` in a process of its own."""

import json
import signal
import subprocess
from dataclasses import dataclass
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
from onnxkiln_workers.pipeline.runtime.other_runtimes import oldest_runtime
from onnxkiln_workers.pipeline.runtime.process import Died
from onnxkiln_workers.targets import Target
from onnxkiln_workers.targets.genai import ENGINE, ENGINE_RELEASE, OLDEST_ONNXRUNTIME

RUNTIME = f"{ENGINE} {ENGINE_RELEASE}"
_DRIVER = Path(__file__).with_name("driver.py")


class EngineError(Exception):
    """What the engine said, in one line."""


@dataclass(frozen=True)
class Engine:
    libraries: tuple[Path, ...]
    scratch: Path

    def call(self, function: str, folder: Path | None = None, **arguments: Any) -> Any:
        order, answer = self.scratch / "order.json", self.scratch / "answer.json"
        arguments |= {"folder": str(folder)} if folder else {}
        order.write_text(json.dumps([function, arguments]), "utf-8")
        release_free_memory()
        try:
            run_python(_DRIVER, order, answer, environment=variables_with(*self.libraries))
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


def fetch_engine(target: Target, scratch: Path) -> Engine:
    """On the target's oldest onnxruntime, or else on ours if the engine takes that."""
    if target.release is None and minor_of(onnxruntime.__version__) < OLDEST_ONNXRUNTIME:
        target = target.down_to(f"1.{OLDEST_ONNXRUNTIME}")
    oldest = oldest_runtime(target)
    library = installed(f"{ENGINE}-{ENGINE_RELEASE}", [f"{ENGINE}=={ENGINE_RELEASE}"])
    engine = Engine((library, oldest.folder) if oldest and oldest.folder else (library,), scratch)
    try:
        engine.call("start")
    except EngineError as error:
        raise NotInstalled(f"it does not start here: {error}") from None
    return engine
