"""`GET /jobs/{id}/events`: the stored events of a job, then new ones as they come."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Header, Response
from pydantic import BeforeValidator
from sqlalchemy.exc import SQLAlchemyError
from sse_starlette import EventSourceResponse, ServerSentEvent

from onnxkiln.api.openapi import EVENT_STREAM
from onnxkiln.api.problems import documented
from onnxkiln.api.watch import JobWatch, Watch
from onnxkiln_workers.contract.errors import ErrorCode, KilnError

_MAX_EVENT_ID = 2**31 - 1

router = APIRouter(prefix="/jobs", tags=["jobs"])


@router.get(
    "/{id}/events",
    summary="Follow a job",
    response_class=Response,
    responses={
        200: EVENT_STREAM,
        204: {"description": "The job has ended, and `Last-Event-ID` names its last event."},
        **documented(ErrorCode.JOB_NOT_FOUND, ErrorCode.INVALID_VALUE),
    },
)
async def follow_job(
    id: str,
    watch: Watch,
    last_event_id: Annotated[
        int,
        Header(alias="Last-Event-ID", ge=0, le=_MAX_EVENT_ID, description="Resume after it."),
        BeforeValidator(lambda text: text or 0),  # In server-sent events, an empty id is none.
    ] = 0,
) -> Response:
    """Server-sent events from the job's start. The stream closes after the job's last event."""
    events, complete = await watch.events_after(id, last_event_id)
    if complete and not events:
        return Response(status_code=204)  # The one answer that stops a browser reconnecting.
    return EventSourceResponse(_stream(watch, id, last_event_id), sep="\n")


async def _stream(watch: JobWatch, job_id: str, last_id: int) -> AsyncIterator[ServerSentEvent]:
    while True:
        try:
            events, complete = await watch.events_after(job_id, last_id)
        except KilnError:  # The job was deleted.
            return
        except SQLAlchemyError:  # The watch returns when the database does.
            events, complete = [], False
        for event in events:
            yield ServerSentEvent(event.body, id=str(event.id), event=event.type)
            last_id = event.id
        if complete:
            return
        if not events:
            await watch.change(job_id, last_id)
