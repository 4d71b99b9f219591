"""`report.json`: everything that a run found and did."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from onnxkiln_workers.contract.accuracy import Accuracy, Layer, Precision
from onnxkiln_workers.contract.errors import ErrorCode, ErrorInfo, KilnError
from onnxkiln_workers.contract.graphs import GraphReport, PassName, Provider
from onnxkiln_workers.contract.measurements import Benchmark, Interval, Parity
from onnxkiln_workers.contract.progress import Stage
from onnxkiln_workers.contract.targets import TargetReport


class Base(BaseModel):
    """The model that an adapter names."""

    model_id: str = Field(description="The Hub id; for a local folder, its name alone.")
    revision: str | None = Field(None, description="As the adapter names it.")
    commit: str | None = Field(description="Null for a local folder.")


class Source(BaseModel):
    model_id: str = Field(description="The Hub id; for a local folder, its name alone.")
    commit: str | None = Field(description="Null for a local folder.")
    task: str
    model_type: str
    license: str | None = None
    format: Literal["pytorch", "onnx"] = Field(
        "pytorch", description="What parity, accuracy and speed were judged against."
    )
    exporter: Literal["optimum", "traced"] | None = Field(
        None,
        description="What made the plain graphs: Optimum under transformers 4, or a trace under "
        "transformers 5. Null for an ONNX source, and in reports from before there were two.",
    )
    adapter: str | None = Field(None, description="The kind of PEFT adapter that was merged.")
    base: Base | None = Field(None, description="Null also where it lay beside its adapter.")


class Machine(BaseModel):
    cpu: str
    cores: int = Field(description="The cores that the process may use.")
    memory_bytes: int
    platform: str
    gpu: str | None = None

    def kind(self, provider: Provider) -> dict[str, object]:
        """What decides its speed. A worker names its GPU even for a job that does not use it."""
        return self.model_dump(
            exclude={"memory_bytes"} if provider == "cuda" else {"memory_bytes", "gpu"}
        )


class Requirements(BaseModel):
    provider: Provider
    opsets: dict[str, int]
    min_onnxruntime: str


class DroppedPass(BaseModel):
    name: PassName
    reason: str


class FileEntry(BaseModel):
    path: str
    size_bytes: int
    sha256: str


class Fallback(BaseModel):
    """A compute node that the provider left to the CPU."""

    file: str
    node: str
    operator: str


class Candidate(BaseModel):
    """One of the precisions that `auto` tried."""

    precision: Precision
    accuracy: Accuracy | None = Field(description="Null if it could not be built or run.")
    speedup: Interval | None = Field(description="Over the plain export; null as `accuracy` is.")
    size_bytes: int | None
    delivered: bool
    reason: str | None = Field(None, description="Why it was not delivered.")


class Report(BaseModel):
    schema_version: Literal[1] = 1
    created_at: datetime
    source: Source
    precision: str = Field(description="Of the artifact; for `auto`, the one that it chose.")
    versions: dict[str, str]
    machine: Machine
    graphs: list[GraphReport]
    dropped_passes: list[DroppedPass] = []
    parity: Parity = Field(description="Of the graphs in fp32, before any lower precision.")
    accuracy: Accuracy | None = None
    layers: list[Layer] = Field([], description="For a lower precision: each layer's own.")
    candidates: list[Candidate] = Field([], description="For `auto`: every precision tried.")
    benchmark: Benchmark | None = None
    fallbacks: list[Fallback] = Field([], description="For CUDA: what runs on the CPU instead.")
    requires: Requirements | None = None
    target: TargetReport | None = Field(None, description="Null in older reports.")
    usage: str | None = Field(None, description="The model card's snippet.")
    usage_in_optimum: str | None = Field(
        None, description="The card's second snippet, for a model that generates in Optimum too."
    )
    files: list[FileEntry] = Field([], description="Every file of the artifact but this report.")
    stage_seconds: dict[Stage, float] = {}
    notes: list[str] = []
    error: ErrorInfo | None = Field(None, description="Set when the run delivered no artifact.")


class RewriteReport(BaseModel):
    """What `onnxkiln rewrite --json` prints."""

    schema_version: Literal[1] = 1
    versions: dict[str, str]
    graphs: list[GraphReport]
    dropped_passes: list[DroppedPass] = []
    parity: Parity
    requires: Requirements
    target: TargetReport | None = None
    files: list[FileEntry]
    notes: list[str] = []


class CheckFailed(KilnError):
    """A missed check: there is no artifact, and the report shows why."""

    def __init__(self, code: ErrorCode, message: str, report: Report) -> None:
        super().__init__(code, message)
        self.report = report.model_copy(update={"error": self.info})
