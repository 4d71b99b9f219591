"""Read jobs a page at a time, and a job's story in few events.

Only a search by text reads more rows as more are stored.
"""

import sqlalchemy as sa
from pydantic import BaseModel, Field, TypeAdapter

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.gates import Verdict
from onnxkiln_workers.contract.job import Event, Job, JobPage, Status
from onnxkiln_workers.jobs.db.job_rows import Row, as_job
from onnxkiln_workers.jobs.db.search import matches
from onnxkiln_workers.jobs.db.tables import IS_DOWNLOAD, IS_STEP, events, jobs
from onnxkiln_workers.jobs.queue.heartbeats import lost_at

_SAME_RUN = jobs.alias()
_PLACE_OF_RUN = sa.select(sa.func.min(_SAME_RUN.c.number)).where(
    _SAME_RUN.c.run_id == sa.bindparam("run_id")
)
_RUNS_AHEAD = sa.select(sa.func.count(jobs.c.run_id.distinct())).where(
    jobs.c.status == "queued", jobs.c.number < _PLACE_OF_RUN.scalar_subquery()
)
_LATEST_NEWS = (
    sa.select(events.c.body)
    .where(events.c.job_id == sa.bindparam("job_id"))
    .where(IS_STEP | events.c.type.not_in(["log", "download"]))
    .order_by(events.c.id.desc())
    .limit(1)
)
MAX_PAGE_SIZE = 500
_MAX_EVENTS = 2000
_EVENT: TypeAdapter[Event] = TypeAdapter(Event)


def placed(connection: sa.Connection, row: Row) -> Job:
    """The job, with its place in the queue or in its stage."""
    job = as_job(row)
    if job.status == "queued":
        job.queue_position = 1 + (connection.scalar(_RUNS_AHEAD, {"run_id": row["run_id"]}) or 0)
    elif job.status == "running":
        job.worker_lost_at = lost_at(connection, row["worker_id"], row["started_at"])
        if job.worker_lost_at is None:
            body = connection.scalar(_LATEST_NEWS, {"job_id": job.id})
            job.step = getattr(body and _EVENT.validate_json(body), "step", None)
    return job


class JobFilter(BaseModel, extra="forbid"):
    status: list[Status] = Field([], description="Only jobs with this status; may be repeated.")
    verdict: Verdict | None = Field(None, description="Only jobs with this verdict.")
    model_id: str | None = Field(None, description="Only jobs for exactly this model.")
    q: str | None = Field(
        None,
        max_length=500,
        description="Words that must all match, in any letter case. Each is part of a model id, "
        "revision, subfolder, file or task; the start of a job's id or commit; a precision, "
        "provider, target, status or webhook sender; or a model's Hub URL.",
    )
    cursor: str | None = Field(None, description="`next` of the page before.")
    limit: int = Field(50, ge=1, le=MAX_PAGE_SIZE)


def read_page(connection: sa.Connection, wanted: JobFilter) -> JobPage:
    limit, words, model_id = wanted.limit, (wanted.q or "").split(), wanted.model_id
    query = sa.select(jobs).order_by(jobs.c.number.desc()).limit(limit + 1)
    if wanted.cursor is not None:
        query = query.where(jobs.c.number < _read_cursor(wanted.cursor))
    if not "".join([*words, model_id or ""]).isprintable():  # PostgreSQL takes no NUL.
        return JobPage(jobs=[], next=None)
    query = query.where(*map(matches, dict.fromkeys(words)))
    if model_id is not None:
        query = query.where(jobs.c.model_id == model_id)
    if wanted.verdict is not None:
        query = query.where(jobs.c.verdict == wanted.verdict)
    # A query for each status follows its index; one for several would sort all that match.
    queries = [query.where(jobs.c.status == status) for status in set(wanted.status)] or [query]
    # By number: a job whose status changes between two of the queries is in both.
    found = {row["number"]: row for one in queries for row in connection.execute(one).mappings()}
    numbers = sorted(found, reverse=True)
    return JobPage(
        jobs=[placed(connection, found[number]) for number in numbers[:limit]],
        next=str(numbers[limit - 1]) if len(numbers) > limit else None,
    )


def _read_cursor(cursor: str) -> int:
    if not (cursor.isascii() and cursor.isdigit() and len(cursor) < 10):
        raise KilnError(
            ErrorCode.INVALID_VALUE,
            f"{cursor[:80]!r} is not a cursor. Give the value of `next` from the page before.",
        )
    return int(cursor)


def notable_events(engine: sa.Engine, job_id: str) -> list[Event]:
    """Every event; but of downloads and of steps, which come in thousands, only the last."""
    its_own = events.c.job_id == job_id
    last = [
        sa.select(sa.func.max(events.c.id)).where(its_own, kind).correlate(None).scalar_subquery()
        for kind in (IS_DOWNLOAD, IS_STEP)
    ]
    query = (
        sa.select(events.c.body)
        .where(its_own, ~(IS_DOWNLOAD | IS_STEP) | events.c.id.in_(last))
        .order_by(events.c.id.desc())
        .limit(_MAX_EVENTS)
    )
    with engine.connect() as connection:
        return [_EVENT.validate_json(body) for body in reversed(connection.scalars(query).all())]
