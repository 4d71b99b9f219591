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


class Log(BaseModel):
    type: Literal["log"] = "log"
    level: Literal["info", "warning"] = "info"
    message: str


Progress = Annotated[StageStarted | StageFinished | Download | Log, Field(discriminator="type")]
Emit = Callable[[Progress], None]
