"""Judge a report against a request's gates.

A speed gate fails only when the whole confidence interval lies beyond its limit, so noise alone
fails no build.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from onnxkiln_workers.contract.gates import GateResult, Gates
from onnxkiln_workers.contract.measurements import Interval, WorkloadResult
from onnxkiln_workers.contract.report import Report
from onnxkiln_workers.reporting.captions import artifact_bytes, fused_count
from onnxkiln_workers.reporting.generation import generation_in


@dataclass(frozen=True)
class Baseline:
    job_id: str
    commit: str
    report: Report


@dataclass(frozen=True)
class _Scale:
    """How a speed gate's figure is named and written."""

    noun: str
    form: str
    at_least: bool = False


_SCALES = {
    "min_speedup": _Scale("speed-up", "{:.3f}x", at_least=True),
    "max_latency_ms": _Scale("median latency", "{:.3f} ms"),
    "max_regression": _Scale("change in median latency", "{:+.1%}"),
    "max_first_token_ms": _Scale("time to the first token", "{:.3f} ms"),
    "min_tokens_per_second": _Scale("rate of generation", "{:.2f} tokens/s", at_least=True),
}


def judge(
    gates: Gates | None, report: Report, baseline: Baseline | None = None
) -> list[GateResult]:
    if gates is None:
        return []
    results = []
    for gate, limit in gates.model_dump(exclude_none=True, exclude={"workload"}).items():
        if gate in gates.generation_gates:
            results.append(_generation(gate, limit, report))
        elif gate in _SCALES:
            results.append(_speed(gate, limit, gates.workload, report, baseline))
        else:
            check = {"max_size_bytes": _size, "min_fused_share": _fused_share}[gate]
            results.append(check(limit, report))
    return results


def _size(limit: float, report: Report) -> GateResult:
    size = artifact_bytes(report)
    return GateResult(
        gate="max_size_bytes",
        verdict=_verdict(size <= limit),
        limit=limit,
        measured=size,
        message=f"The artifact's files hold {size:,} bytes; the most allowed is {limit:,}.",
    )


def _fused_share(limit: float, report: Report) -> GateResult:
    fused, total = fused_count(report.graphs)
    if not total:
        message = "The model has no attention blocks."
        return GateResult(gate="min_fused_share", verdict="skipped", limit=limit, message=message)
    share = fused / total
    return GateResult(
        gate="min_fused_share",
        verdict=_verdict(share >= limit),
        limit=limit,
        measured=share,
        message=f"{fused} of {total} attention blocks are fused ({share:.1%}); "
        f"the least allowed is {limit:.1%}.",
    )


def _speed(
    gate: str, limit: float, named: str | None, report: Report, baseline: Baseline | None
) -> GateResult:
    measured = _workloads(report)
    chosen = [result for result in measured if named in (None, result.workload.name)]
    if not chosen:
        names = ", ".join(result.workload.name for result in measured)
        message = f"There is no workload {named!r}. The workloads are: {names}."
        message = message if measured else "No workload was measured."
        return GateResult(gate=gate, verdict="failed", limit=limit, workload=named, message=message)
    if gate == "max_regression":
        return _regression(limit, chosen, baseline)
    figures = {
        result.workload.name: result.speedup if gate == "min_speedup" else result.optimized.p50_ms
        for result in chosen
    }
    return _worst(gate, limit, figures)


def _generation(gate: str, limit: float, report: Report) -> GateResult:
    if (generation := generation_in(report)) is None:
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
    figures = {
        now.workload.name: _change(then.optimized.p50_ms, now.optimized.p50_ms)
        for now in chosen
        for then in _workloads(baseline.report)
        if then.workload == now.workload  # The default shapes follow the model's maximum length.
    }
    if figures:
        result = _worst(gate, limit, figures)
    else:
        message = "The baseline was measured on other shapes."
        result = GateResult(gate=gate, verdict="skipped", limit=limit, message=message)
    message = f"{result.message} The baseline is commit {baseline.commit[:8]}."
    return result.model_copy(update={"baseline_job_id": baseline.job_id, "message": message})


def _change(then: Interval, now: Interval) -> Interval:
    return Interval(
        value=now.value / then.value - 1, low=now.low / then.high - 1, high=now.high / then.low - 1
    )


def _worst(gate: str, limit: float, figures: dict[str, Interval]) -> GateResult:
    sign = -1 if _SCALES[gate].at_least else 1
    results = (
        _judged(gate, limit, figure, f"on {name!r}").model_copy(update={"workload": name})
        for name, figure in figures.items()
    )
    return max(results, key=lambda each: (each.verdict == "failed", sign * (each.measured or 0)))


def _judged(gate: str, limit: float, figure: Interval, where: str) -> GateResult:
    scale = _SCALES[gate]

    def beyond(value: float) -> bool:
        return value < limit if scale.at_least else value > limit

    missed = beyond(figure.low) and beyond(figure.high)
    value, low, high, bound = map(scale.form.format, (figure.value, figure.low, figure.high, limit))
    noise = ", which is within the noise" if beyond(figure.value) and not missed else ""
    return GateResult(
        gate=gate,
        verdict=_verdict(not missed),
        limit=limit,
        measured=figure.value,
        low=figure.low,
        high=figure.high,
        message=f"The {scale.noun} {where} is {value} ({low} to {high}); "
        f"the {'least' if scale.at_least else 'most'} allowed is {bound}{noise}.",
    )


def _workloads(report: Report) -> list[WorkloadResult]:
    return report.benchmark.workloads if report.benchmark else []


def _verdict(passed: bool) -> Literal["passed", "failed"]:
    return "passed" if passed else "failed"
