"""Run one order in a child process group, so that whatever happens to it ends only that order."""

import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from workers.contract.errors import ErrorCode, ErrorInfo
from workers.contract.orders import MESSAGE, Failed, Order, Result
from workers.contract.progress import Emit
from workers.jobs.environment import child_environment, hide_tokens

# -P: `workers` is a common name, and the caller's folder may hold another.
_COMMAND = (sys.executable, "-P", "-m", "workers.pipeline")
# Waits for its standard input to close, which the kernel does when the parent dies. A thread in
# the child could not do this while a library holds the interpreter's lock.
_GUARD = 'read _; kill -s KILL -- "-$1"; sleep 1; rm -rf -- "$2"'
_POLL_SECONDS = 0.25
_LOG_NAME = "child.log"
_LOG_TAIL_BYTES = 8192


def run_in_child(
    order: Order,
    scratch: Path,
    emit: Emit,
    checkpoint: Callable[[], None] = lambda: None,
    show_log: bool = False,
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
        with _ended_with_parent(child, scratch):
            with suppress(BrokenPipeError), child.stdin:
                child.stdin.write(order.model_dump_json().encode())
            for line in _lines(child, child.stdout, checkpoint):
                message = MESSAGE.validate_json(hide_tokens(line))
                if isinstance(message, Result):
                    return message
                emit(message)
        return Failed(error=_explain_exit(child.wait()))


def log_tail(scratch: Path) -> str:
    """The end of what the child's libraries printed, with the traceback if it failed."""
    with (scratch / _LOG_NAME).open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        return hide_tokens(log.read().decode(errors="replace")).strip()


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


def _explain_exit(status: int) -> ErrorInfo:
    if status == -signal.SIGKILL:
        message = (
            "The pipeline's process was killed, which the system does when memory runs out. "
            "Run it again with more memory, or with smaller workloads."
        )
    else:
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        message = (
            f"The pipeline's process crashed ({how}). Run it again; if it repeats, please "
            "report it, with the worker's log or the output of --verbose."
        )
    return ErrorInfo(code=ErrorCode.CRASHED, message=message)
