"""One attempt at one job: run the pipeline in a child, record what it says, publish its work."""

import errno
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from workers.contract.errors import ErrorCode, ErrorInfo, KilnError
from workers.contract.orders import Failed, Optimized, OptimizeOrder
from workers.jobs.artifacts import artifact_key, pack
from workers.jobs.attempts import Attempt, Superseded, begin_attempt
from workers.jobs.child import log_tail, run_in_child
from workers.jobs.claims import claimed_folder
from workers.jobs.home import Home
from workers.jobs.model_roots import admit
from workers.jobs.reconcile import SCRATCH_PREFIX

log = logging.getLogger(__name__)


class _Stopping(Exception):
    """The worker has been told to stop."""


def run_job(home: Home, worker_id: str, stopping: threading.Event, job_id: str) -> None:
    attempt = None if stopping.is_set() else begin_attempt(home.engine, job_id, worker_id)
    if attempt is None:
        return
    log.info("Job %s started: %s", job_id, attempt.request.model_id)
    key = artifact_key(attempt.id)
    try:
        try:
            # The scratch folder is gone before the job is seen to have ended.
            with claimed_folder(home.scratch / f"{SCRATCH_PREFIX}{attempt.id}") as scratch:
                result = _build(home, attempt, scratch, _checkpoint(home, attempt, stopping))
        except (Superseded, _Stopping):
            raise
        except Exception as error:
            result = Failed(error=_explain(error, job_id))
        if isinstance(result, Optimized):
            attempt.succeed(result.report, key)
            log.info("Job %s succeeded.", job_id)
        else:
            attempt.fail(result.error, result.report)
            log.info("Job %s failed (%s): %s", job_id, result.error.code, result.error.message)
    except _Stopping:
        with suppress(Superseded):
            attempt.hand_back()
            log.info("Job %s was handed back to the queue.", job_id)
    except Superseded:
        home.artifacts.remove(key)
        log.info("Job %s was cancelled or taken over; its work is dropped.", job_id)


def _build(
    home: Home, attempt: Attempt, scratch: Path, checkpoint: Callable[[], None]
) -> Optimized | Failed:
    # Again: a link may have changed while the job waited.
    request = admit(attempt.request, home.settings.model_roots)
    order = OptimizeOrder(request=request, output=scratch / "artifact", scratch=scratch / "work")
    order.scratch.mkdir()
    result = run_in_child(order, scratch, attempt.record, checkpoint)
    if isinstance(result, Failed):
        # A service manager signals every process at once: then the child's death is no crash.
        checkpoint()
        if result.error.code in (ErrorCode.CRASHED, ErrorCode.INTERNAL, ErrorCode.EXPORT_FAILED):
            log.error("Job %s: the end of its log:\n%s", attempt.job_id, log_tail(scratch))
        return result
    assert isinstance(result, Optimized)
    archive = scratch / "artifact.zip"
    pack(order.output, archive, checkpoint)
    home.artifacts.put(artifact_key(attempt.id), archive)
    return result


def _checkpoint(home: Home, attempt: Attempt, stopping: threading.Event) -> Callable[[], None]:
    limit = home.settings.job_timeout_seconds
    deadline = time.monotonic() + limit

    def checkpoint() -> None:
        attempt.require_current()
        if stopping.is_set():
            raise _Stopping
        if time.monotonic() > deadline:
            raise KilnError(
                ErrorCode.TIMED_OUT,
                f"The job ran past its limit of {limit:g} seconds. Use fewer or smaller "
                "workloads, or raise ONNXKILN_JOB_TIMEOUT_SECONDS.",
            )

    return checkpoint


def _explain(error: Exception, job_id: str) -> ErrorInfo:
    if isinstance(error, KilnError):
        return error.info
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        message = "The worker's disk is full. Delete old jobs or free some space, and submit again."
        return ErrorInfo(code=ErrorCode.DISK_FULL, message=message)
    log.error("Job %s: the worker met an error.", job_id, exc_info=error)
    message = "The worker met an error that it did not expect. Please report it, with its log."
    return ErrorInfo(code=ErrorCode.INTERNAL, message=message)
