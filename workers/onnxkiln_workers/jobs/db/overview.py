"""A job's story in few events, for a page that is read again every second."""

import sqlalchemy as sa
from pydantic import TypeAdapter

from onnxkiln_workers.contract.job import Event
from onnxkiln_workers.jobs.db.tables import events

_MAX_EVENTS = 2000
_EVENT: TypeAdapter[Event] = TypeAdapter(Event)


def notable_events(engine: sa.Engine, job_id: str) -> list[Event]:
    """Every event but the downloads, of which a large model has thousands; of those, the last."""
    its_own, download = events.c.job_id == job_id, events.c.type == "download"
    last_download = sa.select(sa.func.max(events.c.id)).where(its_own, download).correlate(None)
    query = (
        sa.select(events.c.body)
        .where(its_own, ~download | (events.c.id == last_download.scalar_subquery()))
        .order_by(events.c.id.desc())
        .limit(_MAX_EVENTS)
    )
    with engine.connect() as connection:
        return [_EVENT.validate_json(body) for body in reversed(connection.scalars(query).all())]
