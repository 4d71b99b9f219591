"""Give a job the result of a finished run, or a part in an unfinished one.

Two jobs are identical when three things are: the recipe (what the request asks to be built and
measured), the source (a commit, or a folder's hash; for an adapter, also its base's) and the
builder (a worker's kind of machine, with our version and our libraries'). Whoever changes a job
holds the lock on its recipe.
"""

import hashlib
import json
from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from onnxkiln_workers.contract.job import UNFINISHED
from onnxkiln_workers.contract.model_id import is_local, model_name
from onnxkiln_workers.contract.progress import Log
from onnxkiln_workers.contract.report import Base, Report
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.workload_names import require_workload
from onnxkiln_workers.jobs.db.database import clock, writing
from onnxkiln_workers.jobs.db.history import Asked
from onnxkiln_workers.jobs.db.job_rows import (
    Row,
    add_event,
    append_events,
    as_job,
    change_status,
    lock_recipe,
)
from onnxkiln_workers.jobs.db.tables import IS_DOWNLOAD, IS_STEP, events, jobs, reports
from onnxkiln_workers.jobs.queue import outcomes
from onnxkiln_workers.jobs.queue.judging import is_undecided
from onnxkiln_workers.jobs.storage.artifacts import ArtifactStorage
from onnxkiln_workers.jobs.submit.source_ids import JOINED
from onnxkiln_workers.reporting.gates import workloads_in


def recipe_of(request: OptimizeRequest) -> str:
    # The artifact names its model: a Hub id in full, a folder by its last part.
    name = request.model_id
    named = f"/{model_name(name)}" if is_local(name) else name
    text = json.dumps([named, request.options()], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def find_result(
    connection: sa.Connection, recipe: str, source: str | None, builders: Collection[str]
) -> Row | None:
    """The identical job whose artifact is the latest, so that a forced run replaces the earlier."""
    built = jobs.c.builder.in_(builders) & jobs.c.artifact_key.is_not(None)
    query = _identical(recipe, source).where(built).order_by(jobs.c.finished_at.desc())
    return connection.execute(query.limit(1)).mappings().first()


def known_base(connection: sa.Connection, recipe: str, source: str | None) -> Base | None:
    """The base that these files name, if an earlier run has found them to be an adapter."""
    if source is None:
        return None
    with_a_base = jobs.c.source.startswith(source + JOINED, autoescape=True)
    query = sa.select(reports.c.body).join(jobs, jobs.c.id == reports.c.job_id)
    body = connection.scalar(query.where(jobs.c.recipe == recipe, with_a_base).limit(1))
    return Report.model_validate_json(body).source.base if body else None


def find_unfinished(connection: sa.Connection, recipe: str, source: str | None) -> Row | None:
    query = _identical(recipe, source).where(jobs.c.status.in_(UNFINISHED)).order_by(jobs.c.number)
    return connection.execute(query.limit(1)).mappings().first()


def _identical(recipe: str, source: str | None) -> sa.Select[Any]:
    """A job whose source is not known is like no other."""
    same_source = sa.false() if source is None else jobs.c.source == source
    return sa.select(jobs).where(jobs.c.recipe == recipe, same_source)


def forget_lost_results(
    engine: sa.Engine, storage: ArtifactStorage, recipe: str, source: str | None
) -> None:
    """A result whose file someone removed from storage is not offered again.

    Of every builder: one that is not alive now may be the one that takes the job.
    """
    query = _identical(recipe, source).with_only_columns(jobs.c.builder).distinct()
    with engine.connect() as connection:
        builders = connection.scalars(query).all()
    for builder in filter(None, builders):
        while True:
            with engine.connect() as connection:
                result = find_result(connection, recipe, source, [builder])
            if result is None or storage.find(result["artifact_key"]) is not None:
                break
            with writing(engine) as connection:
                lock_recipe(connection, recipe)
                lost = jobs.c.artifact_key == result["artifact_key"]
                connection.execute(sa.update(jobs).where(lost).values(builder=None))


def answers(connection: sa.Connection, job: Asked, result: Row) -> bool:
    """A result that leaves a gate undecided is measured anew, unless it was measured longer for
    these very gates. Even then it is if they would fail it, so that trying again can help."""
    gates = job.request.gates
    if gates is None or (gates == as_job(result).request.gates and not gates.fail_undecided):
        return True
    return not is_undecided(connection, job, _report_of(connection, result))


def check_workload(connection: sa.Connection, request: OptimizeRequest, result: Row) -> None:
    """An earlier result knows the names of the model's default workloads."""
    if request.gates and request.gates.workload:
        measured = workloads_in(_report_of(connection, result))
        require_workload([request.gates], [each.workload.name for each in measured])


def _report_of(connection: sa.Connection, result: Row) -> Report:
    body = connection.execute(sa.select(reports.c.body).where(reports.c.job_id == result["id"]))
    return Report.model_validate_json(body.scalar_one())


def take_result(connection: sa.Connection, row: Row, result: Row) -> None:
    origin = result["reused_from"] or result["id"]
    add_event(connection, row["id"], Log(message=f"Reusing the result of job {origin}."))
    outcomes.succeed(
        connection,
        row,
        _report_of(connection, result),
        result["artifact_key"],
        reused_from=origin,
        builder=result["builder"],
        stage=result["stage"],
        started_at=clock(connection),
    )


def join_run(connection: sa.Connection, row: Row, twin: Row) -> None:
    """Bring a job to where its twin's run is, with the events of the current attempt."""
    add_event(connection, row["id"], Log(message=f"Sharing the run of job {row['reused_from']}."))
    if twin["status"] != "running":
        return
    shared = ("attempt_id", "worker_id", "attempts", "started_at", "stage", "builder")
    change_status(connection, row, "running", **{name: twin[name] for name in shared})
    theirs = events.c.job_id == twin["id"]
    start = connection.scalar(
        sa.select(sa.func.max(events.c.id)).where(theirs, events.c.type == "status")
    )
    # A large model has thousands of these, and the next one says all that they said.
    told = (events.c.id > start) & ~(IS_DOWNLOAD | IS_STEP)
    bodies = connection.scalars(sa.select(events.c.body).where(theirs, told).order_by(events.c.id))
    append_events(connection, row["id"], [json.loads(body) for body in bodies])
