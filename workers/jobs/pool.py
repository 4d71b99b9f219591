"""The worker processes of `onnxkiln serve`: started with it, replaced when they die."""

import logging
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_COMMAND = (sys.executable, "-P", "-m", "workers.jobs")
_POLL_SECONDS = 0.25
# Keeps a worker that cannot start from filling the log.
_RESTART_SECONDS = 2
_STOP_SECONDS = 30

log = logging.getLogger(__name__)


@contextmanager
def worker_pool(size: int) -> Iterator[None]:
    stopping = threading.Event()
    keepers = [threading.Thread(target=_keep_one, args=[stopping]) for _ in range(size)]
    for keeper in keepers:
        keeper.start()
    try:
        yield
    finally:
        stopping.set()
        for keeper in keepers:
            keeper.join()


def _keep_one(stopping: threading.Event) -> None:
    while not stopping.is_set():
        # In its own session, so that Ctrl-C reaches the server alone, which then stops it.
        with subprocess.Popen(_COMMAND, stdin=subprocess.PIPE, start_new_session=True) as worker:
            while worker.poll() is None and not stopping.wait(_POLL_SECONDS):
                pass
            worker.terminate()
            try:
                worker.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                worker.kill()
        if not stopping.wait(_RESTART_SECONDS):
            log.warning("A worker ended with status %d; starting another.", worker.returncode)
