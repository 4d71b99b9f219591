"""Liveness, readiness and `GET /metrics`.

Every figure comes from the database, so each API process gives the same.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, get_args

import sqlalchemy as sa
from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString
from pydantic import BaseModel, Field

from onnxkiln.api.problems import documented
from onnxkiln.api.state import Deployed
from onnxkiln_workers.contract.errors import ErrorCode
from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.contract.progress import STAGES
from onnxkiln_workers.jobs.metrics import BOUNDS_SECONDS, Total, read_totals, unfinished_jobs
from onnxkiln_workers.jobs.queue.heartbeats import list_workers, living_workers

# Shown from the start: Prometheus sees no increase in a series that first appears at 1.
_USUAL_OUTCOMES = (("succeeded", "", "passed"), ("succeeded", "", "failed"), ("cancelled", "", ""))

Totals = Mapping[tuple[str, ...], Total]

router = APIRouter(tags=["health"])
keyless = APIRouter(tags=["health"])


@router.get("/metrics", summary="Figures for Prometheus", response_class=PlainTextResponse)
def metrics(deployment: Deployed) -> Response:
    """The queue's length, the workers, the jobs' outcomes, and the time that each stage takes.

    They come from the database, so counters survive restarts and the deletion of jobs. A run that
    several jobs share counts once in the stages' times.
    """
    return Response(
        generate_latest(_Figures(deployment.engine)), media_type=CONTENT_TYPE_PLAIN_0_0_4
    )


@dataclass(frozen=True)
class _Figures(Collector):
    engine: sa.Engine

    def collect(self) -> Iterator[Metric]:
        unfinished = unfinished_jobs(self.engine)
        yield GaugeMetricFamily("onnxkiln_queue_length", "Jobs that wait.", unfinished["queued"])
        yield GaugeMetricFamily("onnxkiln_jobs_running", "Jobs that run.", unfinished["running"])
        able = Counter(name for worker in list_workers(self.engine) for name in worker.providers)
        workers = GaugeMetricFamily("onnxkiln_workers", "Living workers.", labels=["provider"])
        for provider in get_args(Provider):
            workers.add_metric([provider], able[provider])
        yield workers

        totals = read_totals(self.engine)
        yield _outcomes(totals)
        stages = HistogramMetricFamily(
            "onnxkiln_stage_seconds", "The time of each stage that finished.", labels=["stage"]
        )
        for stage in STAGES:
            stages.add_metric([stage], *_histogram(totals, "stage", stage))
        yield stages
        buckets, seconds = _histogram(totals, "wait", "")
        yield HistogramMetricFamily(
            "onnxkiln_queue_seconds", "How long ended jobs waited to start.", buckets, seconds
        )


def _outcomes(totals: Totals) -> Metric:
    family = CounterMetricFamily(
        "onnxkiln_jobs_finished", "Jobs that have ended.", labels=["status", "code", "verdict"]
    )
    seen = {series[1:]: total.count for series, total in totals.items() if series[0] == "outcome"}
    for labels in sorted({*_USUAL_OUTCOMES, *seen}):
        family.add_metric(labels, seen.get(labels, 0))
    return family


def _histogram(totals: Totals, kind: str, label: str) -> tuple[list[tuple[str, float]], float]:
    parts = [totals.get((kind, label, f"{bound:g}"), Total(0, 0)) for bound in BOUNDS_SECONDS]
    counts = accumulate(float(part.count) for part in parts)
    buckets = zip(map(floatToGoString, BOUNDS_SECONDS), counts, strict=True)
    return list(buckets), sum(part.seconds for part in parts)


class Alive(BaseModel):
    status: Literal["ok"] = "ok"


class Ready(Alive):
    workers: int = Field(description="How many are alive. With none, jobs wait in the queue.")


@keyless.head("/healthz", include_in_schema=False)
@keyless.get("/healthz", summary="Is the process alive?")
async def liveness() -> Alive:
    return Alive()


@keyless.head("/readyz", include_in_schema=False)
@keyless.get("/readyz", summary="Can it take jobs?", responses=documented(ErrorCode.UNAVAILABLE))
def readiness(deployment: Deployed) -> Ready:
    """Only while both the database and the storage answer."""
    deployment.artifacts.backend.check()
    return Ready(workers=len(living_workers(deployment.engine)))
