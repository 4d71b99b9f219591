"""Jobs as a caller handles them: submit, read, cancel, delete."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from workers.contract.errors import ErrorCode, KilnError
from workers.contract.job import UNFINISHED, Job, JobPage, Status, StatusChanged
from workers.contract.request import OptimizeRequest
from workers.jobs.artifacts import ArtifactStorage
from workers.jobs.database import writing
from workers.jobs.model_roots import admit
from workers.jobs.queue import Queue
from workers.jobs.records import (
    Row,
    add_event,
    as_job,
    change_status,
    discard_artifact,
    require_row,
)
from workers.jobs.tables import events, jobs, now, reports

_EVENTS_PER_READ = 500


@dataclass(frozen=True)
class StoredEvent:
    id: int
    type: str
    body: str


@dataclass(frozen=True)
class JobStore:
    engine: sa.Engine
    queue: Queue
    artifacts: ArtifactStorage
    model_roots: Sequence[Path]

    def submit(self, request: OptimizeRequest) -> Job:
        """The one way to a job. It is stored and queued in one transaction, so never just one."""
        request = admit(request, self.model_roots)
        job_id = uuid.uuid4().hex
        with writing(self.engine) as connection:
            connection.execute(
                sa.insert(jobs).values(
                    id=job_id,
                    request=request.model_dump(mode="json"),
                    status="queued",
                    attempts=0,
                    has_report=False,
                    created_at=now(),
                )
            )
            row = require_row(connection, job_id)
            job = as_job(row)
            add_event(connection, job_id, StatusChanged(job=job))
            self.queue.enqueue(connection, job_id, place=row["number"])
        return job

    def get(self, job_id: str) -> Job:
        with self.engine.connect() as connection:
            return as_job(require_row(connection, job_id))

    def page(self, statuses: Sequence[Status], cursor: str | None, limit: int) -> JobPage:
        query = sa.select(jobs).order_by(jobs.c.number.desc()).limit(limit + 1)
        if statuses:
            query = query.where(jobs.c.status.in_(statuses))
        if cursor is not None:
            query = query.where(jobs.c.number < _read_cursor(cursor))
        with self.engine.connect() as connection:
            rows = connection.execute(query).mappings().all()
        following = str(rows[limit - 1]["number"]) if len(rows) > limit else None
        return JobPage(jobs=[as_job(row) for row in rows[:limit]], next=following)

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
            found = [StoredEvent(*row) for row in connection.execute(query)]
        return found, finished and len(found) < _EVENTS_PER_READ

    def report(self, job_id: str) -> str:
        """The report's JSON, as the version that ran the job wrote it."""
        with self.engine.connect() as connection:
            row = require_row(connection, job_id)
            _require_finished(row, "Ask for its report when it has ended.")
            body = connection.scalar(sa.select(reports.c.body).where(reports.c.job_id == job_id))
        if body is None:
            raise KilnError(ErrorCode.NO_REPORT, f"There is no report. {_why_not(row)}")
        return str(body)

    def artifact(self, job_id: str) -> Path:
        with self.engine.connect() as connection:
            row = require_row(connection, job_id)
        _require_finished(row, "Ask for its artifact when it has ended.")
        if row["artifact_key"] is None:
            raise KilnError(ErrorCode.NO_ARTIFACT, f"There is no artifact. {_why_not(row)}")
        file = self.artifacts.path(row["artifact_key"])
        if not file.is_file():
            raise KilnError(
                ErrorCode.NO_ARTIFACT,
                "The artifact's file has been removed from the server. Submit the request again.",
            )
        return file

    def cancel(self, job_id: str) -> Job:
        """End the job at once. Its worker sees that it has lost the job, and kills the child."""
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
        self.queue.withdraw(job_id)
        return job

    def delete(self, job_id: str) -> None:
        with writing(self.engine) as connection:
            row = require_row(connection, job_id, lock=True)
            _require_finished(row, f"Cancel it first, with POST /jobs/{job_id}/cancel.")
            if row["artifact_key"]:
                discard_artifact(connection, row["artifact_key"])
            connection.execute(sa.delete(jobs).where(jobs.c.id == job_id))
        self.artifacts.remove_discarded()


def _require_finished(row: Row, advice: str) -> None:
    if row["status"] in UNFINISHED:
        raise KilnError(ErrorCode.JOB_NOT_FINISHED, f"The job is still {row['status']}. {advice}")


def _why_not(row: Row) -> str:
    if row["error"]:
        return f"The job failed: {row['error']['message']}"
    return "The job was cancelled. Submit the request again."


def _read_cursor(cursor: str) -> int:
    if not (cursor.isascii() and cursor.isdigit() and len(cursor) < 10):
        raise KilnError(
            ErrorCode.INVALID_VALUE,
            f"{cursor[:80]!r} is not a cursor. Give the value of `next` from the page before.",
        )
    return int(cursor)
