"""Wait for a database or a storage that is away."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from onnxkiln_workers.jobs.db.database import OUTAGE, cause_of
from onnxkiln_workers.jobs.storage.backends import StorageError

PAUSE_SECONDS = 1

T = TypeVar("T")
log = logging.getLogger(__name__)


def retry_outages(step: Callable[[], T], go_on: Callable[[], bool]) -> T:
    """Repeat the step while what it needs is away, and `go_on` says so."""
    told = False
    while True:
        try:
            return step()
        except (*OUTAGE, StorageError) as error:
            if (isinstance(error, StorageError) and error.lasting) or not go_on():
                raise
            if not told:
                log.warning("Waiting: %s", in_short(error))
                told = True
        time.sleep(PAUSE_SECONDS)


def in_short(error: Exception) -> str:
    if isinstance(error, StorageError):
        return f"the storage failed ({error.cause})."
    return f"the database failed ({cause_of(error)})."
