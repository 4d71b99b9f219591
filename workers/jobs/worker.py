"""A worker process: take one job at a time until told to stop."""

import logging
import signal
import threading
import uuid
from functools import partial

from workers.contract.settings import Settings
from workers.jobs.claims import claimed_folder
from workers.jobs.heartbeats import HEARTBEAT_SECONDS, beat, sign_off
from workers.jobs.home import Home, open_home
from workers.jobs.reconcile import WORKER_PREFIX, follow_up_deliveries, reconcile
from workers.jobs.runner import run_job

log = logging.getLogger(__name__)


def run_worker(settings: Settings, stopping: threading.Event) -> None:
    """Work until `stopping` is set, as SIGTERM and Ctrl-C do. A running job is handed back."""
    for number in (signal.SIGTERM, signal.SIGINT):
        # On a thread: the handler may interrupt this one while it holds the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stopping.set).start())
    worker_id = uuid.uuid4().hex[:12]
    with open_home(settings) as home, claimed_folder(home.workers / (WORKER_PREFIX + worker_id)):
        beat(home.engine, worker_id)
        try:
            with home.queue.delivering(worker_id, partial(run_job, home, worker_id, stopping)):
                log.info("Worker %s is ready, on %s", worker_id, settings.home)
                while not stopping.is_set():
                    _keep_house(home, worker_id)
                    stopping.wait(HEARTBEAT_SECONDS)
            follow_up_deliveries(home)
        finally:
            sign_off(home.engine, worker_id)
    log.info("Worker %s has stopped.", worker_id)


def _keep_house(home: Home, worker_id: str) -> None:
    try:
        beat(home.engine, worker_id)
        reconcile(home)
    except Exception:  # A full disk or a busy database may pass; the worker outlasts it.
        log.exception("Worker %s could not reach its data; it will try again.", worker_id)
