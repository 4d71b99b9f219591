"""Watch over a running attempt: pass on its progress, and notice when it must end."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.progress import Progress
from onnxkiln_workers.jobs.db.database import OUTAGE
from onnxkiln_workers.jobs.queue.attempts import Attempt
from onnxkiln_workers.jobs.retry import PAUSE_SECONDS, retry_outages
from onnxkiln_workers.jobs.worker.steps import StepPacer

# A finished artifact is worth a long wait, but a storage that stays away must come to light.
_STORAGE_RETRY_SECONDS = 600

T = TypeVar("T")


class Stopping(Exception):
    """The worker has been told to stop."""


class Watch:
    """While the database is away the work goes on, and its progress waits here."""

    def __init__(self, attempt: Attempt, stopping: threading.Event, limit_seconds: float) -> None:
        self._attempt, self._stopping, self._limit = attempt, stopping, limit_seconds
        self._deadline = time.monotonic() + limit_seconds
        self._backlog: deque[Progress] = deque()
        self._next_try = 0.0

    def record(self, progress: Progress) -> None:
        self._backlog.append(progress)
        self._consult()

    def flush(self) -> None:
        while self._backlog:
            self._attempt.record(self._backlog[0])
            self._backlog.popleft()

    def checkpoint(self) -> None:
        """Raises if the attempt must end."""
        self._consult()
        if time.monotonic() > self._deadline:
            raise KilnError(
                ErrorCode.TIMED_OUT,
                f"The job ran past its limit of {self._limit:g} seconds. Use fewer or smaller "
                "workloads, or raise ONNXKILN_JOB_TIMEOUT_SECONDS.",
            )

    def during(self, name: str) -> Callable[[], None]:
        """A checkpoint for a step of the worker's own, which reports it if it lasts."""
        steps = StepPacer(self.record, name)

        def checkpoint() -> None:
            self.checkpoint()
            steps.tick()

        return checkpoint

    def transfer(self, step: Callable[[], T]) -> T:
        """Carry out a step that needs the storage, waiting for it within the job's time."""
        # Just short of the job's limit, so that the error names the storage.
        last_try = self._deadline - 2 * PAUSE_SECONDS
        until = min(time.monotonic() + _STORAGE_RETRY_SECONDS, last_try)

        def go_on() -> bool:
            self._consult()
            return time.monotonic() < until

        return retry_outages(step, go_on)

    def _consult(self) -> None:
        if time.monotonic() >= self._next_try:
            try:
                self.flush()
                self._attempt.require_current()
            except OUTAGE:
                self._next_try = time.monotonic() + PAUSE_SECONDS
        if self._stopping.is_set():
            raise Stopping
