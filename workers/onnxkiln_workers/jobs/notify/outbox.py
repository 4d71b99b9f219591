"""Messages about jobs that are still to be sent, and the record of them on the job.

A message is stored in the transaction that changes the job, so no restart loses one. It is sent
at least once: whoever claims it has it for a while, and then anyone may claim it again.
"""

import json
import uuid
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from onnxkiln_workers.contract.job import CommitState, Delivery, DeliveryKind, Job
from onnxkiln_workers.jobs.db.database import clock, writing
from onnxkiln_workers.jobs.db.tables import jobs, outbox
from onnxkiln_workers.reporting.summary import status_line

# The pauses between attempts: short for a receiver that restarts, and over a day in all.
BACK_OFF_SECONDS = (2, 5, 15, 60, 300, 1800, 7200, 18_000, 36_000, 36_000)
CLAIM_SECONDS = 30
_MAX_DESCRIPTION = 140  # GitHub refuses a longer one.


@dataclass(frozen=True)
class Message:
    id: str
    job_id: str
    kind: DeliveryKind
    target: str
    body: str


@dataclass(frozen=True)
class Outcome:
    """One attempt. With no `error`, the message has arrived."""

    response_status: int | None = None
    error: str | None = None
    final: bool = False
    retry_after_seconds: int = 0


def post(connection: sa.Connection, job: Job, commit_status: dict[str, Any] | None) -> Job:
    """Store the messages that a new or ended job owes. Returns the job with them on it."""
    status = CommitStatus(**commit_status) if commit_status else None
    owed: list[dict[str, Any]] = []
    if status:
        _drop_overtaken(connection, job, status)
        owed.append({"kind": "github_status", "target": status.path, "state": state_of(job)})
    if job.finished and job.request.callback_url:
        owed.append({"kind": "callback", "target": job.request.callback_url})
    if not owed:
        return job
    time = clock(connection)
    new = [Delivery(id=f"msg_{uuid.uuid4().hex}", next_attempt_at=time, **one) for one in owed]
    job = job.model_copy(update={"deliveries": [*job.deliveries, *new]})
    _show(connection, job.id, job.deliveries)
    # An earlier status that waits for its next attempt would hold up the new one.
    connection.execute(sa.update(outbox).where(outbox.c.job_id == job.id).values(due_at=time))
    for delivery in new:
        connection.execute(
            sa.insert(outbox).values(
                **delivery.model_dump(include={"id", "kind", "target", "attempts"}),
                job_id=job.id,
                body=status.body(job) if status and delivery.state else job.model_dump_json(),
                due_at=delivery.next_attempt_at,
            )
        )
    return job


def _drop_overtaken(connection: sa.Connection, job: Job, status: "CommitStatus") -> None:
    """Retried late, an earlier job's status would overwrite this one's, as after a redelivery."""
    number = sa.select(jobs.c.number).where(jobs.c.id == job.id).scalar_subquery()
    waiting = (
        sa.select(outbox.c.id, outbox.c.job_id, outbox.c.body)
        .join(jobs, jobs.c.id == outbox.c.job_id)
        .where(outbox.c.target == status.path, outbox.c.attempts > 0, jobs.c.number < number)
    )
    for message_id, job_id, body in connection.execute(waiting).all():
        if json.loads(body)["context"] == status.context:
            shown = _shown(connection, job_id)
            connection.execute(sa.delete(outbox).where(outbox.c.id == message_id))
            news = {"status": "failed", "next_attempt_at": None}
            _show(connection, job_id, _updated(shown, message_id, news))


def claim_due(engine: sa.Engine, limit: int) -> list[Message]:
    with engine.connect() as connection:  # Mostly nothing is due, which needs no lock.
        if connection.execute(_due(clock(connection)).limit(1)).first() is None:
            return []
    with writing(engine) as connection:
        time = clock(connection)
        query = _due(time).limit(limit).with_for_update(skip_locked=True)
        due = [Message(**row) for row in connection.execute(query).mappings()]
        claim = sa.update(outbox).where(outbox.c.id.in_([message.id for message in due]))
        connection.execute(claim.values(claimed_until=time + timedelta(seconds=CLAIM_SECONDS)))
    return due


