"""What a service and the process of one push say to each other."""

from pathlib import Path

from pydantic import BaseModel, Field


class PushOrder(BaseModel):
    folder: Path
    answer: Path  # Where the result goes.
    repository: str
    token: str = Field(repr=False)
    overtaken: bool
    ref: str | None


class Pushed(BaseModel):
    commit: str
    url: str
    notes: list[str]
    # False if the repository held it already. The commit may then be anyone's.
    committed: bool


class PushResult(BaseModel):
    """With neither a push nor an error, a newer artifact takes its place."""

    pushed: Pushed | None = None
    error: str | None = None
    final: bool = False
    wait_seconds: int = 0
