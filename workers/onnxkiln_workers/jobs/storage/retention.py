"""Let artifacts and uploads expire, by age and by total size. Jobs and their reports stay."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

import sqlalchemy as sa

from onnxkiln_workers.contract.job import UNFINISHED
from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.jobs.db.database import clock, writing
from onnxkiln_workers.jobs.db.job_rows import discard_artifact, lock_recipe
from onnxkiln_workers.jobs.db.tables import jobs, uploads
from onnxkiln_workers.jobs.publish.pushes import NEEDED_ARTIFACTS

# Time for the request that will name an upload to arrive, however full the storage is.
_UPLOAD_GRACE = timedelta(hours=1)
_DAY = timedelta(days=1)
# Taking over from dead workers waits for this pass. What is left goes in the next.
_MAX_PER_PASS = 200

log = logging.getLogger(__name__)

_LIVING = jobs.c.status.in_(UNFINISHED) | jobs.c.artifact_key.is_not(None)
_NEEDED = sa.or_(
    *(
        sa.exists().where(one == uploads.c.id, _LIVING)
        for one in (jobs.c.upload_id, jobs.c.model_id)
    )
)


@dataclass(frozen=True)
class _Stored:
    key: str
    size_bytes: int
    used_at: datetime
    recipe: str | None = None
    is_upload: bool = False


def enforce_retention(engine: sa.Engine, settings: Settings) -> None:
    """Note what must go; `remove_discarded` removes it. Any number of workers may do so at once."""
    with engine.connect() as connection:
        due = _due(connection, settings)
    for one in due[:_MAX_PER_PASS]:
        with writing(engine) as connection:
            # Each checks that it has not been used since it was chosen.
            if (_expire_upload if one.is_upload else _expire_artifact)(connection, one):
                discard_artifact(connection, one.key)
                log.info("%s has expired (%d bytes).", one.key, one.size_bytes)


def _due(connection: sa.Connection, settings: Settings) -> list[_Stored]:
    time = clock(connection)
    days, room = settings.artifact_retention_days, settings.artifact_retention_bytes
    artifacts = [] if days is None and room is None else _artifacts(connection)
    unused = _unused_uploads(connection)
    unpushed = set(connection.scalars(NEEDED_ARTIFACTS))

    def too_old(one: _Stored) -> bool:
        limit = settings.upload_retention_days if one.is_upload else days
        return limit is not None and (time - one.used_at) / _DAY > limit

    due = [one for one in (*artifacts, *unused) if too_old(one) and one.key not in unpushed]
    if room is None:
        return due
    total = int(connection.scalar(sa.select(sa.func.sum(uploads.c.size_bytes))) or 0)
    total += _size(artifacts) - _size(due)
    # The latest artifact stays even if it alone is too large: its caller has yet to download it.
    spare = [*artifacts[:-1], *(one for one in unused if time - one.used_at > _UPLOAD_GRACE)]
    for one in sorted(spare, key=lambda one: one.used_at):
        if total > room and not too_old(one) and one.key not in unpushed:
            due.append(one)
            total -= one.size_bytes
    return due


def _size(stored: Sequence[_Stored]) -> int:
    return sum(one.size_bytes for one in stored)


def _artifacts(connection: sa.Connection) -> list[_Stored]:
    """The least recently built or reused first. One that several jobs share counts once."""
    used_at = sa.func.max(jobs.c.finished_at)
    query = (
        sa.select(jobs.c.artifact_key, sa.func.max(jobs.c.artifact_bytes), used_at, jobs.c.recipe)
        .where(jobs.c.artifact_key.is_not(None))
        .group_by(jobs.c.artifact_key, jobs.c.recipe)
        .order_by(used_at)
    )
    return [_Stored(*row) for row in connection.execute(query)]


def _unused_uploads(connection: sa.Connection) -> list[_Stored]:
    query = sa.select(uploads.c.key, uploads.c.size_bytes, uploads.c.used_at).where(~_NEEDED)
    rows = connection.execute(query)
    return [_Stored(key, size, used_at, is_upload=True) for key, size, used_at in rows]


def _expire_artifact(connection: sa.Connection, artifact: _Stored) -> bool:
    lock_recipe(connection, artifact.recipe)
    its_jobs = jobs.c.artifact_key == artifact.key
    used_at = connection.scalar(sa.select(sa.func.max(jobs.c.finished_at)).where(its_jobs))
    if used_at != artifact.used_at:
        return False
    expired = {"artifact_key": None, "artifact_expired_at": clock(connection)}
    connection.execute(sa.update(jobs).where(its_jobs).values(expired))
    return True


def _expire_upload(connection: sa.Connection, upload: _Stored) -> bool:
    untouched = (uploads.c.key == upload.key) & (uploads.c.used_at == upload.used_at)
    return connection.execute(sa.delete(uploads).where(untouched)).rowcount > 0
