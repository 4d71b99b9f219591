"""Wait for a database or a storage that is away."""

import logging
from collections.abc import Callable
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, wait_fixed

from onnxkiln_workers.jobs.db.database import OUTAGE, cause_of
from onnxkiln_workers.jobs.storage.backends import StorageError

PAUSE_SECONDS = 1

T = TypeVar("T")
log = logging.getLogger(__name__)


def retry_outages(step: Callable[[], T], go_on: Callable[[], bool]) -> T:
    """Repeat the step while what it needs is away, and `go_on` says so."""

    def may_pass(error: BaseException) -> bool:
        return not error.lasting if isinstance(error, StorageError) else isinstance(error, OUTAGE)

    def tell_once(state: RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            log.warning("Waiting: %s", in_short(state.outcome.exception()))

    return Retrying(
        retry=retry_if_exception(may_pass),
        stop=lambda _: not go_on(),
        wait=wait_fixed(PAUSE_SECONDS),
        before_sleep=tell_once,
        reraise=True,
    )(step)


def in_short(error: BaseException | None) -> str:
    if isinstance(error, StorageError):
        return f"the storage failed ({error.cause})."
    return f"the database failed ({cause_of(error)})."
