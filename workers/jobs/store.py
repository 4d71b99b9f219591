"""Jobs as a caller handles them: submit, read, cancel, delete."""

import hashlib
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import sqlalchemy as sa

from workers.contract.errors import ErrorCode, KilnError
from workers.contract.gates import Verdict
from workers.contract.job import UNFINISHED, Job, JobPage, Status, Trigger
from workers.contract.request import OptimizeRequest
from workers.contract.settings import Settings
from workers.jobs.addresses import admit_callback
from workers.jobs.artifacts import ArtifactStorage
from workers.jobs.commit_status import CommitStatus
from workers.jobs.database import writing
from workers.jobs.model_roots import admit
from workers.jobs.queue import Queue
from workers.jobs.records import (
    Row,
    announce,
    as_job,
    change_status,
    discard_artifact,
    find_row,
    require_row,
)
from workers.jobs.tables import events, jobs, now, receipts, reports

_EVENTS_PER_READ = 500


@dataclass(frozen=True)
class StoredEvent:
    id: int
    type: str
    body: str


@dataclass(frozen=True)
class Submission:
    request: OptimizeRequest
    trigger: Trigger | None = None
    commit_status: CommitStatus | None = None


@dataclass(frozen=True)
class Receipt:
    # If it is repeated: those of the first jobs that have not been deleted.
    jobs: list[Job]
    repeated: bool = False


@dataclass(frozen=True)
class JobStore:
    engine: sa.Engine
    queue: Queue
    artifacts: ArtifactStorage
    settings: Settings

    def submit(self, request: OptimizeRequest) -> Job:
        return self.submit_all([Submission(request)]).jobs[0]

    def submit_all(self, submissions: Sequence[Submission], key: str | None = None) -> Receipt:
        """The one way to a job. All are stored and queued in one transaction, or none is.

        With a `key` that was seen before, nothing starts, and the receipt has the first jobs.
        """
        digest = key and hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()
        if digest and (earlier := self._receipt(digest)):
            return earlier
        admitted = {
            uuid.uuid4().hex: replace(one, request=admit_request(one.request, self.settings))
            for one in submissions
        }
        try:
            with writing(self.engine) as connection:
                if digest:
                    receipt = {"key": digest, "job_ids": list(admitted), "created_at": now()}
                    connection.execute(sa.insert(receipts).values(receipt))
                return Receipt([self._start(connection, *entry) for entry in admitted.items()])
        except sa.exc.IntegrityError:  # Its twin arrived in the same instant, and won.
            if digest and (earlier := self._receipt(digest)):
                return earlier
            raise

    def _start(self, connection: sa.Connection, job_id: str, submission: Submission) -> Job:
        trigger, commit_status = submission.trigger, submission.commit_status
        connection.execute(
            sa.insert(jobs).values(
                id=job_id,
                request=submission.request.model_dump(mode="json"),
                trigger=trigger and trigger.model_dump(mode="json"),
                commit_status=commit_status and asdict(commit_status),
                status="queued",
                attempts=0,
                has_report=False,
                created_at=now(),
            )
        )
        self.queue.enqueue(connection, job_id, place=require_row(connection, job_id)["number"])
        announce(connection, job_id, outward=True)
        return _placed(connection, require_row(connection, job_id))

    def _receipt(self, digest: str) -> Receipt | None:
        with self.engine.connect() as connection:
            ids = connection.scalar(sa.select(receipts.c.job_ids).where(receipts.c.key == digest))
            if ids is None:
                return None
            rows = [find_row(connection, job_id) for job_id in ids]
            return Receipt([_placed(connection, row) for row in rows if row], repeated=True)

    def get(self, job_id: str) -> Job:
        with self.engine.connect() as connection:
            return _placed(connection, require_row(connection, job_id))

    def page(
        self,
        statuses: Sequence[Status],
        cursor: str | None,
        limit: int,
        search: str | None = None,
        model_id: str | None = None,
        verdict: Verdict | None = None,
    ) -> JobPage:
        query = sa.select(jobs).order_by(jobs.c.number.desc()).limit(limit + 1)
        if statuses:
            query = query.where(jobs.c.status.in_(statuses))
        if cursor is not None:
            query = query.where(jobs.c.number < _read_cursor(cursor))
        if search and search.strip():
            query = query.where(_matches(search.strip()))
        if model_id is not None:
            query = query.where(jobs.c.request["model_id"].as_string() == model_id)
        if verdict is not None:
            query = query.where(jobs.c.verdict == verdict)
        with self.engine.connect() as connection:
            rows = connection.execute(query).mappings().all()
            found = [_placed(connection, row) for row in rows[:limit]]
        return JobPage(
            jobs=found, next=str(rows[limit - 1]["number"]) if len(rows) > limit else None
        )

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


def admit_request(request: OptimizeRequest, settings: Settings) -> OptimizeRequest:
    """The request as it will run; refused if this service's settings do not allow it."""
    if request.callback_url is not None:
        admit_callback(request.callback_url, settings)
    return admit(request, settings.model_roots)


def _placed(connection: sa.Connection, row: Row) -> Job:
    job = as_job(row)
    if job.status == "queued":
        ahead = (jobs.c.status == "queued") & (jobs.c.number < row["number"])
        job.queue_position = 1 + (connection.scalar(sa.select(sa.func.count()).where(ahead)) or 0)
    return job


def _matches(text: str) -> sa.ColumnElement[bool]:
    names = (jobs.c.request[field].as_string() for field in ("model_id", "revision"))
    hashes = (jobs.c.id, jobs.c.summary["commit"].as_string(), jobs.c.trigger["commit"].as_string())
    return sa.or_(
        *(name.icontains(text, autoescape=True) for name in names),
        *(one.istartswith(text, autoescape=True) for one in hashes),
    )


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
