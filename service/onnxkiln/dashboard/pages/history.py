"""Every model's newest revision, and one model's latency, speed-up and size over its revisions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

from fastapi import Request, Response

from onnxkiln.api.state import Deployed
from onnxkiln.dashboard.rendering import page_router, render
from onnxkiln.dashboard.revisions import series_of, was_found
from onnxkiln_workers.contract.measurements import Benchmark, Interval
from onnxkiln_workers.contract.request import Workload
from onnxkiln_workers.jobs.db.history import Entry, read_entries, read_measured, read_models
from onnxkiln_workers.jobs.deployment import Deployment
from onnxkiln_workers.reporting.charts import Axis
from onnxkiln_workers.reporting.comparison import same_setup

MODELS_PER_PAGE = 25
_MAX_POINTS = 40
_MAX_LABELS = 4  # As many commits as fit side by side on a phone.
_TOP, _BOTTOM = 26, 172

router = page_router()


@dataclass(frozen=True)
class Plot:
    figures: dict[str, Interval]  # By job id.
    axis: Axis


@router.get("/ui/history")
def show_history(
    request: Request,
    deployment: Deployed,
    model: str = "",
    like: str = "",
    before: int | None = None,
) -> Response:
    if not model:
        return _show_models(request, deployment, before)
    choices = series_of(read_entries(deployment.engine, model))
    if not choices:
        return render(request, "history.html", model=model, series=None)
    liked = (one for one in choices if any(entry.job.id == like for entry in one.entries))
    series = next(liked, choices[0])
    points = series.points[-_MAX_POINTS:]
    too_old = {point.revision for point in series.points[:-_MAX_POINTS]}
    rows = [entry for entry in reversed(series.entries) if entry.revision not in too_old]
    measured = read_measured(deployment.engine, [row.job.id for row in rows if row.job.summary])
    marks = {row.job.id: measured[row.job.id].benchmark for row in rows if row.job.id in measured}
    timed = {job_id: benchmark for job_id, benchmark in marks.items() if benchmark}
    speedups = {job_id: one.speedup for job_id, one in timed.items()}
    sizes = {job_id: _exact(one.optimized.size_bytes) for job_id, one in timed.items()}
    drawn = [point for point in points if point.job.id in timed]

    def timed_alike(*pair: Entry) -> bool:
        found = [measured[entry.job.id] for entry in pair if entry.job.id in timed]
        return len(found) == 2 and same_setup(*found)

    return render(
        request,
        "history.html",
        model=model,
        choices=choices,
        series=series,
        points=points,
        rows=rows,
        label_every=math.ceil(len(points) / _MAX_LABELS),
        latencies=[
            (workload, _plot(figures, points, 0)) for workload, figures in _latencies(timed)
        ],
        speedups=_plot(speedups, points, 1) if timed else None,
        sizes=_plot(sizes, points, 0) if timed else None,
        timed_alike=timed_alike,
        moved=[after for before, after in pairwise(drawn) if not timed_alike(before, after)],
    )


def _show_models(request: Request, deployment: Deployment, before: int | None) -> Response:
    real = (
        (number, its) for number, its in read_models(deployment.engine, before) if was_found(its)
    )
    found = list(islice(real, MODELS_PER_PAGE + 1))
    return render(
        request,
        "models.html",
        models=[series_of(entries) for _, entries in found[:MODELS_PER_PAGE]],
        before=before,
        older=found[MODELS_PER_PAGE - 1][0] if len(found) > MODELS_PER_PAGE else None,
    )


def _latencies(timed: Mapping[str, Benchmark]) -> list[tuple[Workload, dict[str, Interval]]]:
    """A workload whose shape changed is another, as it is to the regression gate."""
    found: dict[str, tuple[Workload, dict[str, Interval]]] = {}
    for job_id, benchmark in timed.items():
        for result in benchmark.workloads:
            _, figures = found.setdefault(result.workload.model_dump_json(), (result.workload, {}))
            figures[job_id] = result.optimized.p50_ms
    return list(found.values())


def _plot(figures: dict[str, Interval], points: Sequence[Entry], origin: float) -> Plot:
    drawn = [figures[point.job.id] for point in points if point.job.id in figures]
    ends = [end for figure in drawn for end in (figure.low, figure.value, figure.high)]
    return Plot(figures, Axis([origin, *ends], _BOTTOM, _TOP))


def _exact(value: float) -> Interval:
    return Interval(value=value, low=value, high=value)
