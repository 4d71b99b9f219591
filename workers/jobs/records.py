"""The steps from which changes to a job are made, each inside the caller's transaction."""

import json
from typing import Any

import sqlalchemy as sa

from workers.contract.errors import ErrorCode, KilnError
from workers.contract.job import UNFINISHED, Job, Links, Status, StatusChanged
from workers.contract.progress import Progress
from workers.jobs import outbox
from workers.jobs.artifacts import artifact_key
from workers.jobs.tables import discarded_artifacts, events, jobs, now

Row = sa.RowMapping


def find_row(connection: sa.Connection, job_id: str, lock: bool = False) -> Row | None:
    query = sa.select(jobs).where(jobs.c.id == job_id)
    return connection.execute(query.with_for_update() if lock else query).mappings().first()


def require_row(connection: sa.Connection, job_id: str, lock: bool = False) -> Row:
    row = find_row(connection, job_id, lock) if job_id.isalnum() else None
    if row is None:
        raise KilnError(
            ErrorCode.JOB_NOT_FOUND,
            f"There is no job {job_id[:80]!r}; it may have been deleted. GET /jobs lists them.",
        )
    return row


def as_job(row: Row) -> Job:
    path = f"/jobs/{row['id']}"
    links = Links(
        self=path,
        events=f"{path}/events",
        report=f"{path}/report" if row["has_report"] else None,
        artifact=f"{path}/artifact" if row["artifact_key"] else None,
    )
    return Job.model_validate({**row, "links": links})


def add_event(connection: sa.Connection, job_id: str, what: Progress | StatusChanged) -> None:
    """The caller has locked the job's row, which keeps the ids in order and without gaps."""
    last = connection.scalar(sa.select(sa.func.max(events.c.id)).where(events.c.job_id == job_id))
    event_id = (last or 0) + 1
    time = now().isoformat().replace("+00:00", "Z")
    body = json.dumps({"id": event_id, "time": time, **what.model_dump(mode="json")})
    connection.execute(
        sa.insert(events).values(job_id=job_id, id=event_id, type=what.type, body=body)
    )


def change_status(connection: sa.Connection, row: Row, status: Status, **values: Any) -> Job:
    """Every change of status comes through here. It ends the current attempt, and tells of it."""
    if row["attempt_id"] and "artifact_key" not in values:
        discard_artifact(connection, artifact_key(row["attempt_id"]))
    values = {"status": status, "attempt_id": None, "worker_id": None, **values}
    if status not in UNFINISHED:
        values["finished_at"] = now()
    connection.execute(sa.update(jobs).where(jobs.c.id == row["id"]).values(values))
    return announce(connection, row["id"], outward=status not in UNFINISHED)


def announce(connection: sa.Connection, job_id: str, outward: bool) -> Job:
    """Tell the job's followers of its status; `outward`, also the systems that wait for it."""
    row = require_row(connection, job_id)
    job = as_job(row)
    if outward:
        job = outbox.post(connection, job, row["commit_status"])
    add_event(connection, job.id, StatusChanged(job=job))
    return job


def discard_artifact(connection: sa.Connection, key: str) -> None:
    connection.execute(sa.insert(discarded_artifacts).values(key=key))
