"""The durable queue. This is the only module that knows DBOS.

A workflow here is one delivery of a job's id to a worker; what became of the job is in our own
tables. A delivery that ends with the job unfinished is followed by another, in the same place.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import sqlalchemy as sa
from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions

_APPLICATION = "onnxkiln"
_QUEUE = "jobs"
_WORKFLOW = "deliver_job"
# DBOS gives a workflow only to its own version. Changing this strands every queued job.
_VERSION = "1"
_POLL_SECONDS = 0.5
_DRAIN_SECONDS = 20
_ENDED = ["SUCCESS", "ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"]
_ENDED_PER_READ = 200


@dataclass(frozen=True)
class Delivery:
    job_id: str
    count: int

    @property
    def workflow_id(self) -> str:
        return f"{self.job_id}:{self.count}"


class Queue:
    def __init__(self, engine: sa.Engine) -> None:
        self._url = engine.url.render_as_string(hide_password=False)
        DBOS.migrate(self._url)  # The client does not, and the API may start before any worker.
        self._client = DBOSClient(
            system_database_url=self._url,
            serializer=DBOSPortableJSONSerializer(),
            application_name=_APPLICATION,
            retry_connection_errors=False,
        )

    def close(self) -> None:
        self._client.destroy()

    def enqueue(self, connection: sa.Connection, job_id: str, place: int, count: int = 1) -> None:
        """Queue the job's `count`th delivery when the transaction commits; twice is harmless."""
        options: EnqueueOptions = {
            "workflow_name": _WORKFLOW,
            "queue_name": _QUEUE,
            "workflow_id": Delivery(job_id, count).workflow_id,
            "app_version": _VERSION,
            "priority": place,
        }
        self._client.enqueue_in_transaction(connection, options, job_id)

    def withdraw(self, job_id: str) -> None:
        waiting = self._client.list_workflows(
            workflow_id_prefix=f"{job_id}:", status="ENQUEUED", load_input=False, load_output=False
        )
        for workflow in waiting:
            self._client.cancel_workflow(workflow.workflow_id)

    def ended_deliveries(self) -> list[Delivery]:
        ended = self._client.list_workflows(
            name=_WORKFLOW,
            status=_ENDED,
            limit=_ENDED_PER_READ,
            load_input=False,
            load_output=False,
        )
        parts = (workflow.workflow_id.split(":") for workflow in ended)
        return [Delivery(job_id, int(count)) for job_id, count in parts]

    def forget(self, delivery: Delivery) -> None:
        self._client.delete_workflow(delivery.workflow_id)

    def busy_workers(self) -> set[str]:
        pending = self._client.list_workflows(
            name=_WORKFLOW, status="PENDING", load_input=False, load_output=False
        )
        return {workflow.executor_id for workflow in pending if workflow.executor_id}

    @contextmanager
    def delivering(self, worker_id: str, handle: Callable[[str], None]) -> Iterator[None]:
        """Call `handle` with one job's id at a time, on another thread. Once per process.

        On leaving, no more jobs are taken, and `handle` is given time to return.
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
            }
        )

        # No cap here: the job counts its attempts, and so can end with an error that says why.
        @DBOS.workflow(name=_WORKFLOW, max_recovery_attempts=None)
        def deliver_job(job_id: str) -> None:
            DBOS.run_step({"name": "run_job"}, handle, job_id)

        DBOS.launch()
        try:
            DBOS.register_queue(_QUEUE, worker_concurrency=1, polling_interval_sec=_POLL_SECONDS)
            yield
        finally:
            DBOS.destroy(workflow_completion_timeout_sec=_DRAIN_SECONDS)

    def redeliver(self, dead_worker_ids: Sequence[str]) -> None:
        """Put back what these workers held. Only within `delivering`."""
        DBOS.recover_workflows(list(dead_worker_ids))
