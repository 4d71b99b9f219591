"""`POST /optimize`."""

import asyncio
import json
import math
import re
import time
from typing import Annotated

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Header, Request, Response
from fastapi.concurrency import run_in_threadpool
from sqlalchemy.exc import SQLAlchemyError
from sse_starlette.sse import AppStatus

from onnxkiln.api.bodies import read_json
from onnxkiln.api.events import JobWatch, Watch
from onnxkiln.api.openapi import OPTIMIZE_BODY
from onnxkiln.api.problems import documented
from onnxkiln.api.state import Jobs
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.job import Job, Trigger
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.validation import validate
from onnxkiln_workers.jobs.submit.job_store import JobStore
from onnxkiln_workers.jobs.submit.submission import Receipt, Submission

# How often a wait looks whether its caller has left, or the server is stopping.
_GLANCE_SECONDS = 0.25
# Threads of their own: submissions that wait for a slow Hub must not hold up the other routes.
_SUBMITTERS = CapacityLimiter(32)
_WAIT = re.compile(r'(?:^|[,;])\s*wait\s*=\s*"?([0-9]{1,9})"?\s*(?:$|[,;])', re.IGNORECASE)

router = APIRouter(tags=["jobs"])


@router.post(
    "/optimize",
    summary="Start a job",
    status_code=202,
    response_description="The job: queued, running, or done by reuse. `Location` has its path.",
    responses={
        200: {"model": Job, "description": "The job ended within the wait, well or not."},
        **documented(
            ErrorCode.MALFORMED_REQUEST,
            ErrorCode.PATH_NOT_ALLOWED,
            ErrorCode.PUBLISH_NOT_ALLOWED,
            ErrorCode.REQUEST_TOO_LARGE,
            ErrorCode.UNSUPPORTED_MEDIA_TYPE,
            ErrorCode.INVALID_MODEL_ID,
            ErrorCode.UNKNOWN_FIELD,
            ErrorCode.INVALID_VALUE,
            ErrorCode.UNSUPPORTED_TASK,
            ErrorCode.MODEL_NOT_FOUND,
            ErrorCode.CALLBACK_NOT_ALLOWED,
            ErrorCode.JOB_NOT_FOUND,
            ErrorCode.INVALID_SAMPLES,
            ErrorCode.SAMPLES_NOT_FOUND,
            ErrorCode.LIMIT_EXCEEDED,
            ErrorCode.PROVIDER_UNAVAILABLE,
            ErrorCode.QUEUE_FULL,
            ErrorCode.DISK_FULL,
        ),
    },
    openapi_extra={"requestBody": OPTIMIZE_BODY},
)
async def optimize(
    request: Request,
    response: Response,
    jobs: Jobs,
    watch: Watch,
    prefer: Annotated[
        str | None,
        Header(description="`wait=N` waits up to N seconds for the job to end."),
    ] = None,
    idempotency_key: Annotated[
        str | None,
        Header(
            alias="Idempotency-Key",
            description="The same request with the same key gets the first job, and starts none.",
        ),
    ] = None,
) -> Job:
    """Export the model, rewrite its graphs, check them against PyTorch and benchmark them."""
    body = await read_json(request)
    receipt = await to_thread.run_sync(
        submit_once, jobs, body, idempotency_key, limiter=_SUBMITTERS
    )
    if not receipt.jobs:
        raise KilnError(
            ErrorCode.JOB_NOT_FOUND,
            "The job that this Idempotency-Key started has been deleted. Send a new key.",
        )
    job = receipt.jobs[0]
    response.headers["Location"] = job.links.self

    # RFC 7240: the header may be repeated, and a preference that is not understood is ignored.
    if prefer is not None and (wait := _WAIT.search(",".join(request.headers.getlist("prefer")))):
        response.headers["Preference-Applied"] = f"wait={wait[1]}"
        job = await _wait(request, jobs, watch, job, int(wait[1]))
    elif not receipt.repeated:  # Also a reused result: a caller that does not wait expects 202.
        return job
    if job.finished:
        response.status_code = 200
    return job


async def _wait(request: Request, jobs: JobStore, watch: JobWatch, job: Job, seconds: int) -> Job:
    if job.finished:
        return job
    deadline = time.monotonic() + seconds
    ended = asyncio.create_task(watch.change(job.id, after=math.inf))
    try:
        while not ended.done() and (left := deadline - time.monotonic()) > 0:
            if AppStatus.should_exit or await request.is_disconnected():
                break
            await asyncio.wait([ended], timeout=min(left, _GLANCE_SECONDS))
    finally:
        ended.cancel()
    try:
        return await run_in_threadpool(jobs.get, job.id)
    except SQLAlchemyError:  # The job was accepted all the same, and its caller must learn so.
        return job


def submit_once(
    jobs: JobStore, body: object, key: str | None, trigger: Trigger | None = None
) -> Receipt:
    """A key counts together with its request: one build may use its number for several models."""
    request = validate(OptimizeRequest, body)
    named = json.dumps(["request", key, body], sort_keys=True) if key else None
    return jobs.submit_all([Submission(request, trigger)], named)
