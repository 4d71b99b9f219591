"""One model's speed-up and size over its revisions."""

import math
from collections.abc import Sequence

from fastapi import Request, Response

from onnxkiln.api.state import Jobs
from onnxkiln.dashboard.rendering import page_router, render
from onnxkiln_workers.contract.job import Job
from onnxkiln_workers.jobs.db.listing import MAX_PAGE_SIZE, JobFilter
from onnxkiln_workers.reporting.charts import Axis

_MAX_POINTS = 40
_MAX_LABELS = 4  # As many commits as fit side by side on a phone.
_TOP, _BOTTOM = 12, 172
# Samples and bounds decide which layers stay at a higher precision, and so the speed and the size.
_SHAPING = {
    *("subfolder", "onnx_file", "precision", "provider", "logits"),
    *("workloads", "samples", "accuracy", "outputs", "exporter"),
}

router = page_router()


@router.get("/ui/history")
def show_history(request: Request, jobs: Jobs, model: str = "", like: str = "") -> Response:
    wanted = JobFilter(status=["succeeded"], model_id=model or None, limit=MAX_PAGE_SIZE)
    summarized = [job for job in jobs.page(wanted).jobs if job.summary]
    if not model:
        models: dict[str, list[Job]] = {}
        for job in summarized:
            models.setdefault(job.request.model_id, []).append(job)
        return render(request, "models.html", models=models)
    groups = by_options(summarized)
    liked = (group for group in groups if any(job.id == like for job in group))
    group = next(liked, groups[0] if groups else [])
    points = revisions(group)[-_MAX_POINTS:]
    summaries = [job.summary for job in points if job.summary]
    ends = [end for one in summaries if one.speedup for end in (one.speedup.low, one.speedup.high)]
    return render(
        request,
        "history.html",
        model=model,
        groups=groups,
        group=group,
        points=points,
        label_every=math.ceil(len(points) / _MAX_LABELS),
        speed_axis=Axis([1, *ends], _BOTTOM, _TOP),
        size_axis=Axis([0, *(one.size_bytes or 0 for one in summaries)], _BOTTOM, _TOP),
    )


def by_options(jobs: Sequence[Job]) -> list[list[Job]]:
    """Jobs whose figures can be set against each other, together."""
    groups: dict[object, list[Job]] = {}
    for job in jobs:
        request = job.request
        options = request.model_dump_json(include=_SHAPING)
        found = job.summary and (job.summary.task, job.summary.speedup is None)
        key = (options, request.passes.names(), found)
        groups.setdefault(key, []).append(job)
    return list(groups.values())


def revisions(newest_first: Sequence[Job]) -> list[Job]:
    """Each commit's latest job, in the order in which the commits were first run."""
    latest = {}
    for job in reversed(newest_first):
        commit = job.summary.commit if job.summary else None
        latest[commit or job.id] = job  # A local folder may differ at every run.
    return list(latest.values())
