"""Which workers are alive, by the last time that each said so, and what they can run."""

import hashlib
import json
import socket
from datetime import datetime, timedelta

import sqlalchemy as sa

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.contract.orders import Abilities
from onnxkiln_workers.jobs.db.database import clock, insert_new, writing
from onnxkiln_workers.jobs.db.tables import jobs, workers

HEARTBEAT_SECONDS = 2
# Long enough for a loaded machine to miss many beats; another worker takes over within a minute.
_SILENCE_UNTIL_DEAD = timedelta(seconds=45)
# Longer than an outage of the database, after which the living must not look signed off.
_SILENCE_UNTIL_FORGOTTEN = timedelta(days=7)


class Worker(Abilities):
    id: str
    host: str
    job_id: str | None
    last_seen: datetime

    def kind(self, provider: Provider) -> str:
        """Equal for workers that would build the same artifact, and measure the same figures."""
        facts = json.dumps([self.machine.kind(provider), self.versions], sort_keys=True)
        return hashlib.sha256(facts.encode()).hexdigest()


def beat(engine: sa.Engine, worker_id: str, abilities: Abilities) -> None:
    with writing(engine) as connection:
        time = clock(connection)
        update = sa.update(workers).where(workers.c.id == worker_id).values(heartbeat_at=time)
        if not connection.execute(update).rowcount:
            profile = {"host": socket.gethostname(), **abilities.model_dump(mode="json")}
            insert_new(connection, workers, id=worker_id, heartbeat_at=time, profile=profile)


def sign_off(engine: sa.Engine, worker_id: str) -> None:
    with writing(engine) as connection:
        forgotten = workers.c.heartbeat_at < clock(connection) - _SILENCE_UNTIL_FORGOTTEN
        connection.execute(sa.delete(workers).where((workers.c.id == worker_id) | forgotten))


def living_workers(engine: sa.Engine) -> set[str]:
    with engine.connect() as connection:
        return set(connection.scalars(sa.select(workers.c.id).where(_living(connection))))


def known_workers(engine: sa.Engine) -> set[str]:
    """The silent ones too: all that have not been signed off."""
    with engine.connect() as connection:
        return set(connection.scalars(sa.select(workers.c.id)))


def lost_at(connection: sa.Connection, worker_id: str, started_at: datetime) -> datetime | None:
    """When the worker that started a job was last heard, if it counts as dead."""
    beat_at = connection.scalar(sa.select(workers.c.heartbeat_at).where(workers.c.id == worker_id))
    heard = beat_at or started_at
    return max(heard, started_at) if clock(connection) - heard >= _SILENCE_UNTIL_DEAD else None


def list_workers(engine: sa.Engine) -> list[Worker]:
    """The living ones, by host."""
    running = sa.select(jobs.c.worker_id, jobs.c.id).where(jobs.c.status == "running")
    with engine.connect() as connection:
        rows = connection.execute(sa.select(workers).where(_living(connection))).all()
        # Of the jobs that share a run, the first stands.
        newest_first = connection.execute(running.order_by(jobs.c.number.desc()))
        job_of = {row.worker_id: row.id for row in newest_first}
    found = [
        Worker(id=row.id, job_id=job_of.get(row.id), last_seen=row.heartbeat_at, **row.profile)
        for row in rows
        if row.profile  # Not one of an earlier release, which left a moment ago.
    ]
    return sorted(found, key=lambda worker: (worker.host, worker.id))


def require_worker_for(engine: sa.Engine, provider: Provider) -> None:
    """A job for CPUs waits for any worker; one for CUDA might wait for ever."""
    if provider != "cpu" and not any(provider in one.providers for one in list_workers(engine)):
        raise no_cuda_worker()


def no_cuda_worker() -> KilnError:
    return KilnError(
        ErrorCode.PROVIDER_UNAVAILABLE,
        "CUDA was asked for, but no worker that has it is alive. Start `onnxkiln worker` with "
        "onnxruntime-gpu on a machine with an NVIDIA GPU, or use the provider cpu.",
    )


def _living(connection: sa.Connection) -> sa.ColumnElement[bool]:
    return workers.c.heartbeat_at > clock(connection) - _SILENCE_UNTIL_DEAD