def _due(time: datetime) -> sa.Select[Any]:
    """A job's messages of one kind go in order, or `pending` could overwrite `success`."""
    earlier = outbox.alias()
    waits = sa.exists().where(
        earlier.c.job_id == outbox.c.job_id,
        earlier.c.kind == outbox.c.kind,
        earlier.c.number < outbox.c.number,
    )
    free = outbox.c.claimed_until.is_(None) | (outbox.c.claimed_until < time)
    return (
        sa.select(outbox.c.id, outbox.c.job_id, outbox.c.kind, outbox.c.target, outbox.c.body)
        .where(outbox.c.due_at <= time, free, ~waits)
        .order_by(outbox.c.due_at)
    )


def release(engine: sa.Engine, message: Message) -> None:
    """Give up the claim without counting an attempt."""
    with writing(engine) as connection:
        this = outbox.c.id == message.id
        connection.execute(sa.update(outbox).where(this).values(claimed_until=None))


def settle(engine: sa.Engine, message: Message, outcome: Outcome) -> None:
    """Record an attempt, and plan the next if there is to be one."""
    this = outbox.c.id == message.id
    siblings = (outbox.c.job_id == message.job_id) & (outbox.c.kind == message.kind) & ~this
    with writing(engine) as connection:
        shown = _shown(connection, message.job_id)
        before = connection.scalar(sa.select(outbox.c.attempts).where(this).with_for_update())
        if before is None:  # The claim ran out, and another process has settled it.
            return
        attempts, time = before + 1, clock(connection)
        outdated = connection.scalar(sa.select(sa.exists().where(siblings)))
        due = None if outdated else next_attempt(attempts, outcome, time)
        if due is None:
            connection.execute(sa.delete(outbox).where(this))
        else:
            retry = {"attempts": attempts, "due_at": due, "claimed_until": None}
            connection.execute(sa.update(outbox).where(this).values(retry))
        news = {
            "status": "pending" if due else "failed" if outcome.error else "delivered",
            "attempts": attempts,
            "last_attempt_at": time,
            "next_attempt_at": due,
            "response_status": outcome.response_status,
            "error": outcome.error,
        }
        _show(connection, message.job_id, _updated(shown, message.id, news))


def next_attempt(attempts: int, outcome: Outcome, time: datetime) -> datetime | None:
    if outcome.error is None or outcome.final or attempts > len(BACK_OFF_SECONDS):
        return None
    asked = min(outcome.retry_after_seconds, BACK_OFF_SECONDS[-1])
    return time + timedelta(seconds=max(BACK_OFF_SECONDS[attempts - 1], asked))


def _shown(connection: sa.Connection, job_id: str) -> list[dict[str, Any]]:
    """Locks the job, which comes before any of its messages."""
    on_job = sa.select(jobs.c.deliveries).where(jobs.c.id == job_id)
    return connection.scalar(on_job.with_for_update()) or []


def _updated(shown: list[dict[str, Any]], message_id: str, news: dict[str, Any]) -> list[Delivery]:
    return [Delivery(**one | (news if one["id"] == message_id else {})) for one in shown]


def _show(connection: sa.Connection, job_id: str, deliveries: list[Delivery]) -> None:
    shown = [delivery.model_dump(mode="json") for delivery in deliveries]
    connection.execute(sa.update(jobs).where(jobs.c.id == job_id).values(deliveries=shown))


@dataclass(frozen=True)
class CommitStatus:
    """Where a job reports. It is stored with the job, so a worker needs no GitHub settings."""

    repository: str
    commit: str
    context: str
    public_url: str | None

    @property
    def path(self) -> str:
        return f"/repos/{self.repository}/statuses/{self.commit}"

    def body(self, job: Job) -> str:
        # GitHub refuses characters of four bytes, too.
        words = "".join(c for c in " ".join(status_line(job).split()) if ord(c) <= 0xFFFF)
        if len(words) > _MAX_DESCRIPTION:
            words = words[: _MAX_DESCRIPTION - 3] + "..."
        status = {"state": state_of(job), "context": self.context, "description": words}
        if self.public_url:
            status["target_url"] = f"{self.public_url}/ui/jobs/{job.id}"
        return json.dumps(status)


def state_of(job: Job) -> CommitState:
    if not job.finished:
        return "pending"
    if job.status == "cancelled":
        return "error"
    return "success" if job.verdict == "passed" else "failure"
