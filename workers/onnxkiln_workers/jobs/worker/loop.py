"""A worker process: take one job at a time until told to stop, and keep house meanwhile.

Every worker repairs what an interrupted process left; each step of that is safe to repeat.
"""

import logging
import os
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from onnxkiln_workers.contract.orders import Abilities
from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.jobs.db.database import OUTAGE, take_turns, writing
from onnxkiln_workers.jobs.db.job_rows import next_in_run
from onnxkiln_workers.jobs.deployment import Deployment, open_deployment
from onnxkiln_workers.jobs.metrics import fold_metrics
from onnxkiln_workers.jobs.queue.attempts import write_off_attempts
from onnxkiln_workers.jobs.queue.dbos_queue import Delivery
from onnxkiln_workers.jobs.queue.heartbeats import (
    HEARTBEAT_SECONDS,
    beat,
    known_workers,
    living_workers,
    sign_off,
)
from onnxkiln_workers.jobs.storage.retention import enforce_retention
from onnxkiln_workers.jobs.storage.scratch import (
    SCRATCH_PREFIX,
    WORKER_PREFIX,
    claimed_folder,
    sweep,
)
from onnxkiln_workers.jobs.worker.child import find_abilities
from onnxkiln_workers.jobs.worker.model_cache import prune_model_cache
from onnxkiln_workers.jobs.worker.runner import in_short, run_job

# After an outage of the database every worker looks silent. Each gets this long to beat again.
_GRACE_SECONDS = 10
_CHORE_SECONDS = 60
_EXIT_SECONDS = 3

log = logging.getLogger(__name__)


def run_worker(
    settings: Settings, stopping: threading.Event, ready: Callable[[], None] = lambda: None
) -> None:
    """Work until `stopping` is set, as SIGTERM and Ctrl-C do. A running job is handed back.

    It must be the last thing that its process does.
    """
    for number in (signal.SIGTERM, signal.SIGINT):
        # On a thread: the handler may interrupt this one while it holds the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stopping.set).start())
    worker_id = uuid.uuid4().hex[:12]
    with (
        open_deployment(settings) as deployment,
        claimed_folder(deployment.workers / (WORKER_PREFIX + worker_id)) as folder,
    ):
        abilities = find_abilities()
        pulse = _Pulse(deployment, worker_id, abilities, folder)
        run = partial(run_job, deployment, worker_id, stopping)
        with pulse.beating():
            providers = abilities.providers
            with deployment.queue.delivering(
                worker_id, providers, run, partial(deliver_again, deployment)
            ):
                log.info(
                    "Worker %s is ready, for %s, on %s", worker_id, "+".join(providers), deployment
                )
                ready()
                _keep_house(deployment, worker_id, pulse, stopping)
            with _outlasting("Handing back"):
                follow_up_deliveries(deployment)
    log.info("Worker %s has stopped.", worker_id)
    _leave_regardless()


def _leave_regardless() -> None:
    """Python waits for the queue's threads, and they wait for ever for a database that is away."""
    timer = threading.Timer(_EXIT_SECONDS, os._exit, [0])
    timer.daemon = True
    timer.start()


class _Pulse:
    """On a thread of its own, so that a slow storage or disk is not taken for a death."""

    def __init__(
        self, deployment: Deployment, worker_id: str, abilities: Abilities, folder: Path
    ) -> None:
        self._engine, self._id, self._abilities = deployment.engine, worker_id, abilities
        self._folder = folder
        self._since = self._last = time.monotonic()

    @property
    def steady(self) -> bool:
        """Has the database been within reach long enough for the others to have beaten too?"""
        recent = time.monotonic() - self._last < _GRACE_SECONDS
        return recent and self._last - self._since >= _GRACE_SECONDS

    @contextmanager
    def beating(self) -> Iterator[None]:
        self._beat()
        done = threading.Event()
        thread = threading.Thread(target=self._keep_beating, args=[done])
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            with _outlasting("Signing off"):
                sign_off(self._engine, self._id)

    def _keep_beating(self, done: threading.Event) -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            with _outlasting("The heartbeat"):
                self._beat()

    def _beat(self) -> None:
        beat(self._engine, self._id, self._abilities)
        moment = time.monotonic()
        if moment - self._last >= _GRACE_SECONDS:
            self._since = moment
        self._last = moment
        with suppress(OSError):
            os.utime(self._folder)  # A container's health check reads this.


def _keep_house(
    deployment: Deployment, worker_id: str, pulse: _Pulse, stopping: threading.Event
) -> None:
    chores_due = time.monotonic()
    while not stopping.is_set():
        if time.monotonic() >= chores_due:
            chores_due = time.monotonic() + _CHORE_SECONDS
            with _outlasting("Looking after the queue"):
                deployment.queue.end_stranded(worker_id)
            with _outlasting("Retention"):
                enforce_retention(deployment.engine, deployment.settings)
            with _outlasting("Folding the metrics"):
                fold_metrics(deployment.engine)
            with _outlasting("Pruning the model cache"):
                prune_model_cache(deployment.settings)
        with _outlasting("Housekeeping"):
            reconcile(deployment, judge_silence=pulse.steady)
        stopping.wait(HEARTBEAT_SECONDS)


@contextmanager
def _outlasting(what: str) -> Iterator[None]:
    """A full disk or a database that is away may pass; the worker outlasts it."""
    try:
        yield
    except OUTAGE as error:
        log.warning("%s must wait: %s", what, in_short(error))
    except Exception:
        log.exception("%s failed.", what)


def reconcile(deployment: Deployment, judge_silence: bool = True) -> None:
    """Without `judge_silence`, only a worker that is known to have ended loses its job."""
    # First: a full disk keeps the database from writing.
    sweep(deployment.scratch, SCRATCH_PREFIX + "*")
    _recover_from_dead_workers(deployment, judge_silence)
    follow_up_deliveries(deployment)
    deployment.artifacts.remove_discarded()


def _recover_from_dead_workers(deployment: Deployment, judge_silence: bool) -> None:
    # On this machine a death shows at once, without waiting for the heartbeat to grow old.
    for name in sweep(deployment.workers, WORKER_PREFIX + "*"):
        sign_off(deployment.engine, name.removeprefix(WORKER_PREFIX))
    # Busy first: a worker beats before it takes a job, so a new one is not taken for dead.
    busy = deployment.queue.busy_workers()
    for worker_id in busy - (living_workers if judge_silence else known_workers)(deployment.engine):
        log.warning("Worker %s is gone; taking back its job.", worker_id)
        write_off_attempts(deployment.engine, worker_id)
        deployment.queue.redeliver([worker_id])


def follow_up_deliveries(deployment: Deployment) -> None:
    """Queue again each job whose delivery ended before it did."""
    for delivery in deployment.queue.ended_deliveries():
        deliver_again(deployment, delivery)
        deployment.queue.forget(delivery)


def deliver_again(deployment: Deployment, delivery: Delivery) -> None:
    """Once, however many workers try: a second delivery would take the job from the first."""
    with writing(deployment.engine) as connection:
        take_turns(connection, f"delivery of {delivery.job_id}")
        row = next_in_run(connection, delivery.job_id)
        if row is not None and deployment.queue.is_latest(delivery):
            deployment.queue.enqueue(connection, delivery.job_id, row["number"], delivery.count + 1)
