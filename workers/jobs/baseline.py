"""Find the job that `max_regression` compares with."""

from typing import Any

import sqlalchemy as sa

from workers.contract.job import Job
from workers.contract.model_id import is_local
from workers.contract.report import Report
from workers.jobs.gates import Baseline
from workers.jobs.records import as_job
from workers.jobs.tables import jobs, reports

# The request's fields that do not change what is built or how it is measured.
_NOT_OPTIONS = {"model_id", "revision", "gates", "callback_url"}


def find_baseline(connection: sa.Connection, job: Job, report: Report) -> Baseline | None:
    """The latest job that passed for another commit, with the same options and kind of machine."""
    commit, model_id = _commit(job, report), job.request.model_id
    if commit is None:
        return None
    stored = jobs.c.request["model_id"].as_string()
    same_model = (  # The Hub ignores letter case.
        stored == model_id if is_local(model_id) else sa.func.lower(stored) == model_id.lower()
    )
    query = sa.select(jobs).where(jobs.c.verdict == "passed", same_model)
    for row in connection.execute(query.order_by(jobs.c.number.desc())).mappings().all():
        body = connection.scalar(sa.select(reports.c.body).where(reports.c.job_id == row["id"]))
        if body is None:  # Deleted just now.
            continue
        other, its_report = as_job(row), Report.model_validate_json(body)
        its_commit = _commit(other, its_report)
        comparable = _conditions(other, its_report) == _conditions(job, report)
        if comparable and its_commit is not None and its_commit != commit:
            return Baseline(other.id, its_commit, its_report)
    return None


def _commit(job: Job, report: Report) -> str | None:
    """A local folder has no commit of its own, but the push that triggered its job has one."""
    return report.source.commit or (job.trigger.commit if job.trigger else None)


def _conditions(job: Job, report: Report) -> dict[str, Any]:
    return job.request.model_dump(exclude=_NOT_OPTIONS) | {
        # What was done, however the request spelled it.
        "task": report.source.task,
        "passes": job.request.passes.names(),
        "machine": report.machine.model_dump(exclude={"memory_bytes"}),
    }
