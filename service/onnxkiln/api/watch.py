"""Wait for jobs to change. However many callers wait, the database gets one query at a time."""

import asyncio
import logging
from dataclasses import dataclass
from typing import Annotated

from anyio import CapacityLimiter, to_thread
from fastapi import Depends, Request

from onnxkiln.api.state import Jobs
from onnxkiln_workers.jobs.submit.job_store import JobStore, StoredEvent

_POLL_SECONDS = 0.25
# Threads of its own, and few: a burst of events must not keep other requests waiting.
_READERS = 2

log = logging.getLogger(__name__)

Batch = tuple[list[StoredEvent], bool]


@dataclass(frozen=True)
class _Wish:
    job_id: str
    after: float


class JobWatch:
    def __init__(self, jobs: JobStore) -> None:
        self._jobs = jobs
        self._threads = CapacityLimiter(_READERS)
        self._waiting: dict[asyncio.Event, _Wish] = {}
        self._reading: dict[tuple[str, int], asyncio.Task[Batch]] = {}
        self._poller: asyncio.Task[None] | None = None

    async def change(self, job_id: str, after: float) -> None:
        """Return when the job has an event past `after`, has ended, or is gone."""
        changed = asyncio.Event()
        self._waiting[changed] = _Wish(job_id, after)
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
            ids = {wish.job_id for wish in wishes.values()}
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
            for changed, wish in wishes.items():
                if wish.job_id not in last or last[wish.job_id] > wish.after:
                    changed.set()


async def _watch(request: Request, jobs: Jobs) -> JobWatch:
    state = request.app.state
    if not hasattr(state, "watch"):  # Made here, on the loop that it will run on.
        state.watch = JobWatch(jobs)
    return state.watch


Watch = Annotated[JobWatch, Depends(_watch)]
