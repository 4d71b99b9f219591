"""Empty the outbox. It runs beside the API, so that no worker needs a secret to send with."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import sqlalchemy as sa

from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.jobs.logs import job_context
from onnxkiln_workers.jobs.notify.delivery import send
from onnxkiln_workers.jobs.notify.outbox import Message, Outcome, claim_due, release, settle

_POLL_SECONDS = 0.5
_OUTAGE_PAUSE_SECONDS = 2
# Enough that a few receivers which hang do not hold up the rest.
_AT_ONCE = 32

log = logging.getLogger(__name__)


@asynccontextmanager
async def delivering(engine: sa.Engine, settings: Settings) -> AsyncIterator[None]:
    sender = asyncio.create_task(_run(engine, settings))
    try:
        yield
    finally:
        sender.cancel()
        await asyncio.wait([sender])


async def _run(engine: sa.Engine, settings: Settings) -> None:
    under_way: set[asyncio.Task[None]] = set()
    async with asyncio.TaskGroup() as tasks:
        while True:
            try:
                due = await asyncio.to_thread(claim_due, engine, _AT_ONCE - len(under_way))
            except sa.exc.SQLAlchemyError as error:
                log.error("The outbox cannot be read (%s).", type(error).__name__)
                due = []
                await asyncio.sleep(_OUTAGE_PAUSE_SECONDS)
            for message in due:
                task = tasks.create_task(_deliver(engine, settings, message))
                under_way.add(task)
                task.add_done_callback(under_way.discard)
            await asyncio.sleep(_POLL_SECONDS)


async def _deliver(engine: sa.Engine, settings: Settings, message: Message) -> None:
    try:
        outcome = await send(message, settings)
    except asyncio.CancelledError:
        with suppress(sa.exc.SQLAlchemyError):  # Then the claim runs out.
            release(engine, message)
        raise
    except Exception as error:  # Only its type: the text could hold a header or the URL.
        outcome = Outcome(error=f"Sending failed unexpectedly ({type(error).__name__}).")
    level = logging.WARNING if outcome.error else logging.INFO
    with job_context(message.job_id):
        news = outcome.error or "delivered."
        log.log(level, "Job %s, %s: %s", message.job_id, message.kind, news)
    try:
        await asyncio.to_thread(settle, engine, message, outcome)
    except sa.exc.SQLAlchemyError as error:  # The claim runs out, and it is sent again.
        log.error("The outbox cannot be written (%s).", type(error).__name__)
