"""What a parent and the pipeline's child process say to each other.

The parent writes one order, as JSON, to the child's standard input. The child answers on its
standard output with a line of JSON per message: progress, and at last one result.
"""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

from onnxkiln_workers.contract.errors import ErrorInfo
from onnxkiln_workers.contract.gates import Gates
from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.contract.measurements import WorkloadResult
from onnxkiln_workers.contract.progress import Download, Log, StageFinished, StageStarted
from onnxkiln_workers.contract.report import Machine, Report, RewriteReport
from onnxkiln_workers.contract.request import OptimizeRequest, PassSelection
from onnxkiln_workers.contract.samples import SampleFile


class Goal(BaseModel):
    """One job's gates, which the run measures long enough to decide."""

    gates: Gates
    baseline: list[WorkloadResult] = []  # What `max_regression` is expected to compare with.


class OptimizeOrder(BaseModel):
    type: Literal["optimize"] = "optimize"
    request: OptimizeRequest
    output: Path
    scratch: Path
    samples: Path | None = None  # Saved by `onnxkiln_workers.samples`.
    sample_file: SampleFile | None = None
    # Under which an adapter's base may lie on disk. None: anywhere, as for the command line.
    base_roots: tuple[Path, ...] | None = None
    # The commits whose code a request may trust. None: any model's.
    trusted_code: tuple[str, ...] | None = None
    # Of every job that shares the run. Default: the request's own gates.
    goals: tuple[Goal, ...] = ()


class RewriteOrder(BaseModel):
    type: Literal["rewrite"] = "rewrite"
    source: Path
    target: Path
    passes: PassSelection
    provider: Provider
    consumer: Literal["onnxruntime", "onnx"] = "onnxruntime"
    min_onnxruntime: str | None = None
    num_heads: int | None = Field(ge=1)
    hidden_size: int | None = Field(ge=1)
    samples: Path | None = None


class Optimized(BaseModel):
    type: Literal["optimized"] = "optimized"
    report: Report


class Rewritten(BaseModel):
    type: Literal["rewritten"] = "rewritten"
    report: RewriteReport


class Failed(BaseModel):
    type: Literal["failed"] = "failed"
    error: ErrorInfo
    report: Report | None = None


Order = OptimizeOrder | RewriteOrder
Result = Optimized | Rewritten | Failed
Message = StageStarted | StageFinished | Download | Log | Result

ORDER: TypeAdapter[Order] = TypeAdapter(Annotated[Order, Field(discriminator="type")])
MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="type")])


class Abilities(BaseModel):
    """What a worker's machine and libraries can do, as `exporters.abilities` prints it."""

    # Plain text: a worker of a later release may know more providers.
    providers: tuple[str, ...]
    machine: Machine
    versions: dict[str, str]
