"""`POST /optimize`."""

import asyncio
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
from workers.contract.errors import ErrorCode
from workers.contract.job import Job
from workers.contract.request import OptimizeRequest
from workers.contract.validation import validate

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
) -> Job:
    """Export the model, rewrite its graphs, check them against PyTorch and benchmark them."""
    job = await run_in_threadpool(jobs.submit, validate(OptimizeRequest, await read_json(request)))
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
