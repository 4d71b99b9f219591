"""Follow jobs: `GET /jobs/{id}/events`, and the watch that wakes whoever waits for a change.

However many callers wait, the database gets one query at a time.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from typing import Annotated

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Depends, Header, Request, Response
from pydantic import BeforeValidator
from sqlalchemy.exc import SQLAlchemyError
from sse_starlette import EventSourceResponse, ServerSentEvent

from onnxkiln.api.openapi import EVENT_STREAM
from onnxkiln.api.problems import documented
from onnxkiln.api.state import Jobs
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.jobs.submit.job_store import JobStore, StoredEvent

_POLL_SECONDS = 0.25
# Threads of its own, and few: a burst of events must not keep other requests waiting.
_READERS = 2

Batch = tuple[list[StoredEvent], bool]
_MAX_EVENT_ID = 2**31 - 1

router = APIRouter(prefix="/jobs", tags=["jobs"])

log = logging.getLogger(__name__)


class JobWatch:
    def __init__(self, jobs: JobStore) -> None:
        self._jobs = jobs
        self._threads = CapacityLimiter(_READERS)
        self._waiting: dict[asyncio.Event, tuple[str, float]] = {}
        self._reading: dict[tuple[str, int], asyncio.Task[Batch]] = {}
        self._poller: asyncio.Task[None] | None = None

    async def change(self, job_id: str, after: float) -> None:
        """Return when the job has an event past `after`, has ended, or is gone."""
        changed = asyncio.Event()
        self._waiting[changed] = job_id, after
        if self._poller is None or self._poller.done():
            self._poller = asyncio.create_task(self._poll())
        try:
            await changed.wait()
        finally:
            del self._waiting[changed]

    async def events_after(self, job_id: str, last_id: int) -> Batch:
        """Streams that have come equally far in one job share a read."""
        key = (job_id, last_id)
        if (read := self._reading.get(key)) is None:
            work = to_thread.run_sync(self._jobs.events_after, *key, limiter=self._threads)
            read = self._reading[key] = asyncio.create_task(work)
            read.add_done_callback(lambda _: self._reading.pop(key))
        return await asyncio.shield(read)

    async def _poll(self) -> None:
        failing = False
        while self._waiting:
            await asyncio.sleep(_POLL_SECONDS)
            wishes = dict(self._waiting)
            ids = {job_id for job_id, _ in wishes.values()}
            try:
                last = await to_thread.run_sync(
                    self._jobs.last_event_ids, ids, limiter=self._threads
                )
            except Exception as error:  # Were this loop to end, they would all wait for ever.
                if not failing:
                    log.warning("Open streams wait for the database (%s).", type(error).__name__)
                failing = True
                continue
            failing = False
            for changed, (job_id, after) in wishes.items():
                if job_id not in last or last[job_id] > after:
                    changed.set()


async def _watch(request: Request, jobs: Jobs) -> JobWatch:
    state = request.app.state
    if not hasattr(state, "watch"):  # Made here, on the loop that it will run on.
        state.watch = JobWatch(jobs)
    return state.watch


Watch = Annotated[JobWatch, Depends(_watch)]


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
