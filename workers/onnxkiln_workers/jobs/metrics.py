"""Running totals of outcomes and times, shared by every process through the database.

They outlive the jobs that they count. A writer only inserts, so it waits for no other writer; a
series' total is the sum of its rows, which the workers fold into one now and then.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass

import sqlalchemy as sa

from onnxkiln_workers.contract.job import UNFINISHED, Job
from onnxkiln_workers.contract.progress import StageFinished
from onnxkiln_workers.jobs.db.database import writing
from onnxkiln_workers.jobs.db.tables import jobs, metric_rows

# A stage takes from under a second to hours. A stored time is rounded up to one of these.
BOUNDS_SECONDS = (0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, float("inf"))
# Well above the number of series, and few enough to sum at every scrape.
_ROWS_KEPT = 1000
# Keeps the transaction short.
_ROWS_PER_FOLD = 20_000


@dataclass(frozen=True)
class Total:
    count: int
    seconds: float


def count_stage(connection: sa.Connection, finished: StageFinished) -> None:
    _add_time(connection, "stage", finished.stage, finished.seconds)


def count_outcome(connection: sa.Connection, job: Job) -> None:
    """In the transaction that ends the job, so that it counts exactly once."""
    _add(
        connection, ("outcome", job.status, job.error.code if job.error else "", job.verdict or "")
    )
    if job.started_at:
        waited = (job.started_at - job.created_at).total_seconds()
        _add_time(connection, "wait", "", max(waited, 0))  # A clock may be set back.


def unfinished_jobs(engine: sa.Engine) -> Counter[str]:
    """By status. The index leads to them alone, however many have ended."""
    query = sa.select(jobs.c.status, sa.func.count()).where(jobs.c.status.in_(UNFINISHED))
    with engine.connect() as connection:
        return Counter({row[0]: row[1] for row in connection.execute(query.group_by("status"))})


def read_totals(engine: sa.Engine) -> dict[tuple[str, ...], Total]:
    sums = sa.func.sum(metric_rows.c.amount), sa.func.sum(metric_rows.c.seconds)
    with engine.connect() as connection:
        rows = connection.execute(sa.select(metric_rows.c.series, *sums).group_by("series")).all()
    return {tuple(name.split("/")): Total(int(count), seconds) for name, count, seconds in rows}


def fold_metrics(engine: sa.Engine) -> None:
    with engine.connect() as connection:
        stored = connection.execute(
            sa.select(sa.func.count()).select_from(metric_rows)
        ).scalar_one()
    if stored <= _ROWS_KEPT:
        return
    # Two processes that fold at once take different rows.
    free = sa.select(metric_rows.c.number).with_for_update(skip_locked=True).limit(_ROWS_PER_FOLD)
    take = sa.delete(metric_rows).where(metric_rows.c.number.in_(free))
    amounts: Counter[str] = Counter()
    times: defaultdict[str, float] = defaultdict(float)
    with writing(engine) as connection:
        taken = take.returning(metric_rows.c.series, metric_rows.c.amount, metric_rows.c.seconds)
        for series, amount, seconds in connection.execute(taken).all():
            amounts[series] += amount
            times[series] += seconds
        if amounts:
            folded = [{"series": s, "amount": n, "seconds": times[s]} for s, n in amounts.items()]
            connection.execute(sa.insert(metric_rows), folded)


def _add_time(connection: sa.Connection, kind: str, label: str, seconds: float) -> None:
    bound = BOUNDS_SECONDS[bisect_left(BOUNDS_SECONDS, seconds)]
    _add(connection, (kind, label, f"{bound:g}"), seconds)


def _add(connection: sa.Connection, series: tuple[str, ...], seconds: float = 0) -> None:
    connection.execute(
        sa.insert(metric_rows).values(series="/".join(series), amount=1, seconds=seconds)
    )
