"""Say where a run is: its stage, and the step within the stage."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

from onnxkiln_workers.contract.progress import Emit, Log, Stage, StageFinished, StageStarted, Step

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


def counted(items: Collection[T], name: str) -> Iterator[T]:
    for number, item in enumerate(items, 1):
        doing(name, number, len(items))
        yield item


@dataclass
class Stages:
    emit: Emit
    _seconds: dict[Stage, float] = field(default_factory=dict)
    _started: dict[Stage, float] = field(default_factory=dict)

    @contextmanager
    def run(self, stage: Stage) -> Iterator[None]:
        """A stage that runs again is timed anew."""
        self.emit(StageStarted(stage=stage))
        self._seconds.pop(stage, None)
        self._started[stage] = time.perf_counter()
        yield
        self._seconds = self.so_far()
        self.emit(StageFinished(stage=stage, seconds=self._seconds[stage]))

    def so_far(self) -> dict[Stage, float]:
        """The running stage included."""
        now = time.perf_counter()
        return {s: self._seconds.get(s, round(now - t, 3)) for s, t in self._started.items()}
