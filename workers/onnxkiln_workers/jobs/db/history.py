"""Which jobs are of one model, and of which revision, for the regression gate and the history."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Protocol

import sqlalchemy as sa

from onnxkiln_workers.contract.errors import ErrorCode
from onnxkiln_workers.contract.job import Job, Trigger
from onnxkiln_workers.contract.model_id import UPLOAD_PREFIX, is_local, model_name, upload_hash
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.jobs.db.job_rows import Row, as_job
from onnxkiln_workers.jobs.db.tables import jobs, reports
from onnxkiln_workers.jobs.submit.source_ids import without_base
from onnxkiln_workers.reporting.comparison import Measured

MAX_JOBS = 500  # Of each model.
_HAS_ENDED = jobs.c.status.in_(["succeeded", "failed"])
# Uploads of one name are versions of one model, unless it is a name that every exporter gives.
_DEFAULT_NAMES = ("model", "model.onnx", "onnx", "decoder_model", "decoder_model_merged")
_NOT_FOUND = (ErrorCode.MODEL_NOT_FOUND, ErrorCode.REVISION_NOT_FOUND)


@dataclass(frozen=True)
class Entry:
    """A job that succeeded or failed."""

    job: Job
    task: str | None
    commit: str | None
    # The commit, or else the hash of a folder. None if the job failed before either was known.
    revision: str | None

    @property
    def name(self) -> str:
        return (self.commit or self.job.id)[:8]

    @property
    def found_nothing(self) -> bool:
        """Such a failure tells of a mistyped request, and not of the model."""
        return self.job.error is not None and self.job.error.code in _NOT_FOUND


def model_key(model_id: str) -> str:
    """Equal for the ids of one model."""
    if is_local(model_id):
        return model_id
    if not upload_hash(model_id):
        return model_id.lower()  # The Hub ignores letter case.
    name = model_name(model_id)
    return model_id if name in _DEFAULT_NAMES else f"{UPLOAD_PREFIX}/{name}"


def same_model(model_id: str) -> sa.ColumnElement[bool]:
    stored, key = jobs.c.model_id, model_key(model_id)
    if not (is_local(model_id) or upload_hash(model_id)):
        return sa.func.lower(stored) == key
    if key == model_id:
        return stored == model_id
    # As `model_key` does, and unlike SQLite's LIKE, this tells letter case apart.
    ending = key.removeprefix(UPLOAD_PREFIX)
    is_named = sa.func.substr(stored, len(model_id) - len(ending) + 1) == ending
    return stored.startswith(UPLOAD_PREFIX) & is_named


class Asked(Protocol):
    """A job, or a submission that is to become one."""

    @property
    def request(self) -> OptimizeRequest: ...
    @property
    def trigger(self) -> Trigger | None: ...


def commit_of(job: Asked, built: str | None) -> str | None:
    """A local folder has no commit of its own, but the push that triggered its job has one."""
    return (
        built or upload_hash(job.request.model_id) or (job.trigger.commit if job.trigger else None)
    )


def read_entries(engine: sa.Engine, model_id: str) -> list[Entry]:
    """One model's latest, the oldest first."""
    # PostgreSQL takes no NUL.
    return _read_entries(engine, same_model(model_id)) if model_id.isprintable() else []


def read_models(engine: sa.Engine, before: int | None = None) -> Iterator[tuple[int, list[Entry]]]:
    """The number of each model's latest job, highest first, and its entries, read on demand."""
    latest = sa.func.max(jobs.c.number)
    query = sa.select(jobs.c.model_id, latest).where(_HAS_ENDED).group_by(jobs.c.model_id)
    models: dict[str, tuple[int, list[str]]] = {}
    with engine.connect() as connection:
        for model_id, number in connection.execute(query.order_by(latest.desc())):
            _, ids = models.setdefault(model_key(model_id), (number, []))
            ids.append(model_id)
    for number, ids in models.values():
        if before is None or number < before:
            # Unlike `same_model`, this follows an index.
            yield number, _read_entries(engine, jobs.c.model_id.in_(ids[:MAX_JOBS]))


def _read_entries(engine: sa.Engine, of_the_model: sa.ColumnElement[bool]) -> list[Entry]:
    query = sa.select(jobs).where(_HAS_ENDED, of_the_model)
    with engine.connect() as connection:
        latest = query.order_by(jobs.c.number.desc()).limit(MAX_JOBS)
        rows = connection.execute(latest).mappings().all()
    failed = read_measured(engine, [row["id"] for row in rows if not row["summary"]])
    return [_entry(row, failed.get(row["id"])) for row in reversed(rows)]


def read_measured(engine: sa.Engine, job_ids: Collection[str]) -> dict[str, Measured]:
    """For those of the jobs that have a report."""
    query = sa.select(reports.c.job_id, reports.c.body).where(reports.c.job_id.in_(job_ids))
    with engine.connect() as connection:
        rows = connection.execute(query)
        return {job_id: Measured.model_validate_json(body) for job_id, body in rows}


def _entry(row: Row, failed: Measured | None) -> Entry:
    job = as_job(row)
    submitted = without_base(row["source"])
    if built := job.summary or (failed and failed.source):
        commit = commit_of(job, built.commit)
        return Entry(job, built.task, commit, commit or submitted or job.id)
    commit = commit_of(job, None) if is_local(job.request.model_id) else submitted
    return Entry(job, job.request.task, commit, commit or submitted)
