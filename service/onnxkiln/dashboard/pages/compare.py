"""Two jobs side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Query, Request, Response

from onnxkiln.api.state import Jobs
from onnxkiln.dashboard.rendering import page_router, render
from onnxkiln_workers.contract.accuracy import Metric, MetricResult, Score, ScoreResult
from onnxkiln_workers.contract.job import Job
from onnxkiln_workers.contract.measurements import Interval, WorkloadResult
from onnxkiln_workers.contract.report import Report
from onnxkiln_workers.jobs.db.listing import JobFilter
from onnxkiln_workers.reporting import findings
from onnxkiln_workers.reporting.captions import fused_count

_CHOICES = 100

router = page_router()


@dataclass(frozen=True)
class Pair:
    """One shape, as both jobs measured it."""

    first: WorkloadResult
    second: WorkloadResult

    @property
    def speedup(self) -> Interval:
        """Of the second over the first. It excludes 1 only if their intervals do not overlap."""
        a, b = self.first.optimized.p50_ms, self.second.optimized.p50_ms
        return Interval(value=a.value / b.value, low=a.low / b.high, high=a.high / b.low)


@router.get("/ui/compare")
def compare(
    request: Request, jobs: Jobs, job: Annotated[list[str] | None, Query()] = None, order: str = ""
) -> Response:
    chosen = [jobs.get(job_id) for job_id in (job or ())[:2] if job_id]
    if order == "age":
        chosen.sort(key=lambda one: one.created_at)
    latest = jobs.page(JobFilter(status=["succeeded"], limit=_CHOICES)).jobs
    choices = {one.id: one for one in (*latest, *chosen)}
    reports = [
        Report.model_validate_json(jobs.report(one.id)) for one in chosen if one.links.report
    ]
    return render(
        request,
        "compare.html",
        chosen=chosen,
        choices=list(choices.values()),
        reports=reports,
        **(_differences(chosen, *reports) if len(reports) == 2 else {}),
    )


def shared_workloads(first: Report, second: Report) -> list[Pair]:
    """Matched by shape, since a name may mean different things in two requests."""
    if not (first.benchmark and second.benchmark):
        return []
    theirs = {_shape(result): result for result in second.benchmark.workloads}
    ours = first.benchmark.workloads
    return [Pair(result, theirs[_shape(result)]) for result in ours if _shape(result) in theirs]


def _shape(result: WorkloadResult) -> str:
    return result.workload.model_dump_json(exclude={"name"})


def _metrics(reports: Sequence[Report]) -> dict[Metric, list[MetricResult | None]]:
    found = [{r.metric: r for r in one.accuracy.results} if one.accuracy else {} for one in reports]
    return {metric: [one.get(metric) for one in found] for either in found for metric in either}


def _scores(reports: Sequence[Report]) -> dict[Score, list[ScoreResult | None]]:
    found = [{r.score: r for r in one.accuracy.scores} if one.accuracy else {} for one in reports]
    return {score: [one.get(score) for one in found] for either in found for score in either}


def _differences(jobs: list[Job], first: Report, second: Report) -> dict[str, Any]:
    both = (first, second)
    counts = [findings.total(graph.operators_after for graph in one.graphs) for one in both]
    setups = [(one.machine, one.benchmark and one.benchmark.threads) for one in both]
    providers = {job.request.provider for job in jobs}
    return {
        "pairs": shared_workloads(first, second),
        "metrics": _metrics(both),
        "scores": _scores(both),
        "fused": [fused_count(one.graphs) for one in both],
        "worst": [findings.worst_case(one.parity) for one in both],
        "operators": [row for row in findings.count_changes(*counts) if row[1] != row[2]],
        "same_machine": setups[0] == setups[1] and len(providers) == 1,
    }
