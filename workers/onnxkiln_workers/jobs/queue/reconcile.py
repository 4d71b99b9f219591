"""Repair what an interrupted process left. Every worker does so; each step is safe to repeat."""

import logging

from onnxkiln_workers.jobs.db.database import take_turns, writing
from onnxkiln_workers.jobs.db.job_rows import next_in_run
from onnxkiln_workers.jobs.deployment import Deployment
from onnxkiln_workers.jobs.queue.attempts import write_off_attempts
from onnxkiln_workers.jobs.queue.dbos_queue import Delivery
from onnxkiln_workers.jobs.queue.heartbeats import known_workers, living_workers, sign_off
from onnxkiln_workers.jobs.storage.scratch import SCRATCH_PREFIX, WORKER_PREFIX, sweep

log = logging.getLogger(__name__)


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
