"""The `/jobs` routes, but for the event stream. A download is streamed, and can resume."""

import re
from collections.abc import Iterator
from email.utils import formatdate
from itertools import chain
from typing import Annotated

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from onnxkiln.api.problems import documented, problem_response
from onnxkiln.api.state import Jobs
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.job import Job, JobPage
from onnxkiln_workers.contract.report import Report
from onnxkiln_workers.jobs.db.listing import JobFilter
from onnxkiln_workers.jobs.storage.backends import StoredFile

_RANGE = re.compile(r"\s*([0-9]{0,30})-([0-9]{0,30})\s*")
# Clients poll their jobs. A few threads serve them in order and on pooled connections; forty
# would fight over the interpreter, and leave some waiting much longer than the rest.
_POLLERS = CapacityLimiter(4)

router = APIRouter(prefix="/jobs", tags=["jobs"])


@router.get(
    "", summary="List jobs", responses=documented(ErrorCode.INVALID_VALUE, ErrorCode.UNKNOWN_FIELD)
)
def list_jobs(jobs: Jobs, wanted: Annotated[JobFilter, Query()]) -> JobPage:
    """The newest first. Jobs that arrive or go meanwhile never shift a page."""
    return jobs.page(wanted)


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
def download_artifact(request: Request, id: str, jobs: Jobs) -> Response:
    file = jobs.artifact(id)
    name = artifact_name(jobs.get(id).request.model_id)
    return download(request, file, f"{name}.zip")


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


def artifact_name(model_id: str) -> str:
    """Safe as a file's name, and as a word in a shell."""
    name = model_id.rpartition("/")[2].removesuffix(".onnx")
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip(".-")
    return f"{name or 'model'}-onnx"


def download(request: Request, file: StoredFile, filename: str) -> Response:
    """The whole zip or a part of it, by the request's headers."""
    # A key never names another file, so every API process gives the same tag.
    asked, size, tag = request.headers, file.size, f'"{file.key}"'
    headers = {
        "ETag": tag,
        "Last-Modified": formatdate(file.modified.timestamp(), usegmt=True),
        "Accept-Ranges": "bytes",
        "Content-Disposition": f'attachment; filename="{filename}"',
    }
    if tag in asked.get("if-none-match", ""):
        return Response(status_code=304, headers={"ETag": tag})
    status, part = 200, range(size)
    if "range" in asked and asked.get("if-range", tag) in (tag, headers["Last-Modified"]):
        try:
            parts = [one for one in _read_ranges(asked["range"], size) if one]
        except ValueError:
            return _refusal(400, {})
        if not parts:
            return _refusal(416, {"Content-Range": f"bytes */{size}"})
        # HTTP lets one range stand for several, if it covers them.
        status, part = 206, range(min(p.start for p in parts), max(p.stop for p in parts))
        headers["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{size}"
    headers["Content-Length"] = str(len(part))
    body = iter(()) if request.method == "HEAD" else _opened(file, part)
    return StreamingResponse(body, status, headers, "application/zip")


def _opened(file: StoredFile, part: range) -> Iterator[bytes]:
    """The first chunk is read before the headers leave, while a lost file can still be a 404.

    On a disk, the open file then outlasts its deletion. A bucket is asked anew for each chunk, so
    a deletion there cuts the connection.
    """
    chunks = file.stream(part.start, part.stop)
    return chain([next(chunks, b"")], chunks)


def _read_ranges(header: str, size: int) -> list[range]:
    unit, _, listed = header.partition("=")
    ranges = []
    for found in map(_RANGE.fullmatch, listed.split(",")):
        if unit.strip().lower() != "bytes" or found is None:
            raise ValueError(header)
        first, last = found.groups()
        if not first:
            ranges.append(range(max(size - int(last), 0), size))
        elif last and int(last) < int(first):
            raise ValueError(header)
        else:
            ranges.append(range(int(first), min(int(last) + 1, size) if last else size))
    return ranges


def _refusal(status: int, headers: dict[str, str]) -> Response:
    message = "The Range header names no part of the file. Leave it out to get the whole."
    return problem_response(KilnError(ErrorCode.MALFORMED_REQUEST, message), status, headers)
