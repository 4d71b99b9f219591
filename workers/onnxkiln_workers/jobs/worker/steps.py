"""Pace the pipeline's steps: few enough to store, and never ten seconds without one.

The parent process does it, since a library may hold the child's interpreter lock for minutes.
"""

import math
import time
from collections.abc import Callable

from onnxkiln_workers.contract.progress import Download, Emit, Log, Progress, StageStarted, Step

_GAP_SECONDS = 3
_SILENCE_SECONDS = 5


class StepPacer:
    def __init__(self, emit: Emit, first: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._emit, self._clock = emit, clock
        self._step, self._began = Step(name=first), clock()
        self._waiting: Log | None = None
        self._spoke, self._stepped = clock(), -math.inf

    def hear(self, progress: Progress) -> None:
        if isinstance(progress, Log) and progress.step:
            self._begin(progress.step)
            self._waiting = progress
            self.tick()
            return
        if isinstance(progress, StageStarted):
            self._begin(Step(name=progress.stage))
        if not isinstance(progress, Download | Log):  # A step never follows the end of its stage.
            self._waiting = None
        if not isinstance(progress, Download):  # A log file shows only a download's start.
            self._spoke = self._clock()
        self._emit(progress)

    def tick(self) -> None:
        """Call it several times a second."""
        now = self._clock()
        if self._waiting and now - self._stepped >= _GAP_SECONDS:
            line = self._waiting
        elif now - self._spoke >= _SILENCE_SECONDS:
            line = Log(message=f"{self._step}, for {now - self._began:.0f} s", step=self._step)
        else:
            return
        self._waiting, self._spoke, self._stepped = None, now, now
        self._emit(line)

    def _begin(self, step: Step) -> None:
        if step != self._step:
            self._step, self._began = step, self._clock()
