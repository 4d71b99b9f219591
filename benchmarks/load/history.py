"""A long history, written straight into the tables as copies of one real job."""

import uuid

import sqlalchemy as sa

from onnxkiln_workers.jobs.db.database import writing
from onnxkiln_workers.jobs.db.job_rows import require_row
from onnxkiln_workers.jobs.db.tables import events, jobs

MODELS = 100
_ROWS_PER_WRITE = 2000  # Short transactions: the worker beats meanwhile.
_ERROR = {"code": "export_failed", "message": "A stored failure."}


def fill(engine: sa.Engine, job_id: str, total: int) -> list[str]:
    """Add jobs until `total` are stored, each with its last event. A tenth of them failed."""
    with engine.connect() as connection:
        real = {k: v for k, v in require_row(connection, job_id).items() if k != "number"}
        last = sa.select(events).where(events.c.job_id == job_id).order_by(events.c.id.desc())
        event = dict(connection.execute(last).mappings().all()[0])
        stored = connection.execute(sa.select(sa.func.count()).select_from(jobs)).scalar_one()
    ids = []
    for start in range(stored, total, _ROWS_PER_WRITE):
        rows = [_copy(real, n) for n in range(start, min(start + _ROWS_PER_WRITE, total))]
        with writing(engine) as connection:
            connection.execute(sa.insert(jobs), rows)
            connection.execute(sa.insert(events), [event | {"job_id": row["id"]} for row in rows])
        ids += [row["id"] for row in rows]
    if engine.dialect.name == "postgresql":  # As its own housekeeping would within a minute.
        with writing(engine) as connection:
            connection.exec_driver_sql("ANALYZE jobs, job_events")
    return ids


def _copy(real: dict, number: int) -> dict:
    job_id, model_id = uuid.uuid4().hex, f"stored/model-{number % MODELS}"
    row = real | {"id": job_id, "run_id": job_id, "model_id": model_id, "recipe": model_id}
    row |= {"request": real["request"] | {"model_id": model_id}, "artifact_key": f"{job_id}.zip"}
    if number % 10 == number // MODELS % 10:
        row |= {"status": "failed", "error": _ERROR}
        row |= dict.fromkeys(("verdict", "summary", "artifact_key"))
    return row
