"""The pushes that a service owes, and the account of each on its job.

A push is stored in the transaction that ends its job, so no restart loses one. A repository has
one push under way at a time. Whoever claims a push renews the claim until the attempt has ended.
"""

import uuid
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from onnxkiln_workers.contract.job import Job, Publication, PushStatus, Trigger
from onnxkiln_workers.jobs.db.database import clock, take_turns, writing
from onnxkiln_workers.jobs.db.tables import jobs, pushes
from onnxkiln_workers.jobs.notify.outbox import Outcome, next_attempt
from onnxkiln_workers.jobs.publish.orders import PushResult

CLAIM_SECONDS = 30

_other = pushes.alias()
_LATER = (_other.c.repository == pushes.c.repository) & (_other.c.number > pushes.c.number)
_PENDING = pushes.c.status == "pending"
# A push that was given up needs its artifact until there is a later one.
NEEDED_ARTIFACTS = (
    sa.select(jobs.c.artifact_key)
    .join_from(pushes, jobs, pushes.c.number == jobs.c.number)
    .where(_PENDING | ((pushes.c.status == "failed") & ~sa.exists().where(_LATER)))
)


@dataclass(frozen=True)
class Claim:
    id: str
    number: int  # The job's.
    job_id: str
    repository: str
    artifact_key: str
    overtaken: bool  # A later job has pushed there, or may have.
    ref: str | None  # Of the source, for a job that the Hub's webhook started.


def plan(connection: sa.Connection, job: Job, number: int) -> Job:
    """For a job that has just ended. Returns it with what becomes of its push."""
    if job.publication is None:
        return job
    news: dict[str, Any] = {"status": "skipped"}
    if job.verdict == "passed":
        news = {"status": "pending", "next_attempt_at": clock(connection)}
        connection.execute(
            sa.insert(pushes).values(
                number=number,
                repository=job.publication.repository.lower(),
                status="pending",
                due_at=news["next_attempt_at"],
            )
        )
    return job.model_copy(update={"publication": _show(connection, number, job.publication, news)})


def claim_due(engine: sa.Engine) -> Claim | None:
    with engine.connect() as connection:  # Mostly nothing is due, which needs no lock.
        if connection.execute(_due(clock(connection))).first() is None:
            return None
    with writing(engine) as connection:
        take_turns(connection, "pushes")
        time = clock(connection)
        while (number := connection.scalar(_due(time).with_for_update(of=pushes))) is not None:
            this = pushes.c.number == number
            job = connection.execute(sa.select(jobs).where(jobs.c.number == number)).first()
            if job is None:  # It was deleted, and its artifact with it.
                connection.execute(sa.update(pushes).where(this).values(status="skipped"))
                continue
            name, until = uuid.uuid4().hex, _claimed_until(time)
            connection.execute(
                sa.update(pushes).where(this).values(claim=name, claimed_until=until)
            )
            tried = _other.c.claim.is_not(None) & (_other.c.status != "superseded")
            overtaken = connection.scalar(sa.select(sa.exists().where(this, _LATER, tried)))
            trigger = job.trigger and Trigger(**job.trigger)
            ref = trigger.ref if trigger and trigger.sender == "huggingface" else None
            place = job.publication["repository"]
            return Claim(name, number, job.id, place, job.artifact_key, bool(overtaken), ref)
    return None


def _due(time: datetime) -> sa.Select[Any]:
    busy = sa.exists().where(
        _other.c.repository == pushes.c.repository, _other.c.claimed_until >= time
    )
    due = sa.select(pushes.c.number).where(_PENDING, pushes.c.due_at <= time, ~busy)
    return due.order_by(pushes.c.number).limit(1)


def _claimed_until(time: datetime) -> datetime:
    return time + timedelta(seconds=CLAIM_SECONDS)


def _held(claim: Claim) -> sa.ColumnElement[bool]:
    return (pushes.c.number == claim.number) & (pushes.c.claim == claim.id)


def renew(engine: sa.Engine, claim: Claim) -> bool:
    """False if the claim has run out, or its job was deleted."""
    with writing(engine) as connection:
        take_turns(connection, "pushes")
        time = clock(connection)
        has_job = sa.exists().where(jobs.c.number == claim.number)
        ours = sa.update(pushes).where(_held(claim), pushes.c.claimed_until >= time, has_job)
        return connection.execute(ours.values(claimed_until=_claimed_until(time))).rowcount > 0


def release(engine: sa.Engine, claim: Claim) -> None:
    """Give up the claim without counting an attempt."""
    with writing(engine) as connection:
        connection.execute(sa.update(pushes).where(_held(claim)).values(claimed_until=None))


def settle(engine: sa.Engine, claim: Claim, result: PushResult) -> None:
    """Record an attempt, and plan the next if there is to be one."""
    pushed, outcome = result.pushed, Outcome(None, result.error, result.final, result.wait_seconds)
    on_job = sa.select(jobs.c.publication).where(jobs.c.number == claim.number)
    with writing(engine) as connection:
        shown = connection.scalar(on_job.with_for_update())
        publication = Publication(**shown or {"repository": claim.repository, "status": "pending"})
        attempts, time = publication.attempts + 1, clock(connection)
        due = next_attempt(attempts, outcome, time)
        status: PushStatus = "published" if pushed else "superseded"
        if outcome.error:
            status = "pending" if due else "failed"
        made = pushed.commit if pushed and pushed.committed else None
        state = {"status": status, "due_at": due, "claimed_until": None, "commit": made}
        if connection.execute(sa.update(pushes).where(_held(claim)).values(state)).rowcount:
            news = {
                "status": status,
                "attempts": attempts,
                "last_attempt_at": time,
                "next_attempt_at": due,
                "error": outcome.error,
            }
            news |= pushed.model_dump(exclude={"committed"}) if pushed else {}
            _show(connection, claim.number, publication, news)


def _show(
    connection: sa.Connection, number: int, publication: Publication, news: dict[str, Any]
) -> Publication:
    publication = publication.model_copy(update=news)
    shown = publication.model_dump(mode="json")
    connection.execute(sa.update(jobs).where(jobs.c.number == number).values(publication=shown))
    return publication
