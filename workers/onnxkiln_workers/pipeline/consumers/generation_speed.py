"""Add a whole generation to a finished artifact's benchmark, in the loader that its card shows."""

from collections.abc import Sequence

from onnxkiln_workers.contract.errors import KilnError, one_line
from onnxkiln_workers.contract.measurements import Generation
from onnxkiln_workers.contract.orders import Goal
from onnxkiln_workers.contract.progress import Emit, Log
from onnxkiln_workers.exporters.bundle.generation import LOADER, TIMED, Prompt
from onnxkiln_workers.pipeline.benchmark.generation import Race, race_in_loader
from onnxkiln_workers.pipeline.benchmark.overtime import overtime
from onnxkiln_workers.pipeline.benchmark.timing import MAX_RUNS
from onnxkiln_workers.pipeline.consumers.delivery import Delivery
from onnxkiln_workers.pipeline.consumers.genai.engine import RUNTIME
from onnxkiln_workers.pipeline.consumers.genai.timing import race_in_engine
from onnxkiln_workers.pipeline.runtime.host_lock import quiet_host
from onnxkiln_workers.pipeline.runtime.machine import release_free_memory
from onnxkiln_workers.pipeline.runtime.progress import doing
from onnxkiln_workers.reporting.gates import is_generation_undecided
from onnxkiln_workers.reporting.generation import in_a_line
from onnxkiln_workers.targets.genai import ENGINE

# The time spent measuring grows with the model's size. Its fewest rounds may overrun it.
MAX_SECONDS, SECONDS_PER_MB = 6.0, 0.05
# The true median lies outside the range of three runs one time in four, and of six in thirty-two.
_RUNS_FOR_A_GATE = 6
_UNTIMED = "A whole generation could not be timed ({})."


def time_generation(delivery: Delivery, goals: Sequence[Goal], emit: Emit) -> None:
    """A loader that fails here costs the figures and not the artifact, which has been checked."""
    bundle, report, folder = delivery.bundle, delivery.report, delivery.build.folder
    target = delivery.verifier.target
    has_loader = target.consumer == "genai" or (folder / LOADER).exists()
    if report.benchmark is None or not has_loader or not bundle.has(TIMED):
        return
    if any(check.runtime == RUNTIME and not check.done for check in delivery.account.checks):
        # To try its installer again would keep the whole host waiting.
        report.notes.append(_UNTIMED.format(f"{ENGINE} is missing"))
        return
    prompt = bundle.read(TIMED, Prompt)
    seconds = min(SECONDS_PER_MB * report.benchmark.baseline.size_bytes / 1e6, MAX_SECONDS)
    release_free_memory()
    try:
        with quiet_host(emit):
            doing("timing a generation")
            if target.consumer == "genai":
                race = race_in_engine(bundle, folder, target, prompt)
            else:
                race = race_in_loader(bundle.plain, folder, target.provider, prompt)
            found = until_decided(race, seconds, goals, emit)
    except (KilnError, MemoryError):
        raise
    except Exception as error:
        cause = one_line(error).replace(str(folder), ".").replace(str(bundle.plain), ".")
        report.notes.append(_UNTIMED.format(cause))
        return
    report.benchmark.generation = found
    emit(Log(message=f"generation: {in_a_line(found.optimized)}, {found.optimized.runs} runs"))


def until_decided(race: Race, seconds: float, goals: Sequence[Goal], emit: Emit) -> Generation:
    found = race(seconds, MAX_RUNS)
    if found.optimized.runs < _RUNS_FOR_A_GATE and any(g.gates.generation_gates for g in goals):
        found = race(0, MAX_RUNS)

    def is_undecided() -> bool:
        return is_generation_undecided(goals, found)

    for step in overtime(is_undecided, emit):
        found = race(*step)
    return found
