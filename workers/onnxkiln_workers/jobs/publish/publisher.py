"""Carry out the pushes that are due. It runs beside the API, so no worker needs the token."""

import logging
import os
import subprocess
import sys
import threading
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, disk_full, is_disk_full
from onnxkiln_workers.jobs.db.database import OUTAGE, cause_of
from onnxkiln_workers.jobs.deployment import Deployment
from onnxkiln_workers.jobs.logs import job_context
from onnxkiln_workers.jobs.publish import pushes
from onnxkiln_workers.jobs.publish.admission import token_for
from onnxkiln_workers.jobs.publish.orders import PushOrder, PushResult
from onnxkiln_workers.jobs.publish.pushes import CLAIM_SECONDS, Claim
from onnxkiln_workers.jobs.storage.backends import CHUNK_BYTES, Checkpoint, StoredFile, copy_file
from onnxkiln_workers.jobs.storage.scratch import SCRATCH_PREFIX, claimed_folder, sweep
from onnxkiln_workers.jobs.worker.environment import child_environment, hide_secrets

_COMMAND = (sys.executable, "-P", "-m", "onnxkiln_workers.jobs.publish")
_PREFIX = f"{SCRATCH_PREFIX}push-"
# So that one large upload does not hold up the rest. Each takes its artifact's size on the disk.
_AT_ONCE = 2
_POLL_SECONDS = 1
_GLANCE_SECONDS = 0.25
_RENEW_SECONDS = 5
_STOP_SECONDS = 5

log = logging.getLogger(__name__)


class _Interrupted(Exception):
    """The service stops, the job was deleted, or the claim has run out."""


@contextmanager
def publishing(deployment: Deployment) -> Iterator[None]:
    stopping = threading.Event()

    def run() -> None:
        while not stopping.wait(_POLL_SECONDS):
            try:
                while not stopping.is_set() and push_next(deployment, stopping):
                    pass
            except OUTAGE as error:  # A claim runs out, and its push is made again.
                log.warning("Publishing must wait: the database failed (%s).", cause_of(error))
            except Exception:
                log.exception("Publishing failed.")

    threads = [threading.Thread(target=run, daemon=True) for _ in range(_AT_ONCE)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stopping.set()
        for thread in threads:
            thread.join(_STOP_SECONDS)


def push_next(deployment: Deployment, stopping: threading.Event) -> bool:
    """One attempt at one push. False if none is due."""
    claim = pushes.claim_due(deployment.engine)
    if claim is None:
        return False
    with job_context(claim.job_id):
        try:
            result = _attempt(deployment, claim, _checkpoint(deployment, claim, stopping))
        except _Interrupted:
            pushes.release(deployment.engine, claim)
            return True
        except Exception as error:
            result = PushResult(error=_explain(error))
        result.error = result.error and hide_secrets(result.error)
        pushes.settle(deployment.engine, claim, result)
        news = result.error or (result.pushed.url if result.pushed else "superseded.")
        level = logging.WARNING if result.error else logging.INFO
        log.log(level, "Job %s, push to %s: %s", claim.job_id, claim.repository, news)
    return True


def _checkpoint(deployment: Deployment, claim: Claim, stopping: threading.Event) -> Checkpoint:
    started = renewed = time.monotonic()
    limit = deployment.settings.job_timeout_seconds

    def checkpoint() -> None:
        nonlocal renewed
        now = time.monotonic()
        if now - renewed >= _RENEW_SECONDS:
            with suppress(*OUTAGE):
                if not pushes.renew(deployment.engine, claim):
                    raise _Interrupted
                renewed = now
        if stopping.is_set() or now - renewed >= CLAIM_SECONDS:
            raise _Interrupted
        if now - started > limit:
            raise KilnError(
                ErrorCode.TIMED_OUT,
                f"The push ran past {limit:g} seconds. Raise ONNXKILN_JOB_TIMEOUT_SECONDS.",
            )

    return checkpoint


def _attempt(deployment: Deployment, claim: Claim, checkpoint: Checkpoint) -> PushResult:
    if claim.overtaken and claim.ref is None:
        return PushResult()
    token = token_for(claim.repository, deployment.settings)  # The list may have changed.
    stored = deployment.artifacts.find(claim.artifact_key)
    if stored is None:
        return PushResult(error="The artifact's file has been removed from the server.", final=True)
    sweep(deployment.scratch, _PREFIX + "*")  # An API's machine may have no worker to do it.
    with claimed_folder(deployment.scratch / (_PREFIX + claim.id)) as scratch:
        order = PushOrder(
            folder=scratch / "artifact",
            answer=scratch / "answer.json",
            repository=claim.repository,
            token=token,
            overtaken=claim.overtaken,
            ref=claim.ref,
        )
        _unpack(stored, order.folder, checkpoint)
        return _run_apart(order, scratch, checkpoint)


def _unpack(stored: StoredFile, folder: Path, checkpoint: Checkpoint) -> None:
    with stored.open(CHUNK_BYTES) as archive, zipfile.ZipFile(archive) as packed:
        for name in packed.namelist():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with packed.open(name) as source, (folder / name).open("wb") as target:
                copy_file(source, target, checkpoint)


def _run_apart(order: PushOrder, scratch: Path, checkpoint: Checkpoint) -> PushResult:
    with subprocess.Popen(
        _COMMAND,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        env=child_environment(os.environ) | {"HF_XET_CACHE": str(scratch / "xet")},
        start_new_session=True,
    ) as child:
        assert child.stdin is not None
        try:
            child.stdin.write(f"{order.model_dump_json()}\n".encode())
            while child.poll() is None:
                checkpoint()
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_GLANCE_SECONDS)
        finally:
            child.kill()
    if child.returncode:
        return PushResult(error=f"The push's process ended with status {child.returncode}.")
    return PushResult.model_validate_json(order.answer.read_bytes())


def _explain(error: Exception) -> str:
    if isinstance(error, KilnError):
        return error.message
    if is_disk_full(error):
        return disk_full("The service's").message
    log.error("The push met an error.", exc_info=error)
    return f"The push failed unexpectedly ({type(error).__name__}); the service's log has more."
