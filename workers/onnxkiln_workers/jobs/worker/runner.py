"""One attempt at one job: run the pipeline in a child, record what it says, publish its work."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, wait_fixed

from onnxkiln_workers.contract.errors import (
    ErrorCode,
    ErrorInfo,
    KilnError,
    disk_full,
    is_disk_full,
)
from onnxkiln_workers.contract.model_id import upload_hash
from onnxkiln_workers.contract.orders import Failed, Optimized, OptimizeOrder
from onnxkiln_workers.contract.progress import Progress
from onnxkiln_workers.jobs.db.database import OUTAGE, cause_of
from onnxkiln_workers.jobs.deployment import Deployment
from onnxkiln_workers.jobs.logs import job_context
from onnxkiln_workers.jobs.queue.attempts import Attempt, Superseded, begin_attempt
from onnxkiln_workers.jobs.storage.artifacts import artifact_key, pack
from onnxkiln_workers.jobs.storage.backends import StorageError
from onnxkiln_workers.jobs.storage.model_archive import unpack_model
from onnxkiln_workers.jobs.storage.scratch import SCRATCH_PREFIX, claimed_folder
from onnxkiln_workers.jobs.submit.admission import admit
from onnxkiln_workers.jobs.worker.child import Killed, log_tail, run_in_child
from onnxkiln_workers.jobs.worker.steps import StepPacer

_PAUSE_SECONDS = 1
# A finished artifact is worth a long wait, but a storage that stays away must come to light.
_STORAGE_RETRY_SECONDS = 600

T = TypeVar("T")


log = logging.getLogger(__name__)


class Stopping(Exception):
    """The worker has been told to stop."""


class Watch:
    """Passes on an attempt's progress, and notices when it must end.

    While the database is away the work goes on, and its progress waits here.
    """

    def __init__(self, attempt: Attempt, stopping: threading.Event, limit_seconds: float) -> None:
        self._attempt, self._stopping, self._limit = attempt, stopping, limit_seconds
        self._deadline = time.monotonic() + limit_seconds
        self._backlog: deque[Progress] = deque()
        self._next_try = 0.0

    def record(self, progress: Progress) -> None:
        self._backlog.append(progress)
        self._consult()

    def flush(self) -> None:
        while self._backlog:
            self._attempt.record(self._backlog[0])
            self._backlog.popleft()

    def checkpoint(self) -> None:
        """Raises if the attempt must end."""
        self._consult()
        if time.monotonic() > self._deadline:
            raise KilnError(
                ErrorCode.TIMED_OUT,
                f"The job ran past its limit of {self._limit:g} seconds. Use fewer or smaller "
                "workloads, or raise ONNXKILN_JOB_TIMEOUT_SECONDS.",
            )

    def during(self, name: str) -> Callable[[], None]:
        """A checkpoint for a step of the worker's own, which reports it if it lasts."""
        steps = StepPacer(self.record, name)

        def checkpoint() -> None:
            self.checkpoint()
            steps.tick()

        return checkpoint

    def transfer(self, step: Callable[[], T]) -> T:
        """Carry out a step that needs the storage, waiting for it within the job's time."""
        # Just short of the job's limit, so that the error names the storage.
        last_try = self._deadline - 2 * _PAUSE_SECONDS
        until = min(time.monotonic() + _STORAGE_RETRY_SECONDS, last_try)

        def go_on() -> bool:
            self._consult()
            return time.monotonic() < until

        return retry_outages(step, go_on)

    def _consult(self) -> None:
        if time.monotonic() >= self._next_try:
            try:
                self.flush()
                self._attempt.require_current()
            except OUTAGE:
                self._next_try = time.monotonic() + _PAUSE_SECONDS
        if self._stopping.is_set():
            raise Stopping


def run_job(deployment: Deployment, worker_id: str, stopping: threading.Event, job_id: str) -> None:
    def write(step: Callable[[], T]) -> T:
        return retry_outages(step, go_on=lambda: not stopping.is_set())

    if stopping.is_set():
        return
    attempt = write(partial(begin_attempt, deployment.engine, job_id, worker_id))
    if attempt is None:
        return
    job_id = attempt.job_id
    watch = Watch(attempt, stopping, deployment.settings.job_timeout_seconds)
    with job_context(job_id):
        log.info("Job %s started: %s", job_id, attempt.request.model_id)
        try:
            result = _work(deployment, attempt, watch)
            write(watch.flush)
            write(partial(_conclude, attempt, result))
        except Stopping:
            with suppress(Superseded):
                attempt.hand_back()
                log.info("Job %s was handed back to the queue.", job_id)
        except Superseded:
            write(partial(deployment.artifacts.discard, artifact_key(attempt.id)))
            log.info("Job %s was cancelled or taken over; its work is dropped.", job_id)


