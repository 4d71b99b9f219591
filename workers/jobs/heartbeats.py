"""Which workers are alive, by the last time that each said so."""

from datetime import timedelta

import sqlalchemy as sa

from workers.jobs.database import writing
from workers.jobs.tables import now, workers

HEARTBEAT_SECONDS = 2
# Long enough for a loaded machine to miss many beats; another worker takes over within a minute.
_SILENCE_UNTIL_DEAD = timedelta(seconds=45)


def beat(engine: sa.Engine, worker_id: str) -> None:
    with writing(engine) as connection:
        update = sa.update(workers).where(workers.c.id == worker_id).values(heartbeat_at=now())
        if not connection.execute(update).rowcount:
            connection.execute(sa.insert(workers).values(id=worker_id, heartbeat_at=now()))


def living_workers(engine: sa.Engine) -> set[str]:
    recent = workers.c.heartbeat_at > now() - _SILENCE_UNTIL_DEAD
    with engine.connect() as connection:
        return set(connection.scalars(sa.select(workers.c.id).where(recent)))


def sign_off(engine: sa.Engine, worker_id: str) -> None:
    silent = workers.c.heartbeat_at <= now() - _SILENCE_UNTIL_DEAD
    with writing(engine) as connection:
        connection.execute(sa.delete(workers).where((workers.c.id == worker_id) | silent))
