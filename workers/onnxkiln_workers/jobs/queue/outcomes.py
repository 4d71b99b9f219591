"""End a job with a run's result, or with its failure."""

from typing import Any

import sqlalchemy as sa

from onnxkiln_workers.contract.errors import ErrorInfo
from onnxkiln_workers.contract.gates import verdict_of
from onnxkiln_workers.contract.job import Summary
from onnxkiln_workers.contract.report import Report
from onnxkiln_workers.jobs.db.job_rows import Row, as_job, change_status
from onnxkiln_workers.jobs.db.tables import reports
from onnxkiln_workers.jobs.queue.judging import gate_results
from onnxkiln_workers.reporting.captions import fused_count


def succeed(
    connection: sa.Connection, row: Row, report: Report, artifact_key: str, **values: Any
) -> None:
    results = gate_results(connection, as_job(row), report)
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