def _work(deployment: Deployment, attempt: Attempt, watch: Watch) -> Optimized | Failed:
    try:
        # The scratch folder is gone before the job is seen to have ended.
        with claimed_folder(deployment.scratch / f"{SCRATCH_PREFIX}{attempt.id}") as scratch:
            return _build(deployment, attempt, scratch, watch)
    except (Superseded, Stopping):
        raise
    except Exception as error:
        return Failed(error=_explain(error, attempt.job_id))


def _build(
    deployment: Deployment, attempt: Attempt, scratch: Path, watch: Watch
) -> Optimized | Failed:
    # Again: a link may have changed while the job waited.
    request = admit(attempt.request, deployment.settings.model_roots)

    fetching = watch.during("fetching the uploads")

    def fetch(upload_id: str, name: str) -> Path:
        step = partial(deployment.jobs.uploads.fetch, upload_id, scratch / name, fetching)
        return watch.transfer(step)

    if upload_hash(request.model_id):
        packed = fetch(request.model_id, "model.zip")
        path = unpack_model(packed, scratch / "model", request, fetching)
        packed.unlink()
        request = request.model_copy(update={"model_id": str(path)})
    order = OptimizeOrder(request=request, output=scratch / "artifact", scratch=scratch / "work")
    order.scratch.mkdir()
    # An upload's sender has no say over this machine's folders.
    is_upload = upload_hash(attempt.request.model_id)
    order.base_roots = () if is_upload else deployment.settings.model_roots
    order.trusted_code = deployment.settings.trusted_code
    order.goals = attempt.goals
    if isinstance(request.samples, str):
        order.samples = fetch(request.samples, "samples.zip")
        order.sample_file = deployment.jobs.uploads.get(request.samples).sample_file
    memory = deployment.settings.job_memory_bytes
    result = run_in_child(order, scratch, watch.record, watch.checkpoint, memory_bytes=memory)
    # Also after a failure. A service manager signals every process at once: then the child's
    # death is no crash.
    watch.checkpoint()
    if isinstance(result, Failed):
        # An upload's files, by the paths that their sender knows.
        result.error.message = result.error.message.replace(f"{scratch / 'model'}/", "")
        if result.error.code in (ErrorCode.CRASHED, ErrorCode.INTERNAL, ErrorCode.EXPORT_FAILED):
            log.error("Job %s: the end of its log:\n%s", attempt.job_id, log_tail(scratch))
        return result
    assert isinstance(result, Optimized)
    archive, storing = scratch / "artifact.zip", watch.during("storing the artifact")
    pack(order.output, archive, storing)
    watch.transfer(partial(deployment.artifacts.put, artifact_key(attempt.id), archive, storing))
    return result


def _conclude(attempt: Attempt, result: Optimized | Failed) -> None:
    if isinstance(result, Optimized):
        attempt.succeed(result.report, artifact_key(attempt.id))
        log.info("Job %s succeeded.", attempt.job_id)
    elif isinstance(result, Killed):
        attempt.retry(result.error)
        log.warning("Job %s lost its process, which was killed.", attempt.job_id)
    else:
        error = result.error
        attempt.fail(error, result.report)
        log.info("Job %s failed (%s): %s", attempt.job_id, error.code, error.message)


def _explain(error: Exception, job_id: str) -> ErrorInfo:
    if isinstance(error, KilnError):
        return error.info
    if is_disk_full(error):
        return disk_full("The worker's").info
    if isinstance(error, OUTAGE):
        message = "The worker could not reach the database for the job's uploads. Submit it again."
        return ErrorInfo(code=ErrorCode.UNAVAILABLE, message=message)
    log.error("Job %s: the worker met an error.", job_id, exc_info=error)
    message = "The worker met an error that it did not expect. Please report it, with its log."
    return ErrorInfo(code=ErrorCode.INTERNAL, message=message)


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
        wait=wait_fixed(_PAUSE_SECONDS),
        before_sleep=tell_once,
        reraise=True,
    )(step)


def in_short(error: BaseException | None) -> str:
    if isinstance(error, StorageError):
        return f"the storage failed ({error.cause})."
    return f"the database failed ({cause_of(error)})."
