"""Run one order in a child process group, so that whatever happens to it ends only that order."""

import logging
import os
import re
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil

from onnxkiln_workers.contract.errors import ErrorCode, ErrorInfo, KilnError
from onnxkiln_workers.contract.orders import MESSAGE, Abilities, Failed, Order, Result
from onnxkiln_workers.contract.progress import Emit
from onnxkiln_workers.jobs.worker.environment import child_environment, hide_secrets, hide_tokens
from onnxkiln_workers.jobs.worker.steps import StepPacer

VMSTAT = Path("/proc/vmstat")
# Finding a process's children reads all of /proc.
_LOOK_SECONDS = 0.5
# -P: the caller's folder may hold a module that is named like a library.
_COMMAND = (sys.executable, "-P", "-m", "onnxkiln_workers.pipeline")
# Waits for its standard input to close, which the kernel does when the parent dies. A thread in
# the child could not do this while a library holds the interpreter's lock.
_GUARD = 'read _; kill -s KILL -- "-$1"; sleep 1; rm -rf -- "$2"'
_POLL_SECONDS = 0.25
_LOG_NAME = "child.log"
_LOG_TAIL_BYTES = 8192
_PROBE = (sys.executable, "-P", "-m", "onnxkiln_workers.exporters.abilities")
# Loading CUDA's libraries from a cold disk is slow, but a driver may also hang.
_PROBE_SECONDS = 120

log = logging.getLogger(__name__)


class MemoryLimit:
    """A limit on address space would not do: CUDA and the allocators reserve far more than they
    use."""

    def __init__(self, pid: int, limit_bytes: int | None) -> None:
        self._pid, self._limit = pid, limit_bytes
        self._next_look = 0.0
        self._kills = _kills_for_memory()
        with suppress(OSError):  # If the system must kill, let it be this process, not its worker.
            Path(f"/proc/{pid}/oom_score_adj").write_text("1000")

    def check(self) -> None:
        if self._limit is None or time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _LOOK_SECONDS
        if (used := self._used()) > self._limit:
            raise KilnError(
                ErrorCode.OUT_OF_MEMORY,
                f"The job used {used / 1e6:,.0f} MB of memory, past its limit of "
                f"{self._limit / 1e6:,.0f} MB. Use smaller workloads, or raise "
                "ONNXKILN_JOB_MEMORY_BYTES.",
            )

    def system_ran_out(self) -> bool:
        return _kills_for_memory() > self._kills

    def _used(self) -> int:
        """Without mapped files, such as weights, which the system can drop and read again."""
        used = 0
        with suppress(psutil.Error):
            child = psutil.Process(self._pid)
            for process in (child, *child.children(recursive=True)):
                with suppress(psutil.Error):
                    memory = process.memory_info()
                    used += memory.rss - getattr(memory, "shared", 0)
        return used


def _kills_for_memory() -> int:
    """Those for a container's limit count too."""
    with suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", VMSTAT.read_text(), re.MULTILINE):
            return int(found[1])
    return 0


class Killed(Failed):
    """Something outside killed the child, so another try may well succeed."""


def run_in_child(
    order: Order,
    scratch: Path,
    emit: Emit,
    checkpoint: Callable[[], None] = lambda: None,
    show_log: bool = False,
    memory_bytes: int | None = None,
) -> Result:
    """Return the child's result, with all its processes ended.

    `checkpoint` is called several times a second, and raises to stop the child. `scratch` takes
    the child's log and temporary files, and is removed if this process is killed.
    """
    temporary = scratch / "tmp"
    temporary.mkdir()
    with ExitStack() as stack:
        child = stack.enter_context(
            subprocess.Popen(
                _COMMAND,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=None if show_log else stack.enter_context((scratch / _LOG_NAME).open("wb")),
                env=child_environment(os.environ) | {"TMPDIR": str(temporary)},
                start_new_session=True,
            )
        )
        assert child.stdin is not None and child.stdout is not None
        memory, steps = MemoryLimit(child.pid, memory_bytes), StepPacer(emit, "starting")

        def watch() -> None:
            checkpoint()
            memory.check()
            steps.tick()

        with _ended_with_parent(child, scratch):
            with suppress(BrokenPipeError), child.stdin:
                child.stdin.write(order.model_dump_json().encode())
            for line in _lines(child, child.stdout, watch):
                message = MESSAGE.validate_json(hide_tokens(line))
                if isinstance(message, Result):
                    return message
                steps.hear(message)
        return _explain_exit(child.wait(), memory)


