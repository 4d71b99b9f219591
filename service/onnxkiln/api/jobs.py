"""The `/jobs` routes, but for the event stream."""

from typing import Annotated

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from onnxkiln.api.download import Download, artifact_name
from onnxkiln.api.problems import documented
from onnxkiln.api.state import Jobs
from onnxkiln_workers.contract.errors import ErrorCode
from onnxkiln_workers.contract.gates import Verdict
from onnxkiln_workers.contract.job import Job, JobPage, Status
from onnxkiln_workers.contract.report import Report

MAX_PAGE_SIZE = 500
# Clients poll their jobs. A few threads serve them in order and on pooled connections; forty
# would fight over the interpreter, and leave some waiting much longer than the rest.
_POLLERS = CapacityLimiter(4)

router = APIRouter(prefix="/jobs", tags=["jobs"])


class JobFilter(BaseModel, extra="forbid"):
    status: list[Status] = Field([], description="Only jobs with this status; may be repeated.")
    verdict: Verdict | None = Field(None, description="Only jobs with this verdict.")
    model_id: str | None = Field(None, description="Only jobs for exactly this model.")
    q: str | None = Field(
        None,
        max_length=500,
        description="Part of a model id or revision, or the start of a job's id or commit.",
    )
    cursor: str | None = Field(None, description="`next` of the page before.")
    limit: int = Field(50, ge=1, le=MAX_PAGE_SIZE)


@router.get(
    "", summary="List jobs", responses=documented(ErrorCode.INVALID_VALUE, ErrorCode.UNKNOWN_FIELD)
)
def list_jobs(jobs: Jobs, wanted: Annotated[JobFilter, Query()]) -> JobPage:
    """The newest first. Jobs that arrive or go meanwhile never shift a page."""
    return jobs.page(
        wanted.status, wanted.cursor, wanted.limit, wanted.q, wanted.model_id, wanted.verdict
    )


@router.get("/{id}", summary="Read a job", responses=documented(ErrorCode.JOB_NOT_FOUND))
async def read_job(id: str, jobs: Jobs) -> Job:
    return await to_thread.run_sync(jobs.get, id, limiter=_POLLERS)


@router.get(
    "/{id}/report",
    summary="Read a job's report",
    response_model=Report,
    responses=documented(ErrorCode.JOB_NOT_FOUND, ErrorCode.NO_REPORT, ErrorCode.JOB_NOT_FINISHED),
)
def read_report(id: str, jobs: Jobs) -> Response:
    """A job that failed its parity check has one too."""
    return Response(jobs.report(id), media_type="application/json")


@router.head("/{id}/artifact", include_in_schema=False)
@router.get(
    "/{id}/artifact",
    summary="Download a job's artifact",
    response_class=Response,
    responses={
        200: {
            "description": "A zip with the files at its root.",
            "content": {"application/zip": {}},
        },
        206: {"description": "The `Range` that was asked for.", "content": {"application/zip": {}}},
        **documented(
            ErrorCode.JOB_NOT_FOUND,
            ErrorCode.NO_ARTIFACT,
            ErrorCode.JOB_NOT_FINISHED,
            ErrorCode.ARTIFACT_EXPIRED,
        ),
    },
)
def download_artifact(id: str, jobs: Jobs) -> Response:
    file = jobs.artifact(id)
    name = artifact_name(jobs.get(id).request.model_id)
    return Download(file, f"{name}.zip")


@router.post(
    "/{id}/cancel",
    summary="Cancel a job",
    responses=documented(ErrorCode.JOB_NOT_FOUND, ErrorCode.JOB_FINISHED),
)
def cancel_job(id: str, jobs: Jobs) -> Job:
    """Cancelling twice is harmless. Other jobs that share its run go on."""
    return jobs.cancel(id)


@router.delete(
    "/{id}",
    summary="Delete a job",
    status_code=204,
    responses=documented(ErrorCode.JOB_NOT_FOUND, ErrorCode.JOB_NOT_FINISHED),
)
def delete_job(id: str, jobs: Jobs) -> None:
    """Remove a job that has ended, with its events, report and, unless shared, its artifact."""
    jobs.delete(id)
