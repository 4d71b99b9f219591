"""The steps from which changes to a job are made, each inside the caller's transaction.

A run is the work that the queue delivers to a worker. It has one job, or several identical ones,
and goes on as long as any of them is unfinished.
"""

import json
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.job import UNFINISHED, Job, Links, Status, StatusChanged
from onnxkiln_workers.contract.progress import Progress
from onnxkiln_workers.jobs.db.database import clock, insert_new, take_turns
from onnxkiln_workers.jobs.db.tables import discarded_artifacts, events, jobs, now
from onnxkiln_workers.jobs.metrics import count_outcome
from onnxkiln_workers.jobs.notify import outbox
from onnxkiln_workers.jobs.publish import pushes
from onnxkiln_workers.jobs.storage.artifacts import artifact_key

Row = sa.RowMapping

# Built once: it is the service's most frequent query, and building it costs more than running it.
_BY_ID = sa.select(jobs).where(jobs.c.id == sa.bindparam("job_id"))


def find_row(connection: sa.Connection, job_id: str, lock: bool = False) -> Row | None:
    row = connection.execute(_BY_ID, {"job_id": job_id}).mappings().first()
    if row is None or not lock:
        return row
    lock_recipe(connection, row["recipe"])
    return connection.execute(_BY_ID.with_for_update(), {"job_id": job_id}).mappings().first()


def require_row(connection: sa.Connection, job_id: str, lock: bool = False) -> Row:
    row = find_row(connection, job_id, lock) if job_id.isalnum() else None
    if row is None:
        raise KilnError(
            ErrorCode.JOB_NOT_FOUND,
            f"There is no job {job_id[:80]!r}; it may have been deleted. GET /jobs lists them.",
        )
    return row


def lock_recipe(connection: sa.Connection, recipe: str | None) -> None:
    """Only jobs with one recipe share a run or an artifact, so changes to them take turns."""
    take_turns(connection, f"recipe {recipe}")


def run_rows(connection: sa.Connection, run_id: str, lock: bool = False) -> Sequence[Row]:
    """The run's unfinished jobs, the oldest first."""
    # The status is tested here: in the query, it would tempt SQLite to scan the whole queue.
    query = sa.select(jobs).where(jobs.c.run_id == run_id).order_by(jobs.c.number)
    rows = connection.execute(query).mappings().all()
    if rows and lock:
        lock_recipe(connection, rows[0]["recipe"])
        rows = connection.execute(query.with_for_update()).mappings().all()
    return [row for row in rows if row["status"] in UNFINISHED]


def next_in_run(connection: sa.Connection, run_id: str) -> Row | None:
    return next(iter(run_rows(connection, run_id)), None)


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
    time = now().isoformat().replace("+00:00", "Z")
    append_events(connection, job_id, [{"time": time, **what.model_dump(mode="json")}])


def append_events(connection: sa.Connection, job_id: str, bodies: Sequence[dict[str, Any]]) -> None:
    """The caller has locked the job's row, which keeps the ids in order and without gaps."""
    last = connection.scalar(sa.select(sa.func.max(events.c.id)).where(events.c.job_id == job_id))
    rows = [
        {"job_id": job_id, "id": n, "type": body["type"], "body": json.dumps({**body, "id": n})}
        for n, body in enumerate(bodies, (last or 0) + 1)
    ]
    if rows:
        connection.execute(sa.insert(events), rows)


def change_status(connection: sa.Connection, row: Row, status: Status, **values: Any) -> Job:
    """Every change of status comes through here. It ends the job's part in the current attempt."""
    values = {"status": status, "attempt_id": None, "worker_id": None, **values}
    if status not in UNFINISHED:
        values["finished_at"] = clock(connection)
    connection.execute(sa.update(jobs).where(jobs.c.id == row["id"]).values(values))
    if attempt_id := row["attempt_id"]:
        others = (jobs.c.run_id == row["run_id"]) & (jobs.c.attempt_id == attempt_id)
        if not connection.scalar(sa.select(sa.exists().where(others))):
            release_artifact(connection, artifact_key(attempt_id))
    job = announce(connection, row["id"], outward=status not in UNFINISHED)
    if job.finished:
        count_outcome(connection, job)
    return job


def announce(connection: sa.Connection, job_id: str, outward: bool) -> Job:
    """Tell the job's followers of its status; `outward`, also the systems that wait for it."""
    row = require_row(connection, job_id)
    job = as_job(row)
    if job.finished:
        job = pushes.plan(connection, job, row["number"])
    if outward:
        job = outbox.post(connection, job, row["commit_status"])
    add_event(connection, job.id, StatusChanged(job=job))
    return job


def release_artifact(connection: sa.Connection, key: str) -> None:
    """Discard it, unless a job still names it."""
    if not connection.scalar(sa.select(sa.exists().where(jobs.c.artifact_key == key))):
        discard_artifact(connection, key)


def discard_artifact(connection: sa.Connection, key: str) -> None:
    insert_new(connection, discarded_artifacts, key=key)
