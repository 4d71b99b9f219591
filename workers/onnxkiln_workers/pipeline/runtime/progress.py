"""Say where a run is: its stage, and the step within the stage."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

from onnxkiln_workers.contract.progress import (
    Emit,
    Log,
    Progress,
    Stage,
    StageFinished,
    StageStarted,
    Step,
)

T = TypeVar("T")
# Steps are counted deep inside every stage, and nothing else there needs a channel.
_listener: ContextVar[Emit] = ContextVar("listener", default=lambda _: None)


@contextmanager
def telling_steps(emit: Emit) -> Iterator[None]:
    token = _listener.set(emit)
    try:
        yield
    finally:
        _listener.reset(token)


def doing(name: str, number: int | None = None, total: int | None = None) -> None:
    """The parent process thins these out, and repeats the last while no other comes."""
    step = Step(name=name, number=number, total=total)
    _listener.get()(Log(message=str(step), step=step))


def warn(message: str) -> None:
    """For what the report will note, and the user should not have to wait for."""
    _listener.get()(Log(level="warning", message=message))


def counted(items: Collection[T], name: str) -> Iterator[T]:
    for number, item in enumerate(items, 1):
        doing(name, number, len(items))
        yield item


@dataclass
class Stages:
    """Announces each stage, and keeps its time."""

    emit: Emit
    _started: list[tuple[Stage, float]] = field(default_factory=list)

    def enter(self, stage: Stage) -> None:
        self.finish()
        self._started.append((stage, time.perf_counter()))
        self.emit(StageStarted(stage=stage))

    def relay(self, progress: Progress) -> None:
        """What a producer's process says. It starts a stage, and this one keeps the time."""
        if isinstance(progress, StageStarted):
            self.enter(progress.stage)
        else:
            self.emit(progress)

    def finish(self) -> None:
        for stage, _ in self._started[-1:]:
            self.emit(StageFinished(stage=stage, seconds=self.so_far()[stage]))

    def so_far(self) -> dict[Stage, float]:
        """The running stage included. One that was entered twice has the sum."""
        seconds: dict[Stage, float] = {}
        ends = [*(start for _, start in self._started[1:]), time.perf_counter()]
        for (stage, start), end in zip(self._started, ends, strict=False):
            seconds[stage] = round(seconds.get(stage, 0) + end - start, 3)
        return seconds
