"""A job and its events, as every caller sees them."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from workers.contract.errors import ErrorInfo
from workers.contract.progress import Download, Log, Stage, StageFinished, StageStarted
from workers.contract.request import OptimizeRequest

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
UNFINISHED: tuple[Status, ...] = ("queued", "running")


class Links(BaseModel):
    """Paths on the service."""

    self: str
    events: str
    report: str | None = Field(description="Null while there is no report.")
    artifact: str | None = Field(description="Null while there is no artifact.")


class Job(BaseModel):
    id: str
    status: Status
    stage: Stage | None = Field(description="The stage that runs, or in which the job ended.")
    verdict: Literal["passed", "failed"] | None = Field(
        description="Whether the artifact is fit to ship. Null unless the job succeeded."
    )
    error: ErrorInfo | None = Field(description="Null unless the job failed.")
    request: OptimizeRequest = Field(description="The request, normalised and with its defaults.")
    attempts: int = Field(description="How often a worker has started it and not handed it back.")
    created_at: datetime
    started_at: datetime | None = Field(description="When the latest attempt began.")
    finished_at: datetime | None
    links: Links

    @property
    def finished(self) -> bool:
        return self.status not in UNFINISHED


class JobPage(BaseModel):
    jobs: list[Job] = Field(description="The newest first.")
    next: str | None = Field(description="The `cursor` of the next page; null on the last.")


class StatusChanged(BaseModel):
    type: Literal["status"] = "status"
    job: Job


class _Stamped(BaseModel):
    id: int = Field(description="Counts from 1 within the job; the value for `Last-Event-ID`.")
    time: datetime


class StatusEvent(StatusChanged, _Stamped):
    """The job's status changed. The last event of a job is always of this kind."""


class StageStartedEvent(StageStarted, _Stamped):
    """A stage began."""


class StageFinishedEvent(StageFinished, _Stamped):
    """A stage ended well."""


class DownloadEvent(Download, _Stamped):
    """Part of a model's file arrived."""


class LogEvent(Log, _Stamped):
    """A line for people to read."""


Event = Annotated[
    StatusEvent | StageStartedEvent | StageFinishedEvent | DownloadEvent | LogEvent,
    Field(discriminator="type"),
]
