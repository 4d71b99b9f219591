"""The budget for measuring on, while a gate's limit lies inside an interval."""

import time
from collections.abc import Callable, Iterator

from onnxkiln_workers.contract.progress import Emit, Log
from onnxkiln_workers.pipeline.benchmark.timing import MAX_RUNS

# Each step is twice the last. They are few, as every look is one more chance for noise to decide.
BUDGET_SECONDS, STEPS = 60.0, 4


def overtime(is_undecided: Callable[[], object], emit: Emit) -> Iterator[tuple[float, int]]:
    """The seconds of each further step, and the most runs in a sitting of it.

    A sitting's fewest rounds are run whatever they cost, so a slow model's first step may overrun.
    """
    deadline, took = time.perf_counter() + BUDGET_SECONDS, 0.0
    for step in range(STEPS):
        if not is_undecided():
            return
        if (left := deadline - (start := time.perf_counter())) <= took:
            break
        if step == 0:
            emit(Log(message="A gate's limit lies inside the interval. Measuring longer."))
        yield min(BUDGET_SECONDS * 2**step / (2**STEPS - 1), left), MAX_RUNS * 2**step
        took = time.perf_counter() - start
    if is_undecided():
        emit(Log(level="warning", message="The longer measurement leaves a gate undecided."))
