"""What two jobs come to when B is set against A."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from onnxkiln_workers.contract.job import Job
from onnxkiln_workers.contract.measurements import Benchmark, Interval, WorkloadResult
from onnxkiln_workers.contract.report import Machine, Report, Source
from onnxkiln_workers.reporting.captions import ratio, trend
from onnxkiln_workers.reporting.findings import size_change
from onnxkiln_workers.reporting.gate_wording import shortfall


class Measured(BaseModel):
    """What was timed, and where. The rest of a report is large, and slow to validate."""

    source: Source
    machine: Machine
    benchmark: Benchmark | None = None


@dataclass(frozen=True)
class Pair:
    """One shape, as both jobs measured it."""

    first: WorkloadResult
    second: WorkloadResult

    @property
    def speedup(self) -> Interval:
        """Of the second over the first."""
        return self.first.optimized.p50_ms.over(self.second.optimized.p50_ms)


def shared_workloads(first: Report, second: Report) -> list[Pair]:
    """Matched by shape, since a name may mean different things in two requests."""
    if not (first.benchmark and second.benchmark):
        return []
    theirs = {_shape(result): result for result in second.benchmark.workloads}
    ours = first.benchmark.workloads
    return [Pair(result, theirs[_shape(result)]) for result in ours if _shape(result) in theirs]


def _shape(result: WorkloadResult) -> str:
    return result.workload.model_dump_json(exclude={"name"})


def same_setup(first: Report | Measured, second: Report | Measured) -> bool:
    """Whether their latencies say anything about each other."""
    ours, theirs = (
        (
            one.machine.kind(one.benchmark.provider if one.benchmark else "cpu"),
            one.benchmark and (one.benchmark.provider, one.benchmark.threads),
        )
        for one in (first, second)
    )
    return ours == theirs


def sum_up(jobs: Sequence[Job], reports: Sequence[Report | None]) -> str:
    first, second = reports
    states = [f"{side} {_state(job)}." for side, job in zip("AB", jobs, strict=True)]
    if not (first and second and all(job.summary for job in jobs)):
        return " ".join(states)
    if len({job.reused_from or job.id for job in jobs}) == 1:
        figures = "A and B have the result of one run, so their figures are the same."
    else:
        figures = _figures(first, second)
    missed = [state for state, job in zip(states, jobs, strict=True) if shortfall(job.gates)]
    return " ".join([figures, *missed])


def _state(job: Job) -> str:
    if job.error:
        return f"failed with the error {job.error.code}"
    if not job.finished:
        return f"is still {job.status}"
    return "was cancelled" if job.status == "cancelled" else shortfall(job.gates) or "succeeded"


def _figures(first: Report, second: Report) -> str:
    if not (first.benchmark and second.benchmark):
        untimed = [side for side, one in (("A", first), ("B", second)) if not one.benchmark]
        return f"Both succeeded, and there is no benchmark of {' or '.join(untimed)}."
    size = size_change(second.benchmark.optimized.size_bytes, first.benchmark.optimized.size_bytes)
    if not (pairs := shared_workloads(first, second)):
        return f"Against A, B is {size}. No workload was timed in both."
    where = "" if same_setup(first, second) else ", which ran on another machine or setup"
    return f"Against A{where}, B runs {_speeds(pairs)}, and is {size}."


def _speeds(pairs: Sequence[Pair]) -> str:
    """Losses first."""
    clauses = []
    for kind, word in (("bad", "slower"), ("good", "faster"), ("even", "")):
        if not (alike := [pair for pair in pairs if trend(pair.speedup) == kind]):
            continue
        factors = sorted(max(pair.speedup.value, 1 / pair.speedup.value) for pair in alike)
        amount = " to ".join(dict.fromkeys(map(ratio, (factors[0], factors[-1]))))
        names = _listed([repr(pair.first.workload.name) for pair in alike])
        where = "every shared workload" if len(alike) == len(pairs) > 2 else names
        speed = f"{amount} {word}" if word else "as fast (within the noise)"
        clauses.append(f"{speed} on {where}")
    return ", ".join(clauses)


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))
