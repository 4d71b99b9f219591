"""End a job with a run's result, which each job judges by its own gates and baseline."""

from typing import Any

import sqlalchemy as sa

from onnxkiln_workers.contract.errors import ErrorInfo
from onnxkiln_workers.contract.gates import verdict_of
from onnxkiln_workers.contract.job import Job, Summary
from onnxkiln_workers.contract.report import Report
from onnxkiln_workers.jobs.db.history import commit_of, same_model
from onnxkiln_workers.jobs.db.job_rows import Row, as_job, change_status, find_row
from onnxkiln_workers.jobs.db.tables import jobs, reports
from onnxkiln_workers.reporting.captions import fused_count
from onnxkiln_workers.reporting.gates import Baseline, judge


def succeed(
    connection: sa.Connection, row: Row, report: Report, artifact_key: str, **values: Any
) -> None:
    job, baseline = as_job(row), None
    gates = job.request.gates
    if gates and gates.max_regression is not None:
        baseline = _find_baseline(connection, job, report)
    results = judge(gates, report, baseline)
    _save_report(connection, row, report)
    change_status(
        connection,
        row,
        "succeeded",
        has_report=True,
        verdict=verdict_of(results),
        gates=[result.model_dump(mode="json") for result in results],
        summary=_summarize(report).model_dump(mode="json"),
        artifact_key=artifact_key,
        artifact_bytes=sum(file.size_bytes for file in report.files),
        **values,
    )


def fail(connection: sa.Connection, row: Row, error: ErrorInfo, report: Report | None) -> None:
    if report is not None:
        _save_report(connection, row, report)
    info = error.model_dump(mode="json")
    change_status(connection, row, "failed", has_report=report is not None, error=info)


def _save_report(connection: sa.Connection, row: Row, report: Report) -> None:
    connection.execute(sa.insert(reports).values(job_id=row["id"], body=report.model_dump_json()))


def _summarize(report: Report) -> Summary:
    fused, total = fused_count(report.graphs)
    benchmark = report.benchmark
    return Summary(
        commit=report.source.commit,
        task=report.source.task,
        precision=report.precision,
        speedup=benchmark.speedup if benchmark else None,
        size_bytes=benchmark.optimized.size_bytes if benchmark else None,
        baseline_size_bytes=benchmark.baseline.size_bytes if benchmark else None,
        blocks_fused=fused,
        blocks_total=total,
    )


def _find_baseline(connection: sa.Connection, job: Job, report: Report) -> Baseline | None:
    """The latest job that passed for another commit, with the same options and kind of machine."""
    commit, model_id = commit_of(job, report.source.commit), job.request.model_id
    if commit is None:
        return None
    options, machine = _options(job, report.source.task), _machine(report)
    query = sa.select(jobs.c.id).where(jobs.c.verdict == "passed", same_model(model_id))
    for other_id in connection.scalars(query.order_by(jobs.c.number.desc())).all():
        row = find_row(connection, other_id)
        if row is None or (other := as_job(row)).summary is None:  # Deleted just now.
            continue
        its_commit = commit_of(other, other.summary.commit)
        if its_commit in (None, commit) or _options(other, other.summary.task) != options:
            continue
        body = connection.scalar(sa.select(reports.c.body).where(reports.c.job_id == other_id))
        if its_commit and body and _machine(its := Report.model_validate_json(body)) == machine:
            return Baseline(other_id, its_commit, its)
    return None


def _options(job: Job, task: str) -> dict[str, Any]:
    return job.request.options() | {"task": task}


def _machine(report: Report) -> dict[str, Any]:
    return report.machine.model_dump(exclude={"memory_bytes"})
