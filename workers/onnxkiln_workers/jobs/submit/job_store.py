"""Jobs as a caller handles them: submit, read, cancel, delete."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.job import UNFINISHED, Job, JobPage
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.jobs.db.database import writing
from onnxkiln_workers.jobs.db.job_rows import (
    Row,
    as_job,
    change_status,
    next_in_run,
    release_artifact,
    require_row,
)
from onnxkiln_workers.jobs.db.listing import JobFilter, placed, read_page
from onnxkiln_workers.jobs.db.tables import events, jobs, reports
from onnxkiln_workers.jobs.queue.dbos_queue import Queue
from onnxkiln_workers.jobs.storage.artifacts import ArtifactStorage
from onnxkiln_workers.jobs.storage.backends import FileRemoved, StoredFile
from onnxkiln_workers.jobs.storage.uploads import Uploads
from onnxkiln_workers.jobs.submit.submission import Intake, Receipt, Submission

_EVENTS_PER_READ = 500

StoredEvent = sa.Row[int, str, str]  # Its id, type and body.


@dataclass(frozen=True)
class JobStore:
    engine: sa.Engine
    queue: Queue
    artifacts: ArtifactStorage
    settings: Settings

    @property
    def uploads(self) -> Uploads:
        return Uploads(self.engine, self.artifacts, self.settings)

    def submit(self, request: OptimizeRequest) -> Job:
        return self.submit_all([Submission(request)]).jobs[0]

    def submit_all(self, submissions: Sequence[Submission], key: str | None = None) -> Receipt:
        """The one way to a job. All are stored and queued in one transaction, or none is.

        With a `key` that was seen before, nothing starts, and the receipt has the first jobs.
        """
        return Intake(self.engine, self.queue, self.uploads, self.settings).submit(submissions, key)

    def get(self, job_id: str) -> Job:
        with self.engine.connect() as connection:
            return placed(connection, require_row(connection, job_id))

    def page(self, wanted: JobFilter) -> JobPage:
        with self.engine.connect() as connection:
            return read_page(connection, wanted)

    def events_after(self, job_id: str, last_id: int) -> tuple[list[StoredEvent], bool]:
        """The next events, and whether they are the last that the job will ever have."""
        query = (
            sa.select(events.c.id, events.c.type, events.c.body)
            .where(events.c.job_id == job_id, events.c.id > last_id)
            .order_by(events.c.id)
            .limit(_EVENTS_PER_READ)
        )
        with self.engine.connect() as connection:
            # The status first: the event that tells of it is written with it.
            finished = require_row(connection, job_id)["status"] not in UNFINISHED
            found = list(connection.execute(query))
        return found, finished and len(found) < _EVENTS_PER_READ

    def last_event_ids(self, job_ids: Collection[str]) -> dict[str, int]:
        """For those of the jobs that are unfinished."""
        last = sa.select(sa.func.max(events.c.id)).where(events.c.job_id == jobs.c.id)
        query = sa.select(jobs.c.id, jobs.c.status, last.scalar_subquery())
        with self.engine.connect() as connection:
            rows = connection.execute(query.where(jobs.c.id.in_(job_ids)))
            return {job_id: last_id for job_id, status, last_id in rows if status in UNFINISHED}

    def report(self, job_id: str) -> str:
        """The report's JSON, as the version that ran the job wrote it."""
        with self.engine.connect() as connection:
            row = require_row(connection, job_id)
            _require_finished(row, "Ask for its report when it has ended.")
            body = connection.scalar(sa.select(reports.c.body).where(reports.c.job_id == job_id))
        if body is None:
            raise KilnError(ErrorCode.NO_REPORT, f"There is no report. {_why_not(row)}")
        return str(body)

    def artifact(self, job_id: str) -> StoredFile:
        with self.engine.connect() as connection:
            row = require_row(connection, job_id)
        _require_finished(row, "Ask for its artifact when it has ended.")
        if expired := row["artifact_expired_at"]:
            raise KilnError(
                ErrorCode.ARTIFACT_EXPIRED,
                f"The artifact expired on {expired:%Y-%m-%d}, under the service's "
                "ONNXKILN_ARTIFACT_RETENTION_DAYS or _BYTES. Its report is still here. "
                "Submit the request again to rebuild it.",
            )
        if row["artifact_key"] is None:
            raise KilnError(ErrorCode.NO_ARTIFACT, f"There is no artifact. {_why_not(row)}")
        file = self.artifacts.find(row["artifact_key"])
        if file is None:
            raise FileRemoved
        return file

    def cancel(self, job_id: str) -> Job:
        """End the job at once. If it was its run's last, the worker sees so and kills the child."""
        with writing(self.engine) as connection:
            row = require_row(connection, job_id, lock=True)
            if row["status"] == "cancelled":
                return as_job(row)
            if row["status"] not in UNFINISHED:
                raise KilnError(
                    ErrorCode.JOB_FINISHED,
                    f"The job has already {row['status']}, so there is nothing to cancel. "
                    f"DELETE /jobs/{job_id} removes it.",
                )
            job = change_status(connection, row, "cancelled")
            abandoned = next_in_run(connection, row["run_id"]) is None
        if abandoned:
            self.queue.withdraw(row["run_id"])
        return job

    def delete(self, job_id: str) -> None:
        with writing(self.engine) as connection:
            row = require_row(connection, job_id, lock=True)
            _require_finished(row, f"Cancel it first, with POST /jobs/{job_id}/cancel.")
            connection.execute(sa.delete(jobs).where(jobs.c.id == job_id))
            if row["artifact_key"]:
                release_artifact(connection, row["artifact_key"])
        self.artifacts.remove_discarded()


def _require_finished(row: Row, advice: str) -> None:
    if row["status"] in UNFINISHED:
        raise KilnError(ErrorCode.JOB_NOT_FINISHED, f"The job is still {row['status']}. {advice}")


def _why_not(row: Row) -> str:
    if row["error"]:
        return f"The job failed: {row['error']['message']}"
    return "The job was cancelled. Submit the request again."
