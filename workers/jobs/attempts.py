"""Jobs as a worker handles them.

The queue may deliver a job twice, and a worker that was taken for dead may wake up. So each
attempt has an id, the job names the one attempt that counts, and every write checks it.
"""

import uuid
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from workers.contract.errors import ErrorCode, ErrorInfo
from workers.contract.gates import verdict_of
from workers.contract.job import UNFINISHED, Status, Summary
from workers.contract.progress import Log, Progress, StageStarted
from workers.contract.report import Report
from workers.contract.request import OptimizeRequest
from workers.jobs.baseline import find_baseline
from workers.jobs.database import writing
from workers.jobs.gates import judge
from workers.jobs.records import Row, add_event, as_job, change_status, find_row
from workers.jobs.tables import jobs, now, reports

# A model that takes its worker down must not take them all down, one after the other.
MAX_ATTEMPTS = 3


class Superseded(Exception):
    """The job was cancelled, or given to another worker."""


@dataclass(frozen=True)
class Attempt:
    engine: sa.Engine
    id: str
    job_id: str
    request: OptimizeRequest

    def require_current(self) -> None:
        with self.engine.connect() as connection:
            self._row(connection, lock=False)

    def record(self, progress: Progress) -> None:
        with writing(self.engine) as connection:
            self._row(connection)
            if isinstance(progress, StageStarted):
                this_job = jobs.c.id == self.job_id
                connection.execute(sa.update(jobs).where(this_job).values(stage=progress.stage))
            add_event(connection, self.job_id, progress)

    def succeed(self, report: Report, artifact_key: str) -> None:
        gates, baseline = self.request.gates, None
        if gates and gates.max_regression is not None:
            with self.engine.connect() as connection:
                job = as_job(self._row(connection, lock=False))
                baseline = find_baseline(connection, job, report)
        results = judge(gates, report, baseline)
        self._finish(
            "succeeded",
            report,
            verdict=verdict_of(results),
            gates=[result.model_dump(mode="json") for result in results],
            summary=_summarize(report).model_dump(mode="json"),
            artifact_key=artifact_key,
        )

    def fail(self, error: ErrorInfo, report: Report | None = None) -> None:
        self._finish("failed", report, error=error.model_dump(mode="json"))

    def hand_back(self) -> None:
        """Return the job to the queue as if this attempt had not been."""
        with writing(self.engine) as connection:
            row = self._row(connection)
            notice = Log(message="The worker was stopped. The job will start again.")
            _requeue(connection, row, notice, attempts=row["attempts"] - 1)

    def _finish(self, status: Status, report: Report | None, **values: Any) -> None:
        with writing(self.engine) as connection:
            row = self._row(connection)
            if report is not None:
                body = report.model_dump_json()
                connection.execute(sa.insert(reports).values(job_id=self.job_id, body=body))
            change_status(connection, row, status, has_report=report is not None, **values)

    def _row(self, connection: sa.Connection, lock: bool = True) -> Row:
        row = find_row(connection, self.job_id, lock)
        if row is None or row["attempt_id"] != self.id:
            raise Superseded
        return row


def begin_attempt(engine: sa.Engine, job_id: str, worker_id: str) -> Attempt | None:
    """Take the job that the queue has delivered. None if there is nothing left to do."""
    with writing(engine) as connection:
        row = find_row(connection, job_id, lock=True)
        if row is not None and row["status"] == "running":
            _write_off(connection, row)
            row = find_row(connection, job_id)
        if row is None or row["status"] not in UNFINISHED:
            return None
        attempt_id = f"{job_id}-{uuid.uuid4().hex[:8]}"
        job = change_status(
            connection,
            row,
            "running",
            attempt_id=attempt_id,
            worker_id=worker_id,
            attempts=row["attempts"] + 1,
            started_at=now(),
        )
    return Attempt(engine, attempt_id, job_id, job.request)


def write_off_attempts(engine: sa.Engine, worker_id: str) -> None:
    """End the attempts of a worker that has died."""
    query = sa.select(jobs).where(jobs.c.status == "running", jobs.c.worker_id == worker_id)
    with writing(engine) as connection:
        for row in connection.execute(query.with_for_update()).mappings().all():
            _write_off(connection, row)


def _summarize(report: Report) -> Summary:
    blocks = [block for graph in report.graphs for block in graph.attention]
    benchmark = report.benchmark
    return Summary(
        commit=report.source.commit,
        task=report.source.task,
        speedup=benchmark.speedup if benchmark else None,
        size_bytes=benchmark.optimized.size_bytes if benchmark else None,
        baseline_size_bytes=benchmark.baseline.size_bytes if benchmark else None,
        blocks_fused=sum(block.fused for block in blocks),
        blocks_total=len(blocks),
    )


def _write_off(connection: sa.Connection, row: Row) -> None:
    if row["attempts"] < MAX_ATTEMPTS:
        notice = Log(level="warning", message="The worker was lost. The job will start again.")
        _requeue(connection, row, notice)
        return
    error = ErrorInfo(
        code=ErrorCode.CRASHED,
        message=f"The job lost its worker {MAX_ATTEMPTS} times, so it is not tried again. The "
        "model may need more memory than the workers have; see their logs.",
    )
    change_status(connection, row, "failed", error=error.model_dump(mode="json"))


def _requeue(connection: sa.Connection, row: Row, notice: Log, **values: Any) -> None:
    add_event(connection, row["id"], notice)
    change_status(connection, row, "queued", stage=None, started_at=None, **values)
