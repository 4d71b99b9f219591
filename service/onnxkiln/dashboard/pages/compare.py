"""Two jobs side by side."""

from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, TypeVar

from fastapi import Query, Request, Response

from onnxkiln.api.state import Jobs
from onnxkiln.dashboard.rendering import page_router, render
from onnxkiln_workers.contract.job import Job
from onnxkiln_workers.contract.report import Report
from onnxkiln_workers.jobs.db.listing import JobFilter
from onnxkiln_workers.reporting import findings
from onnxkiln_workers.reporting.captions import artifact_bytes, fused_count
from onnxkiln_workers.reporting.comparison import same_setup, shared_workloads, sum_up

_CHOICES = 100
_Item = TypeVar("_Item")

router = page_router()


@router.get("/ui/compare")
def compare(
    request: Request, jobs: Jobs, job: Annotated[list[str] | None, Query()] = None, order: str = ""
) -> Response:
    chosen = [jobs.get(job_id) for job_id in (job or ())[:2] if job_id]
    if order == "age":
        chosen.sort(key=lambda one: one.created_at)
    latest = jobs.page(JobFilter(status=["succeeded", "failed"], limit=_CHOICES)).jobs
    choices = {one.id: one for one in (*latest, *chosen)}
    reports = [
        Report.model_validate_json(jobs.report(one.id)) if one.links.report else None
        for one in chosen
    ]
    return render(
        request,
        "compare.html",
        chosen=chosen,
        choices=list(choices.values()),
        **(_sides(chosen, reports) if len(chosen) == 2 else {}),
    )


def _sides(jobs: Sequence[Job], reports: Sequence[Report | None]) -> dict[str, Any]:
    """A list holds A's value and B's, with None for a job that has none."""
    first, second = reports
    marks = [one and one.benchmark for one in reports]
    checks = [one and one.accuracy for one in reports]
    pairs = shared_workloads(first, second) if first and second else []
    paired = [result for pair in pairs for result in (pair.first, pair.second)]
    unpaired = [[r for r in one.workloads if r not in paired] if one else [] for one in marks]
    return {
        "sentence": sum_up(jobs, reports),
        "reports": reports,
        "marks": marks,
        "checks": checks,
        "pairs": pairs,
        "unpaired": _align(unpaired, lambda result: result.workload.name),
        "gates": _align([job.gates for job in jobs], lambda result: result.gate),
        "metrics": _align([one.results if one else [] for one in checks], lambda r: r.metric),
        "scores": _align([one.scores if one else [] for one in checks], lambda r: r.score),
        "generations": [one and one.generation for one in marks],
        "artifact_sizes": [one and artifact_bytes(one) for one in reports],
        "fused": [one and fused_count(one.graphs) for one in reports],
        "worst": [one and findings.worst_case(one.parity) for one in reports],
        "on_the_cpu": [
            one and (str(len(one.fallbacks)) if job.request.provider == "cuda" else "all")
            for job, one in zip(jobs, reports, strict=True)
        ],
        "operators": _operators(first, second) if first and second else [],
        "same_machine": first and second and same_setup(first, second),
    }


def _align(
    sides: Sequence[Iterable[_Item]], name: Callable[[_Item], str]
) -> dict[str, list[_Item | None]]:
    found = [{name(item): item for item in side} for side in sides]
    return {key: [side.get(key) for side in found] for either in found for key in either}


def _operators(*reports: Report) -> list[tuple[str, int, int]]:
    counts = [findings.total(graph.operators_after for graph in one.graphs) for one in reports]
    return [row for row in findings.count_changes(*counts) if row[1] != row[2]]
