"""A job's events, folded into what its page shows: the stages, the download and the log."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from onnxkiln.dashboard.figures import duration
from onnxkiln_workers.contract.job import Event, Job
from onnxkiln_workers.contract.progress import STAGES, Download, Stage


@dataclass(frozen=True)
class StageState:
    stage: Stage
    state: str = "waiting"  # Or done, running, failed, cancelled.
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
            state = "done" if job.status == "succeeded" else job.status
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
        download if job.status == "running" else None,
        step,
        log,
    )
