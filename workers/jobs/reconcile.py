"""Repair what an interrupted process left. Every worker does so; each step is safe to repeat."""

import logging

from workers.contract.job import UNFINISHED
from workers.jobs.attempts import write_off_attempts
from workers.jobs.claims import sweep
from workers.jobs.database import writing
from workers.jobs.heartbeats import living_workers, sign_off
from workers.jobs.home import Home
from workers.jobs.records import find_row

# The data folder may be one that the user keeps other things in; only these names are ours.
SCRATCH_PREFIX = "onnxkiln-job-"
WORKER_PREFIX = "onnxkiln-worker-"

log = logging.getLogger(__name__)


def reconcile(home: Home) -> None:
    _recover_from_dead_workers(home)
    follow_up_deliveries(home)
    sweep(home.scratch, SCRATCH_PREFIX + "*")
    home.artifacts.remove_discarded()


def _recover_from_dead_workers(home: Home) -> None:
    # On this machine a death shows at once, without waiting for the heartbeat to grow old.
    for name in sweep(home.workers, WORKER_PREFIX + "*"):
        sign_off(home.engine, name.removeprefix(WORKER_PREFIX))
    # Busy first: a worker beats before it takes a job, so a new one is not taken for dead.
    busy = home.queue.busy_workers()
    for worker_id in busy - living_workers(home.engine):
        log.warning("Worker %s is gone; taking back its job.", worker_id)
        write_off_attempts(home.engine, worker_id)
        home.queue.redeliver([worker_id])


def follow_up_deliveries(home: Home) -> None:
    """Queue again each job whose delivery ended before it did."""
    for delivery in home.queue.ended_deliveries():
        with writing(home.engine) as connection:
            row = find_row(connection, delivery.job_id)
            if row is not None and row["status"] in UNFINISHED:
                home.queue.enqueue(connection, delivery.job_id, row["number"], delivery.count + 1)
        home.queue.forget(delivery)
