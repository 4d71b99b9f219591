"""What the pipeline says while it runs."""

from collections.abc import Callable
from typing import Annotated, Literal, get_args

from pydantic import BaseModel, Field

Stage = Literal["resolve", "export", "optimize", "verify", "benchmark", "package"]
STAGES: tuple[Stage, ...] = get_args(Stage)


class StageStarted(BaseModel):
    type: Literal["stage_started"] = "stage_started"
    stage: Stage


class StageFinished(BaseModel):
    type: Literal["stage_finished"] = "stage_finished"
    stage: Stage
    seconds: float


class Download(BaseModel):
    type: Literal["download"] = "download"
    file: str
    done_bytes: int
    total_bytes: int | None


class Step(BaseModel):
    """Where a stage is."""

    name: str = Field(description="What it counts, or does.", examples=["case", "layer"])
    number: int | None = Field(None, description="From 1. Null where nothing is counted.")
    total: int | None = None

    def __str__(self) -> str:
        return self.name if self.number is None else f"{self.name} {self.number} of {self.total}"


class Log(BaseModel):
    type: Literal["log"] = "log"
    level: Literal["info", "warning"] = "info"
    message: str
    # Not an event of its own kind, which a released client would not show.
    step: Step | None = Field(None, description="Set on a line that only tells of progress.")


Progress = Annotated[StageStarted | StageFinished | Download | Log, Field(discriminator="type")]
Emit = Callable[[Progress], None]
