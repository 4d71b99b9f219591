"""Jobs as a worker handles them.

The queue may deliver a run twice, and a worker that was taken for dead may wake up. So each
attempt has an id, the run's jobs name the one attempt that counts, and every write checks it.
"""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from onnxkiln_workers.contract.errors import ErrorCode, ErrorInfo
from onnxkiln_workers.contract.model_id import is_local, upload_hash
from onnxkiln_workers.contract.orders import Goal
from onnxkiln_workers.contract.progress import Log, Progress, StageFinished, StageStarted
from onnxkiln_workers.contract.report import Report
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.jobs.db.database import clock, writing
from onnxkiln_workers.jobs.db.job_rows import (
    Row,
    add_event,
    as_job,
    change_status,
    next_in_run,
    run_rows,
)
from onnxkiln_workers.jobs.db.tables import jobs
from onnxkiln_workers.jobs.metrics import count_stage
from onnxkiln_workers.jobs.queue import outcomes
from onnxkiln_workers.jobs.queue.heartbeats import list_workers
from onnxkiln_workers.jobs.queue.judging import goal_of, is_undecided
from onnxkiln_workers.jobs.submit.reuse import answers, find_result, take_result
from onnxkiln_workers.jobs.submit.source_ids import (
    Listing,
    hash_folder,
    joined,
    list_folder,
    local_base,
)

# A model that takes its worker down must not take them all down, one after the other.
MAX_ATTEMPTS = 3
_LOST_TOO_OFTEN = ErrorInfo(
    code=ErrorCode.CRASHED,
    message=f"The job lost its worker {MAX_ATTEMPTS} times, so it is not tried again. The "
    "model may need more memory than the workers have; see their logs.",
)


class Superseded(Exception):
    """Every job of the run was cancelled, or the run was given to another worker."""


@dataclass(frozen=True)
class Attempt:
    engine: sa.Engine
    id: str
    run_id: str
    # The job whose request is carried out. The attempt outlasts it if others share the run.
    job_id: str
    request: OptimizeRequest
    # A local model's files, as they were when the attempt began.
    listing: Listing | None
    # Those of the folder that it names as its base, if it is an adapter.
    base_listing: Listing | None = None
    # Of the jobs that were in the run when the attempt began, the first job's first.
    goals: tuple[Goal, ...] = ()

    def require_current(self) -> None:
        with self.engine.connect() as connection:
            self._rows(connection, lock=False)

    def record(self, progress: Progress) -> None:
        with writing(self.engine) as connection:
            for row in self._rows(connection):
                if isinstance(progress, StageStarted):
                    this_job = jobs.c.id == row["id"]
                    connection.execute(sa.update(jobs).where(this_job).values(stage=progress.stage))
                add_event(connection, row["id"], progress)
            if isinstance(progress, StageFinished):
                count_stage(connection, progress)

    def succeed(self, report: Report, artifact_key: str) -> None:
        # What was built, which is not what was submitted if a branch or a file has changed since.
        source = report.source.commit or upload_hash(self.request.model_id)
        if is_local(self.request.model_id):
            source = hash_folder(self.request.model_id, self.listing)
        if base := report.source.base:
            source = joined(source, base.commit or self._hash_of_base())
        with writing(self.engine) as connection:
            for row in self._served(connection, source, built=True):
                job = as_job(row)
                came_late = all(goal.gates != job.request.gates for goal in self.goals)
                if came_late and is_undecided(connection, job, report):
                    _run_apart(connection, row, "measured too little to decide this job's gates")
                else:
                    outcomes.succeed(connection, row, report, artifact_key, source=source)

    def fail(self, error: ErrorInfo, report: Report | None = None) -> None:
        with writing(self.engine) as connection:
            for row in self._served(connection, report.source.commit if report else None):
                is_alike = _gate_workload(as_job(row).request) == _gate_workload(self.request)
                if error.code == ErrorCode.INVALID_WORKLOAD and not is_alike:
                    _run_apart(connection, row, "may have failed on another job's gates")
                else:
                    outcomes.fail(connection, row, error, report)

    def retry(self, error: ErrorInfo) -> None:
        """Queue the run again, or fail it with `error` if that was its last attempt."""
        with writing(self.engine) as connection:
            for row in self._rows(connection):
                _write_off(connection, row, "The job's process was killed.", error)

    def hand_back(self) -> None:
        """Return the run to the queue as if this attempt had not been."""
        with writing(self.engine) as connection:
            for row in self._rows(connection):
                _take_back(connection, row, "The worker was stopped. The job will start again.")

    def _hash_of_base(self) -> str | None:
        folder = local_base(self.request)
        return hash_folder(folder, self.base_listing) if folder else None

    def _served(
        self, connection: sa.Connection, source: str | None, built: bool = False
    ) -> list[Row]:
        """The jobs that this outcome answers. One with another revision may need its own."""
        served = []
        for row in self._rows(connection):
            its, ours = as_job(row).request, self.request
            same_name = (its.model_id, its.revision) == (ours.model_id, ours.revision)
            # A name may have meant other files when the attempt began than when this job came.
            joined_late = row["id"] != self.job_id and row["created_at"] > row["started_at"]
            same_files = source is not None and source == row["source"]
            if same_files or (same_name and not (built and joined_late)):
                served.append(row)
            else:
                _run_apart(connection, row, "may have read other files")
        return served

    def _rows(self, connection: sa.Connection, lock: bool = True) -> Sequence[Row]:
        rows = run_rows(connection, self.run_id, lock)
        if current := [row for row in rows if row["attempt_id"] == self.id]:
            return current
        raise Superseded


