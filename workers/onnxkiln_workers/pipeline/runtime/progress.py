"""Announce each stage of a run, and keep its time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from onnxkiln_workers.contract.progress import Emit, Stage, StageFinished, StageStarted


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
