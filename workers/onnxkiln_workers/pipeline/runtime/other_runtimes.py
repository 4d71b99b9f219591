"""Sessions with a process each: in an older onnxruntime, in OpenVINO, or in ours on a GPU."""

import pickle
import re
import signal
import subprocess
import sys
import weakref
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import onnxruntime as ort

from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.pipeline.runtime import libraries
from onnxkiln_workers.pipeline.runtime.sessions import CPU
from onnxkiln_workers.targets import Target

OPENVINO = "2026.5.1"
# The first wheel of each line, where that is not .0.
_FIRST_WHEELS = {"1.24": "1.24.1"}
_COMMAND = (sys.executable, "-P", "-m", "onnxkiln_workers.pipeline.runtime.session_server")
# After these errors of CUDA's, every call in the process fails.
_SPOILS_THE_PROCESS = re.compile(
    "illegal (memory access|instruction)|misaligned address|launch failure|device-side assert"
)

Engine = Literal["onnxruntime", "OpenVINO"]


@dataclass(frozen=True)
class Runtime:
    engine: Engine
    version: str
    folder: Path | None = None  # None for the one that this process has, and for a missing one
    missing: str | None = None  # why

    @property
    def name(self) -> str:
        return f"{self.engine} {self.version}"


OUR_OWN = Runtime("onnxruntime", ort.__version__)


def oldest_runtime(target: Target) -> Runtime | None:
    """The onnxruntime in which the target wants the artifact to be right."""
    if (release := target.release) is None:
        return None
    version = release if release.count(".") == 2 else _FIRST_WHEELS.get(release, f"{release}.0")
    if version == ort.__version__:
        return OUR_OWN
    package = "onnxruntime-gpu" if target.provider == "cuda" else "onnxruntime"
    return _fetched("onnxruntime", package, version)


def openvino() -> Runtime:
    """Without its dependencies, of which one sends telemetry."""
    return _fetched("OpenVINO", "openvino", OPENVINO)


@cache
def _fetched(engine: Engine, package: str, version: str) -> Runtime:
    try:
        folder = libraries.installed(f"{package}-{version}", [f"{package}=={version}"])
    except libraries.NotInstalled as error:
        return Runtime(engine, version, missing=f"It could not be installed ({error}).")
    return Runtime(engine, version, folder)


@dataclass(frozen=True)
class Port:
    name: str
    type: str


class RemoteSession:
    """What `GraphRunner` uses of an InferenceSession. Its errors and its crash are raised here."""

    def __init__(
        self, path: Path, provider: Provider, runtime: Runtime, max_bytes: int | None = None
    ) -> None:
        assert runtime.missing is None
        self._runtime, self._opening = runtime, (runtime.engine, path, provider, max_bytes)
        self._start()

    def _start(self) -> None:
        runtime, pipe = self._runtime, subprocess.PIPE
        variables = libraries.variables_with(*filter(None, [runtime.folder]))
        self._process = subprocess.Popen(_COMMAND, stdin=pipe, stdout=pipe, env=variables)
        self._end = weakref.finalize(self, _end, self._process)
        version, *self._ports = self._ask(self._opening)
        assert version.startswith(runtime.version), f"{runtime.name} turned out as {version}"

    def get_inputs(self) -> list[Port]:
        return self._ports[0]

    def get_overridable_initializers(self) -> list[Port]:
        return self._ports[1]

    def get_outputs(self) -> list[Port]:
        return self._ports[2]

    def get_providers(self) -> list[str]:
        return [CPU]  # Its tensors come and go in the host's memory.

    def run(self, _names: None, feed: dict[str, Any]) -> list[Any]:
        if not self._end.alive:
            self._start()
        try:
            return self._ask(feed)
        except RuntimeError as error:
            if _SPOILS_THE_PROCESS.search(str(error)):
                self._end()
            raise

    def _ask(self, message: object) -> Any:
        process = self._process
        assert process.stdin is not None and process.stdout is not None
        try:
            pickle.dump(message, process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            answer = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            if (status := process.wait()) == -signal.SIGKILL:  # by the kernel, for want of memory
                raise MemoryError from None
            raise RuntimeError(f"its process ended with status {status}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