def begin_attempt(engine: sa.Engine, run_id: str, worker_id: str) -> Attempt | None:
    """Take the run that the queue has delivered. None if there is nothing left to do."""
    worker = next((one for one in list_workers(engine) if one.id == worker_id), None)
    with writing(engine) as connection:
        for row in run_rows(connection, run_id, lock=True):
            if row["status"] == "running":
                _write_off(connection, row)
        if (first := next_in_run(connection, run_id)) is None:
            return None
        request = as_job(first).request
        builder = worker.kind(request.provider) if worker else None
        rows = run_rows(connection, run_id)
        # It may have been built while the run waited, or no worker lived to say what suits it.
        if builder and not request.force:
            result = find_result(connection, first["recipe"], first["source"], [builder])
            if result and all(answers(connection, as_job(row), result) for row in rows):
                for row in rows:
                    take_result(connection, row, result)
                return None
        attempt_id = f"{first['id']}-{uuid.uuid4().hex[:8]}"
        goals = tuple(goal_of(connection, row, worker.machine if worker else None) for row in rows)
        for row in rows:
            change_status(
                connection,
                row,
                "running",
                attempt_id=attempt_id,
                worker_id=worker_id,
                builder=builder,
                reused_from=None if row["id"] == first["id"] else first["id"],
                attempts=row["attempts"] + 1,
                started_at=clock(connection),
            )
    listing = list_folder(request.model_id) if is_local(request.model_id) else None
    base_listing = list_folder(base) if (base := local_base(request)) else None
    return Attempt(engine, attempt_id, run_id, first["id"], request, listing, base_listing, goals)


def write_off_attempts(engine: sa.Engine, worker_id: str) -> None:
    """End the attempts of a worker that has died."""
    its_own = (jobs.c.status == "running") & (jobs.c.worker_id == worker_id)
    with engine.connect() as connection:
        run_ids = connection.scalars(sa.select(jobs.c.run_id).where(its_own).distinct()).all()
    for run_id in run_ids:
        with writing(engine) as connection:
            for row in run_rows(connection, run_id, lock=True):
                if row["worker_id"] == worker_id:
                    _write_off(connection, row)


def _write_off(
    connection: sa.Connection,
    row: Row,
    cause: str = "The worker was lost.",
    error: ErrorInfo = _LOST_TOO_OFTEN,
) -> None:
    if row["attempts"] < MAX_ATTEMPTS:
        _requeue(
            connection, row, Log(level="warning", message=f"{cause} The job will start again.")
        )
    else:
        outcomes.fail(connection, row, error, None)


def _gate_workload(request: OptimizeRequest) -> str | None:
    return request.gates.workload if request.gates else None


def _run_apart(connection: sa.Connection, row: Row, cause: str) -> None:
    notice = f"The shared run {cause}. The job will start again."
    _take_back(connection, row, notice, reused_from=None)


def _take_back(connection: sa.Connection, row: Row, notice: str, **values: Any) -> None:
    _requeue(connection, row, Log(message=notice), attempts=row["attempts"] - 1, **values)


def _requeue(connection: sa.Connection, row: Row, notice: Log, **values: Any) -> None:
    add_event(connection, row["id"], notice)
    change_status(connection, row, "queued", stage=None, started_at=None, **values)
