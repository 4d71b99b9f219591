"""A job and its events, as every caller sees them."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from onnxkiln_workers.contract.errors import ErrorInfo
from onnxkiln_workers.contract.gates import GateResult, Verdict
from onnxkiln_workers.contract.measurements import Interval
from onnxkiln_workers.contract.progress import (
    Download,
    Log,
    Stage,
    StageFinished,
    StageStarted,
    Step,
)
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.samples import SampleFile, SampleKind

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
UNFINISHED: tuple[Status, ...] = ("queued", "running")
Sender = Literal["huggingface", "github", "gitlab", "ci"]
DeliveryKind = Literal["callback", "github_status"]
CommitState = Literal["pending", "success", "failure", "error"]
PushStatus = Literal["waiting", "pending", "published", "failed", "superseded", "skipped"]


class Links(BaseModel):
    """Paths on the service."""

    self: str
    events: str
    report: str | None = Field(description="Null while there is no report.")
    artifact: str | None = Field(description="Null while there is no artifact.")


class Trigger(BaseModel):
    """The webhook that started a job. `ci` tells of no push, so it has only a `sender`."""

    sender: Sender
    repository: str | None = None
    ref: str | None = Field(None, examples=["refs/heads/main"])
    commit: str | None = None


class Delivery(BaseModel):
    """A message about the job to another system."""

    id: str = Field(description="A callback's `webhook-id`, the same in every attempt.")
    kind: DeliveryKind
    target: str = Field(description="A callback's URL; a status's path in GitHub's API.")
    state: CommitState | None = Field(None, description="What a commit status says.")
    status: Literal["pending", "delivered", "failed"] = "pending"
    attempts: int = 0
    last_attempt_at: datetime | None = None
    next_attempt_at: datetime | None = None
    response_status: int | None = Field(None, description="The HTTP status of the last attempt.")
    error: str | None = Field(None, description="Why the last attempt failed.")


class Publication(BaseModel):
    """The push of an artifact to the Hub."""

    repository: str
    status: PushStatus = Field(
        description="`waiting` for the job to end; `pending` until it is pushed or given up; "
        "`superseded` by a newer artifact; `skipped` unless the job passed."
    )
    commit: str | None = Field(None, description="The repository's commit that holds the artifact.")
    url: str | None = Field(None, description="The artifact's page on the Hub, at that commit.")
    notes: list[str] = Field([], description="What the push left as it was, and why.")
    attempts: int = 0
    last_attempt_at: datetime | None = None
    next_attempt_at: datetime | None = None
    error: str | None = Field(None, description="Why the last attempt failed.")


class Summary(BaseModel):
    """The report's main figures."""

    commit: str | None = Field(description="Null for a local folder.")
    task: str
    precision: str | None = Field(None, description="What was delivered; never `auto`.")
    speedup: Interval | None
    size_bytes: int | None = Field(description="Of the graphs and their weights.")
    baseline_size_bytes: int | None = Field(description="The same, of the plain export.")
    blocks_fused: int
    blocks_total: int


class Job(BaseModel):
    id: str
    status: Status
    stage: Stage | None = Field(description="The stage that runs, or in which the job ended.")
    step: Step | None = Field(
        None, description="Where that stage is. Null unless the job runs, and in events."
    )
    queue_position: int | None = Field(
        None, description="1 is next. Null unless the job is queued, and in events."
    )
    worker_lost_at: datetime | None = Field(
        None,
        description="Set while the job is `running` but its worker has fallen silent: when that "
        "worker was last heard. Another worker starts the job over. Null otherwise, and in events.",
    )
    verdict: Verdict | None = Field(
        description="`failed` if a gate was missed. Null unless the job succeeded."
    )
    gates: list[GateResult] = Field([], description="One for each gate, once the job succeeded.")
    summary: Summary | None = Field(None, description="Null unless the job succeeded.")
    error: ErrorInfo | None = Field(description="Null unless the job failed.")
    request: OptimizeRequest = Field(
        description="The request, normalised and with its defaults. `samples` is an upload's id."
    )
    reused_from: str | None = Field(
        None,
        description="The job whose run this one shares or reuses. It may have been deleted since.",
    )
    trigger: Trigger | None = Field(None, description="Null unless a webhook started it.")
    deliveries: list[Delivery] = Field([], description="They go on after the job's last event.")
    publication: Publication | None = Field(
        None, description="Null unless the request has `publish`. It too goes on after that event."
    )
    attempts: int = Field(description="How often a worker has started it and not handed it back.")
    created_at: datetime
    started_at: datetime | None = Field(description="When the latest attempt began.")
    finished_at: datetime | None
    artifact_expired_at: datetime | None = Field(
        None, description="When retention removed the artifact. The report stays."
    )
    links: Links

    @property
    def finished(self) -> bool:
        return self.status not in UNFINISHED


class JobPage(BaseModel):
    jobs: list[Job] = Field(description="The newest first.")
    next: str | None = Field(description="The `cursor` of the next page; null on the last.")


class Upload(BaseModel):
    """Samples that the service keeps."""

    id: str = Field(description="For a request's `samples`. Equal samples have the same id.")
    kind: SampleKind
    count: int
    size_bytes: int = Field(description="As stored.")
    sample_file: SampleFile | None = Field(
        None, description="For a file of texts. Of several with these samples, the latest."
    )


class ModelUpload(BaseModel):
    """An ONNX model that the service keeps."""

    id: str = Field(
        description="For a request's `model_id`: `upload:`, the hash of its files, and its name."
    )
    kind: Literal["model"] = "model"
    count: int = Field(description="Its files.")
    size_bytes: int = Field(description="As stored.")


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