def find_abilities() -> Abilities:
    """Ask a process that has the pipeline's environment what it can run."""
    try:
        # In its own session, so that a Ctrl-C meant for the worker does not look like a fault.
        probe = subprocess.run(
            _PROBE,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=child_environment(os.environ),
            timeout=_PROBE_SECONDS,
            start_new_session=True,
        )
        output, errors = probe.stdout, probe.stderr
    except subprocess.TimeoutExpired as late:
        output, errors = late.stdout or b"", b"it did not answer in time"
    cause = hide_secrets(errors.decode(errors="replace")).strip().rpartition("\n")[2]
    for line in reversed(output.splitlines()):
        with suppress(ValueError):  # Libraries print too.
            found = Abilities.model_validate_json(line)
            if "onnxruntime-gpu" in found.versions and "cuda" not in found.providers:
                log.warning("This worker takes no CUDA jobs: %s", cause or "the probe crashed.")
            return found
    raise KilnError(
        ErrorCode.CRASHED,
        f"The pipeline's libraries cannot be loaded ({cause}). Install onnxkiln again.",
    )


def log_tail(scratch: Path) -> str:
    """The end of what the child's libraries printed, with the traceback if it failed."""
    with (scratch / _LOG_NAME).open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        return hide_secrets(file.read().decode(errors="replace")).strip()


@contextmanager
def _ended_with_parent(child: subprocess.Popen[bytes], scratch: Path) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            guard = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD, "onnxkiln-guard", str(child.pid), str(scratch)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={"PATH": os.environ.get("PATH", os.defpath)},
                start_new_session=True,
            )
            stack.enter_context(guard)
            stack.callback(guard.kill)
            yield
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)


def _lines(
    child: subprocess.Popen[bytes], pipe: IO[bytes], checkpoint: Callable[[], None]
) -> Iterator[str]:
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    pending = b""
    while True:
        checkpoint()
        # A process that the child forked may hold the pipe open, so watch the child too.
        exited = child.poll() is not None
        if not poller.poll(0 if exited else _POLL_SECONDS * 1000):
            if exited:
                return
        elif chunk := os.read(pipe.fileno(), 1 << 16):
            *lines, pending = (pending + chunk).split(b"\n")
            yield from (line.decode() for line in lines)
        else:
            # The pipe closes just before the exit; let it finish, so that its status is its own.
            with suppress(subprocess.TimeoutExpired):
                child.wait(_POLL_SECONDS)
                return


def _explain_exit(status: int, memory: MemoryLimit) -> Failed:
    advice = "Run it again with more memory, or with smaller workloads."
    if status == -signal.SIGKILL and memory.system_ran_out():
        message = f"The system ran out of memory, and killed the pipeline's process. {advice}"
        return Failed(error=ErrorInfo(code=ErrorCode.OUT_OF_MEMORY, message=message))
    if status == -signal.SIGKILL:
        message = f"The pipeline's process was killed, perhaps because memory ran out. {advice}"
        return Killed(error=ErrorInfo(code=ErrorCode.CRASHED, message=message))
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    message = (
        f"The pipeline's process crashed ({how}). Run it again; if it repeats, please "
        "report it, with the worker's log or the output of --verbose."
    )
    return Failed(error=ErrorInfo(code=ErrorCode.CRASHED, message=message))
