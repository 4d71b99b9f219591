"""The durable queue. This is the only module that knows DBOS.

A workflow here is one delivery of a job's id to a worker; what became of the job is in our own
tables. A delivery that ends with the job unfinished is followed by another, in the same place.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions, WorkflowStatus

from onnxkiln_workers.jobs.db.database import STALL_SECONDS, naming_refusals
from onnxkiln_workers.jobs.db.tables import jobs

_APPLICATION = "onnxkiln"
# By provider. A worker listens to those that it has.
_QUEUES = {"cpu": "jobs", "cuda": "jobs-cuda"}
_WORKFLOW = "deliver_job"
# DBOS gives a workflow only to its own version. Changing this strands every queued job.
_VERSION = "1"
_POLL_SECONDS = 0.5
_DRAIN_SECONDS = 20
_CONNECTIONS = 4
_REPEAT_SECONDS = 60
_ENDED = ["SUCCESS", "ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"]
_ENDED_PER_READ = 200


@dataclass(frozen=True)
class Delivery:
    job_id: str
    count: int

    @property
    def workflow_id(self) -> str:
        return f"{self.job_id}:{self.count}"

    @classmethod
    def named(cls, workflow_id: str) -> "Delivery":
        job_id, count = workflow_id.split(":")
        return cls(job_id, int(count))


class _Repeats(logging.Filter):
    """While the database is away, DBOS says so several times a second, with tracebacks."""

    def __init__(self) -> None:
        super().__init__()
        self._quiet_until: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        call = (record.pathname, record.lineno)
        if record.levelno != logging.WARNING:
            return True
        if time.monotonic() < self._quiet_until.get(call, 0):
            return False
        self._quiet_until[call] = time.monotonic() + _REPEAT_SECONDS
        return True


class Queue:
    def __init__(self, engine: sa.Engine) -> None:
        self._receiving: set[str] = set()
        self._suspects: set[str] = set()
        self._url = engine.url.render_as_string(hide_password=False)
        with naming_refusals(engine):
            DBOS.migrate(self._url)  # The client does not, and the API may start before any worker.
        self._client = DBOSClient(
            system_database_url=self._url,
            serializer=DBOSPortableJSONSerializer(),
            application_name=_APPLICATION,
            retry_connection_errors=False,
            system_database_pool_size=_CONNECTIONS,
            sys_db_idle_transaction_timeout_sec=STALL_SECONDS,
        )

    def close(self) -> None:
        self._client.destroy()

    def _workflows(self, **filters: Any) -> list[WorkflowStatus]:
        return self._client.list_workflows(load_input=False, load_output=False, **filters)

    def enqueue(self, connection: sa.Connection, job_id: str, place: int, count: int = 1) -> None:
        """Queue the job's `count`th delivery when the transaction commits; twice is harmless."""
        request = connection.scalar(sa.select(jobs.c.request).where(jobs.c.run_id == job_id))
        options: EnqueueOptions = {
            "workflow_name": _WORKFLOW,
            "queue_name": _QUEUES[(request or {}).get("provider", "cpu")],
            "workflow_id": Delivery(job_id, count).workflow_id,
            "app_version": _VERSION,
            "priority": place,
        }
        self._client.enqueue_in_transaction(connection, options, job_id)

    def withdraw(self, job_id: str) -> None:
        for workflow in self._workflows(workflow_id_prefix=f"{job_id}:", status="ENQUEUED"):
            self._client.cancel_workflow(workflow.workflow_id)

    def ended_deliveries(self) -> list[Delivery]:
        ended = self._workflows(name=_WORKFLOW, status=_ENDED, limit=_ENDED_PER_READ)
        return [Delivery.named(workflow.workflow_id) for workflow in ended]

    def is_latest(self, delivery: Delivery) -> bool:
        """False once another has followed it, or it is forgotten."""
        same_job = self._workflows(workflow_id_prefix=f"{delivery.job_id}:")
        counts = (Delivery.named(workflow.workflow_id).count for workflow in same_job)
        return delivery.count == max(counts, default=None)

    def forget(self, delivery: Delivery) -> None:
        self._client.delete_workflow(delivery.workflow_id)

    def busy_workers(self) -> set[str]:
        pending = self._workflows(name=_WORKFLOW, status="PENDING")
        return {workflow.executor_id for workflow in pending if workflow.executor_id}

    @contextmanager
    def delivering(
        self,
        worker_id: str,
        providers: Sequence[str],
        handle: Callable[[str], None],
        pass_on: Callable[[Delivery], None],
    ) -> Iterator[None]:
        """Call `handle` with one job's id at a time, on another thread. Once per process.

        `pass_on` must queue again a delivery that arrives while `handle` is busy. On leaving,
        no more jobs are taken, and `handle` is given time to return.
        """
        DBOS(
            config={
                "name": _APPLICATION,
                "system_database_url": self._url,
                "application_version": _VERSION,
                "executor_id": worker_id,
                "serializer": DBOSPortableJSONSerializer(),
                "log_level": "WARNING",
                "enable_otlp": False,
                "sys_db_pool_size": _CONNECTIONS,
                "sys_db_idle_transaction_timeout_sec": STALL_SECONDS,
            }
        )
        logging.getLogger("dbos").addFilter(_Repeats())
        queues = [_QUEUES[provider] for provider in providers]
        DBOS.listen_queues(queues)
        busy = threading.Lock()

        def receive(delivery: Delivery) -> None:
            if not self.is_latest(delivery):
                return
            if busy.acquire(blocking=False):
                try:
                    handle(delivery.job_id)
                finally:
                    busy.release()
                return
            # DBOS limits each queue on its own. Leave this job to the other workers, and keep its
            # slot filled, so that no more arrive until this one is free.
            pass_on(delivery)
            with busy:
                pass

        # No cap here: the job counts its attempts, and so can end with an error that says why.
        @DBOS.workflow(name=_WORKFLOW, max_recovery_attempts=None)
        def deliver_job(job_id: str) -> None:
            workflow_id = str(DBOS.workflow_id)
            self._receiving.add(workflow_id)
            try:
                DBOS.run_step({"name": "run_job"}, receive, Delivery.named(workflow_id))
            finally:
                self._receiving.discard(workflow_id)

        DBOS.launch()
        try:
            for queue in queues:
                DBOS.register_queue(queue, worker_concurrency=1, polling_interval_sec=_POLL_SECONDS)
            yield
        finally:
            DBOS.destroy(workflow_completion_timeout_sec=_DRAIN_SECONDS)

    def end_stranded(self, worker_id: str) -> None:
        """End the deliveries that this worker holds and does not work on, now as at the last call.

        DBOS leaves one so when a full disk keeps it from recording a start or an end.
        """
        held = self._workflows(executor_id=worker_id, status="PENDING")
        idle = {workflow.workflow_id for workflow in held} - self._receiving
        for workflow_id in idle & self._suspects:
            self._client.cancel_workflow(workflow_id)
        self._suspects = idle

    def redeliver(self, dead_worker_ids: Sequence[str]) -> None:
        """Put back what these workers held. Only within `delivering`."""
        DBOS.recover_workflows(list(dead_worker_ids))
