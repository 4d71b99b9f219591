"""`POST /optimize`."""

import asyncio
import json
import re
import time
from typing import Annotated

from fastapi import APIRouter, Header, Request, Response
from fastapi.concurrency import run_in_threadpool
from sse_starlette.sse import AppStatus

from service.api.bodies import read_json
from service.api.openapi import OPTIMIZE_BODY
from service.api.problems import documented
from service.api.state import Jobs
from workers.contract.errors import ErrorCode, KilnError
from workers.contract.job import Job, Trigger
from workers.contract.request import OptimizeRequest
from workers.contract.validation import validate
from workers.jobs.store import JobStore, Receipt, Submission

_POLL_SECONDS = 0.25
_WAIT = re.compile(r'(?:^|[,;])\s*wait\s*=\s*"?([0-9]{1,9})"?\s*(?:$|[,;])', re.IGNORECASE)

router = APIRouter(tags=["jobs"])


@router.post(
    "/optimize",
    summary="Start a job",
    status_code=202,
    response_description="The job is queued or running. `Location` has its path.",
    responses={
        200: {"model": Job, "description": "The job ended within the wait, well or not."},
        **documented(
            ErrorCode.MALFORMED_REQUEST,
            ErrorCode.PATH_NOT_ALLOWED,
            ErrorCode.REQUEST_TOO_LARGE,
            ErrorCode.UNSUPPORTED_MEDIA_TYPE,
            ErrorCode.INVALID_MODEL_ID,
            ErrorCode.UNKNOWN_FIELD,
            ErrorCode.INVALID_VALUE,
            ErrorCode.UNSUPPORTED_TASK,
            ErrorCode.MODEL_NOT_FOUND,
            ErrorCode.CALLBACK_NOT_ALLOWED,
            ErrorCode.JOB_NOT_FOUND,
        ),
    },
    openapi_extra={"requestBody": OPTIMIZE_BODY},
)
async def optimize(
    request: Request,
    response: Response,
    jobs: Jobs,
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
    receipt = await run_in_threadpool(submit_once, jobs, await read_json(request), idempotency_key)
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
        deadline = time.monotonic() + int(wait[1])
        while not job.finished and (left := deadline - time.monotonic()) > 0:
            if AppStatus.should_exit or await request.is_disconnected():
                break
            await asyncio.sleep(min(left, _POLL_SECONDS))
            job = await run_in_threadpool(jobs.get, job.id)
    if job.finished:
        response.status_code = 200
    return job


def submit_once(
    jobs: JobStore, body: object, key: str | None, trigger: Trigger | None = None
) -> Receipt:
    """A key counts together with its request: one build may use its number for several models."""
    request = validate(OptimizeRequest, body)
    named = json.dumps(["request", key, body], sort_keys=True) if key else None
    return jobs.submit_all([Submission(request, trigger)], named)
