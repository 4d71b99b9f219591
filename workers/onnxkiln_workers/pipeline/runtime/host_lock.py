"""Keep a host quiet while it benchmarks: heavy stages share one lock, a benchmark takes it whole.

`flock` alone lets overlapping heavy stages keep a benchmark waiting for ever. So everyone passes
a turnstile first, and a benchmark blocks the turnstile while it waits. The kernel frees both
locks when their holder dies.
"""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.progress import Emit, Log

SETTING = "ONNXKILN_BENCHMARK_LOCK"
# Not `tempfile.gettempdir()`: that differs between users and jobs, and the lock is the host's.
DEFAULT_PATH = "/tmp/onnxkiln-benchmark.lock"

_thread = threading.local()


@contextmanager
def heavy_work(emit: Emit) -> Iterator[None]:
    """Run beside other heavy work, but never beside a benchmark."""
    yield from _hold(fcntl.LOCK_SH, emit, "Waiting for another job's benchmark to end.")


@contextmanager
def quiet_host(emit: Emit) -> Iterator[None]:
    """Run alone. Inside `heavy_work`, the share is given up first, or two would deadlock."""
    yield from _hold(fcntl.LOCK_EX, emit, "Waiting for other jobs on this host to pause.")


def _hold(mode: int, emit: Emit, waiting: str) -> Iterator[None]:
    lock, held = getattr(_thread, "holds", (None, None))
    with ExitStack() as stack:
        if held not in (mode, fcntl.LOCK_EX):
            stack.callback(setattr, _thread, "holds", (lock, held))
            if lock is None:
                lock = stack.enter_context(_opened(""))
            else:
                fcntl.flock(lock, fcntl.LOCK_UN)
                stack.callback(fcntl.flock, lock, fcntl.LOCK_SH)
            _take(lock, mode, emit, waiting)
            _thread.holds = lock, mode
        yield


def _take(lock: int, mode: int, emit: Emit, waiting: str) -> None:
    said = False
    with _opened(".turnstile") as turnstile:
        for descriptor, wanted in ((turnstile, fcntl.LOCK_EX), (lock, mode)):
            try:
                fcntl.flock(descriptor, wanted | fcntl.LOCK_NB)
            except BlockingIOError:
                if not said:
                    emit(Log(message=waiting))
                said = True
                fcntl.flock(descriptor, wanted)


@contextmanager
def _opened(suffix: str) -> Iterator[int]:
    path = Path((os.environ.get(SETTING) or DEFAULT_PATH) + suffix).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            path.chmod(0o644)  # whatever the umask, other users must be able to open it
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise KilnError(
            ErrorCode.INVALID_VALUE,
            f"The benchmark lock {path} cannot be opened ({error.strerror}). "
            f"Set {SETTING} to a file that every job on this host can create or read.",
        ) from error
    try:
        yield descriptor
    finally:
        # Explicitly: a forked child that shares the descriptor would otherwise keep the lock.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
