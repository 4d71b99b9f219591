"""One job, while it runs and after, and what can be done with it."""

from datetime import UTC, datetime
from typing import Any

from fastapi import Request, Response
from markupsafe import Markup

from onnxkiln.api.state import Deployed, Jobs
from onnxkiln.dashboard import form
from onnxkiln.dashboard.advice import advice_for
from onnxkiln.dashboard.commands import download_commands, submit_command
from onnxkiln.dashboard.rendering import go_to, local_path, page_router, render
from onnxkiln.dashboard.timeline import build_timeline
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.report import Report
from onnxkiln_workers.jobs.db.listing import notable_events
from onnxkiln_workers.jobs.queue.heartbeats import living_workers
from onnxkiln_workers.reporting import findings
from onnxkiln_workers.reporting.captions import fused_count, reference, shares
from onnxkiln_workers.reporting.charts import plot_candidates

router = page_router()


@router.get("/ui/jobs/{id}")
def show_job(request: Request, deployment: Deployed, id: str) -> Response:
    job = deployment.jobs.get(id)
    report = Report.model_validate_json(deployment.jobs.report(id)) if job.links.report else None
    body = job.request.model_dump(mode="json", exclude_defaults=True)
    return render(
        request,
        "job.html",
        job=job,
        timeline=build_timeline(job, notable_events(deployment.engine, id), datetime.now(UTC)),
        workers=len(living_workers(deployment.engine)),
        advice=job.error and advice_for(job.error.code),
        command=submit_command(request, body),
        download=job.links.artifact and download_commands(request, job),
        gate_fields={gate.name: gate for gate in form.GATE_FIELDS},
        report=report,
        **(_findings(report) if report else {}),
    )


@router.post("/ui/jobs/{id}/again")
def run_again(jobs: Jobs, id: str) -> Response:
    forced = jobs.get(id).request.model_copy(update={"force": True})
    return go_to(f"/ui/jobs/{jobs.submit(forced).id}")


@router.post("/ui/jobs/{id}/cancel")
def cancel(jobs: Jobs, id: str, values: form.Posted) -> Response:
    try:
        jobs.cancel(id)
    except KilnError as error:
        if error.code != ErrorCode.JOB_FINISHED:  # If so, the page will show how it ended.
            raise
    return go_to(local_path(values.get("next", "")))


@router.post("/ui/jobs/{id}/delete")
def delete(jobs: Jobs, id: str, values: form.Posted) -> Response:
    try:
        jobs.delete(id)
    except KilnError as error:
        if error.code != ErrorCode.JOB_NOT_FOUND:
            raise
    return go_to(local_path(values.get("next", "")))


def _findings(report: Report) -> dict[str, Any]:
    before = findings.total(graph.operators_before for graph in report.graphs)
    after = findings.total(graph.operators_after for graph in report.graphs)
    return {
        "headline": findings.headline(report),
        "worst": findings.worst_case(report.parity),
        "fused": fused_count(report.graphs),
        "block_rows": findings.block_rows(report),
        "operators": findings.count_changes(before, after),
        "shares": shares(report.layers),
        "plot": Markup(plot_candidates(report.candidates, reference(report.source), "100%") or ""),
    }
