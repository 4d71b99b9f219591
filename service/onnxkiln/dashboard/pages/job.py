"""One job, while it runs and after, and what can be done with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from fastapi import Request, Response
from markupsafe import Markup

from onnxkiln.api.state import Deployed, Jobs
from onnxkiln.dashboard import form
from onnxkiln.dashboard.advice import advice_for
from onnxkiln.dashboard.commands import download_commands, submit_command
from onnxkiln.dashboard.figures import duration
from onnxkiln.dashboard.form_fields import GATE_FIELDS
from onnxkiln.dashboard.rendering import go_to, local_path, page_router, render
from onnxkiln.dashboard.starting import start_once
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.job import Event, Job
from onnxkiln_workers.contract.progress import STAGES, Download, Stage
from onnxkiln_workers.contract.report import Report
from onnxkiln_workers.jobs.db.listing import notable_events
from onnxkiln_workers.jobs.queue.attempts import MAX_ATTEMPTS
from onnxkiln_workers.jobs.queue.heartbeats import living_workers
from onnxkiln_workers.reporting import findings
from onnxkiln_workers.reporting.captions import fused_count, reference, shares
from onnxkiln_workers.reporting.charts import plot_candidates
from onnxkiln_workers.reporting.publication import describe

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
        max_attempts=MAX_ATTEMPTS,
        advice=job.error and advice_for(job.error.code),
        command=submit_command(request, body),
        download=job.links.artifact and download_commands(request, job),
        gate_fields={gate.name: gate for gate in GATE_FIELDS},
        describe_push=describe,
        report=report,
        **(_findings(report) if report else {}),
    )


@router.post("/ui/jobs/{id}/again")
def run_again(jobs: Jobs, id: str, values: form.Posted) -> Response:
    forced = jobs.get(id).request.model_copy(update={"force": True})
    return start_once(jobs, forced, values)


@router.post("/ui/jobs/{id}/publish")
def publish_again(jobs: Jobs, id: str, values: form.Posted) -> Response:
    reusing = jobs.get(id).request.model_copy(update={"force": False})
    return start_once(jobs, reusing, values)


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
        "describe_expands": findings.describe_expands,
        "choice_rule": findings.CHOICE_RULE,
        "shares": shares(report.layers),
        "plot": Markup(plot_candidates(report.candidates, reference(report.source), "100%") or ""),
    }


@dataclass(frozen=True)
class StageState:
    stage: Stage
    state: str = "waiting"  # Or done, running, failed, cancelled, interrupted.
    seconds: float | None = None


@dataclass(frozen=True)
class Line:
    time: datetime
    level: str
    text: str


@dataclass(frozen=True)
class Timeline:
    stages: list[StageState]
    download: Download | None
    step: str | None  # Where the running stage is.
    log: list[Line]


def build_timeline(job: Job, events: Sequence[Event], now: datetime) -> Timeline:
    stages: dict[Stage, StageState] = {}
    download, step, log = None, None, []
    status = "interrupted" if job.worker_lost_at else job.status
    for event in events:
        if event.type not in ("log", "download"):
            step = None
        if event.type == "status":
            if not event.job.finished:  # Another attempt starts from nothing.
                stages, download = {}, None
            error = event.job.error
            text = f"Failed: {error.message}" if error else f"{event.job.status.capitalize()}."
            log.append(Line(event.time, "error" if error else "stage", text))
        elif event.type == "stage_started":
            seconds = max(((job.finished_at or now) - event.time).total_seconds(), 0)
            state = "done" if status == "succeeded" else status
            stages[event.stage] = StageState(event.stage, state, seconds)
            log.append(Line(event.time, "stage", f"Started {event.stage}."))
        elif event.type == "stage_finished":
            stages[event.stage], download = StageState(event.stage, "done", event.seconds), None
            text = f"Finished {event.stage} in {duration(event.seconds)}."
            log.append(Line(event.time, "stage", text))
        elif event.type == "download":
            download = event
        elif event.type == "log" and event.step:
            step = event.message
        elif event.type == "log":
            log.append(Line(event.time, event.level, event.message))
    ran_nothing = job.reused_from and job.finished and not stages
    return Timeline(
        [] if ran_nothing else [stages.get(stage, StageState(stage)) for stage in STAGES],
        download if status == "running" else None,
        step,
        log,
    )
