"""Each job judges a run's result by its own gates and baseline, and tells the run of both."""

from typing import Any

import sqlalchemy as sa

from onnxkiln_workers.contract.gates import GateResult, Gates
from onnxkiln_workers.contract.model_id import is_local
from onnxkiln_workers.contract.orders import Goal
from onnxkiln_workers.contract.report import Machine, Report
from onnxkiln_workers.jobs.db.history import Asked, commit_of, same_model
from onnxkiln_workers.jobs.db.job_rows import Row, as_job, find_row
from onnxkiln_workers.jobs.db.tables import jobs, reports
from onnxkiln_workers.jobs.submit.source_ids import without_base
from onnxkiln_workers.reporting.gates import Baseline, judge, workloads_in


def gate_results(connection: sa.Connection, job: Asked, report: Report) -> list[GateResult]:
    source = report.source
    baseline = _find_baseline(connection, job, source.commit, source.task, report.machine)
    return judge(job.request.gates, report, baseline)


def is_undecided(connection: sa.Connection, job: Asked, report: Report) -> bool:
    return any(result.undecided for result in gate_results(connection, job, report))


def goal_of(connection: sa.Connection, row: Row, machine: Machine | None) -> Goal:
    """Before the run, when an inferred task is not known yet: the baseline may have any."""
    job = as_job(row)
    commit = None if is_local(job.request.model_id) else without_base(row["source"])
    baseline = machine and _find_baseline(connection, job, commit, job.request.task, machine)
    earlier = workloads_in(baseline.report) if baseline else []
    return Goal(gates=job.request.gates or Gates(), baseline=earlier)


def _find_baseline(
    connection: sa.Connection, job: Asked, built: str | None, task: str | None, machine: Machine
) -> Baseline | None:
    """The latest job that passed for another commit, with the same options and kind of machine."""
    request, commit = job.request, commit_of(job, built)
    if request.gates is None or request.gates.max_regression is None or commit is None:
        return None
    kind = machine.kind(request.provider)
    query = sa.select(jobs.c.id).where(jobs.c.verdict == "passed", same_model(request.model_id))
    for other_id in connection.scalars(query.order_by(jobs.c.number.desc())).all():
        row = find_row(connection, other_id)
        if row is None or (other := as_job(row)).summary is None:  # Deleted just now.
            continue
        its_commit, its_task = commit_of(other, other.summary.commit), other.summary.task
        is_alike = _options(other, its_task) == _options(job, task or its_task)
        if its_commit in (None, commit) or not is_alike:
            continue
        body = connection.scalar(sa.select(reports.c.body).where(reports.c.job_id == other_id))
        its = Report.model_validate_json(body) if body else None
        if its_commit and its and its.machine.kind(request.provider) == kind:
            return Baseline(other_id, its_commit, its)
    return None


def _options(job: Asked, task: str) -> dict[str, Any]:
    return job.request.options() | {"task": task}
