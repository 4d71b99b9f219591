"""Judge a report against a request's gates.

A speed gate is decided when its whole confidence interval lies on one side of its limit. An
undecided one says so, and passes unless the request asks otherwise.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from onnxkiln_workers.contract.gates import GateResult, Gates, is_beyond, no_such_workload
from onnxkiln_workers.contract.measurements import Generation, Interval, WorkloadResult
from onnxkiln_workers.contract.orders import Goal
from onnxkiln_workers.contract.report import Report
from onnxkiln_workers.reporting.captions import artifact_bytes, fused_count, size
from onnxkiln_workers.reporting.gate_wording import NOUNS, written
from onnxkiln_workers.reporting.generation import generation_in


@dataclass(frozen=True)
class Baseline:
    job_id: str
    commit: str
    report: Report


def judge(
    gates: Gates | None, report: Report, baseline: Baseline | None = None
) -> list[GateResult]:
    if gates is None:
        return []
    results = []
    for gate, limit in gates.limits.items():
        if gate in gates.generation_gates:
            result = _generation(gate, limit, generation_in(report))
        elif gate in gates.speed_gates:
            result = _speed(gate, limit, gates.workload, report, baseline)
        else:
            result = {"max_size_bytes": _size, "min_fused_share": _fused_share}[gate](limit, report)
        if result.undecided and gates.fail_undecided:
            result.verdict = "failed"
            result.message += " The request fails an undecided gate."
        results.append(result)
    return results


def undecided_workloads(goals: Sequence[Goal], measured: Sequence[WorkloadResult]) -> set[str]:
    """Those for which a longer measurement could change a gate's result."""
    names = set()
    for goal in goals:
        chosen = _named(goal.gates.workload, measured)
        for gate in goal.gates.speed_gates:
            results = list(_each(gate, goal.gates.limits[gate], chosen, goal.baseline))
            if all(result.verdict == "passed" for result in results):
                names |= {each.workload for each in results if each.undecided and each.workload}
    return names


def is_generation_undecided(goals: Sequence[Goal], generation: Generation) -> bool:
    return any(
        _generation(gate, goal.gates.limits[gate], generation).undecided
        for goal in goals
        for gate in goal.gates.generation_gates
    )


def workloads_in(report: Report) -> list[WorkloadResult]:
    return report.benchmark.workloads if report.benchmark else []


def _size(limit: float, report: Report) -> GateResult:
    whole = artifact_bytes(report)
    message = f"The artifact's files hold {whole:,} bytes; the most allowed is {limit:,}."
    if report.benchmark and (graphs := report.benchmark.optimized.size_bytes) < whole:
        message += (
            f" The graphs are {size(graphs)} of that, and other files {size(whole - graphs)}."
        )
    return GateResult(
        gate="max_size_bytes",
        verdict=_verdict(whole <= limit),
        limit=limit,
        measured=whole,
        message=message,
    )


def _fused_share(limit: float, report: Report) -> GateResult:
    gate, (fused, total) = "min_fused_share", fused_count(report.graphs)
    if not total:
        message = "The model has no attention blocks."
        return GateResult(gate=gate, verdict="skipped", limit=limit, message=message)
    share = fused / total
    return GateResult(
        gate=gate,
        verdict=_verdict(share >= limit),
        limit=limit,
        measured=share,
        message=f"{fused} of {total} attention blocks are fused ({written(gate, limit, share)}); "
        f"the least allowed is {written(gate, limit, limit)}.",
    )


def _speed(
    gate: str, limit: float, named: str | None, report: Report, baseline: Baseline | None
) -> GateResult:
    measured = workloads_in(report)
    if not (chosen := _named(named, measured)):
        names = [result.workload.name for result in measured]
        message = no_such_workload(named, names) if measured else "No workload was measured."
        return GateResult(gate=gate, verdict="failed", limit=limit, workload=named, message=message)
    if gate == "max_regression":
        return _regression(limit, chosen, baseline)
    return max(_each(gate, limit, chosen), key=_badness)


def _generation(gate: str, limit: float, generation: Generation | None) -> GateResult:
    if generation is None:
        message = "No generation was timed: the model does not generate, or a note says why."
        return GateResult(gate=gate, verdict="failed", limit=limit, message=message)
    timing = generation.optimized
    figure = timing.first_token_ms if gate == "max_first_token_ms" else timing.tokens_per_second
    return _judged(gate, limit, figure, f"in {generation.loader}")


def _regression(
    limit: float, chosen: Sequence[WorkloadResult], baseline: Baseline | None
) -> GateResult:
    gate = "max_regression"
    if baseline is None:
        message = (
            "There is no baseline: no job for another commit of this model, with the same "
            "options and kind of machine, has passed."
        )
        return GateResult(gate=gate, verdict="skipped", limit=limit, message=message)
    message = "The baseline was measured on other shapes."
    skipped = GateResult(gate=gate, verdict="skipped", limit=limit, message=message)
    results = _each(gate, limit, chosen, workloads_in(baseline.report))
    result = max(results, key=_badness, default=skipped)
    result.baseline_job_id = baseline.job_id
    result.message += f" The baseline is commit {baseline.commit[:8]}."
    return result


def _named(name: str | None, measured: Sequence[WorkloadResult]) -> list[WorkloadResult]:
    return [result for result in measured if name in (None, result.workload.name)]


def _each(
    gate: str,
    limit: float,
    chosen: Sequence[WorkloadResult],
    baseline: Sequence[WorkloadResult] = (),
) -> Iterator[GateResult]:
    """A speed gate's result on each workload that it can judge."""
    for now in chosen:
        name, latency = now.workload.name, now.optimized.p50_ms
        if gate != "max_regression":
            figure = now.speedup if gate == "min_speedup" else latency
            yield _judged(gate, limit, figure, f"on {name!r}", name)
        # The default shapes follow the model's maximum length.
        elif then := next((one for one in baseline if one.workload == now.workload), None):
            yield _change(limit, then.optimized.p50_ms, latency, name)


def _change(limit: float, then: Interval, now: Interval, name: str) -> GateResult:
    # Unrounded, 105 ms after 100 ms is 0.05000000000000004, and misses a limit of 0.05.
    change = Interval(**{end: round(ratio - 1, 12) for end, ratio in now.over(then)})
    result = _judged("max_regression", limit, change, f"on {name!r}", name)
    if then.low < now.value / (1 + limit) < then.high:
        result.message += (
            " The baseline's own interval is too wide: run its commit again, by force."
        )
    return result


def _badness(result: GateResult) -> tuple[bool, bool, float]:
    sign = -1 if result.gate.startswith("min_") else 1
    return result.verdict == "failed", result.undecided, sign * (result.measured or 0)


def _judged(
    gate: str, limit: float, figure: Interval, where: str, workload: str | None = None
) -> GateResult:
    value, low, high, bound = (
        written(gate, limit, each) for each in (figure.value, figure.low, figure.high, limit)
    )
    result = GateResult(
        gate=gate,
        verdict=_verdict(not all(is_beyond(gate, limit, end) for end in (figure.low, figure.high))),
        limit=limit,
        measured=figure.value,
        low=figure.low,
        high=figure.high,
        workload=workload,
        message=f"The {NOUNS[gate]} {where} is {value} ({low} to {high}); "
        f"the {'least' if gate.startswith('min_') else 'most'} allowed is {bound}",
    )
    result.message += ", which is within the noise." if result.undecided else "."
    return result


def _verdict(passed: bool) -> Literal["passed", "failed"]:
    return "passed" if passed else "failed"
