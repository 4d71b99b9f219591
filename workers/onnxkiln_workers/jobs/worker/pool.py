"""The worker processes of `onnxkiln serve`: started with it, replaced when they die."""

import logging
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from onnxkiln_workers.jobs.publish.admission import TOKEN

_COMMAND = (sys.executable, "-P", "-m", "onnxkiln_workers.jobs.worker")
_POLL_SECONDS = 0.25
# Keeps a worker that cannot start from filling the log.
_RESTART_SECONDS = 2
_STOP_SECONDS = 30
_START_SECONDS = 60

log = logging.getLogger(__name__)


@contextmanager
def worker_pool(size: int) -> Iterator[None]:
    """Enters once they are ready, so that the first request finds out what they can run."""
    stopping, started = threading.Event(), [threading.Event() for _ in range(size)]
    keepers = [threading.Thread(target=_keep_one, args=[stopping, one]) for one in started]
    for keeper in keepers:
        keeper.start()
    try:
        deadline = time.monotonic() + _START_SECONDS
        for one in started:
            one.wait(max(0, deadline - time.monotonic()))
        yield
    finally:
        stopping.set()
        for keeper in keepers:
            keeper.join()


def _keep_one(stopping: threading.Event, started: threading.Event) -> None:
    # A model's own code could read its worker's environment.
    environment = {name: value for name, value in os.environ.items() if name.upper() != TOKEN}
    while not stopping.is_set():
        # In its own session, so that Ctrl-C reaches the server alone, which then stops it.
        with subprocess.Popen(
            _COMMAND,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,
        ) as worker:
            assert worker.stdout is not None
            while worker.poll() is None and not stopping.wait(_POLL_SECONDS):
                if not started.is_set() and select.select([worker.stdout], [], [], 0)[0]:
                    started.set()
            started.set()
            worker.terminate()
            try:
                worker.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                worker.kill()
        if not stopping.wait(_RESTART_SECONDS):
            log.warning("A worker ended with status %d; starting another.", worker.returncode)
