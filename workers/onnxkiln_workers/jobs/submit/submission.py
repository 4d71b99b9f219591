"""From requests to stored jobs: each is queued, joins a run, or ends at once with a result.

A push has nobody to read a refusal and try again. So one that the service cannot take now is stored
as a failed job, which sets its commit status and takes no place in the queue.
"""

import hashlib
import logging
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

import sqlalchemy as sa

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.job import Job, Publication, Trigger
from onnxkiln_workers.contract.model_id import upload_hash
from onnxkiln_workers.contract.request import OptimizeRequest, refuse_text_column
from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.contract.workload_names import check_gate_workload
from onnxkiln_workers.jobs.db.database import clock, take_turns, writing
from onnxkiln_workers.jobs.db.job_rows import Row, announce, find_row, lock_recipe, require_row
from onnxkiln_workers.jobs.db.listing import placed
from onnxkiln_workers.jobs.db.tables import jobs, now, receipts
from onnxkiln_workers.jobs.notify.addresses import admit_callback
from onnxkiln_workers.jobs.notify.outbox import CommitStatus
from onnxkiln_workers.jobs.publish.admission import expected_folder, token_for
from onnxkiln_workers.jobs.queue import outcomes
from onnxkiln_workers.jobs.queue.dbos_queue import Queue
from onnxkiln_workers.jobs.queue.heartbeats import list_workers, no_cuda_worker, require_worker_for
from onnxkiln_workers.jobs.storage.backends import StorageError
from onnxkiln_workers.jobs.storage.uploads import Uploads, use_upload
from onnxkiln_workers.jobs.submit import reuse
from onnxkiln_workers.jobs.submit.admission import admit, check_limits
from onnxkiln_workers.jobs.submit.source_ids import identify, identify_bases, joined
from onnxkiln_workers.samples import from_request, require_column, require_labels

# Refusals that come from the service's state at that moment, and not from the request.
_NOT_NOW = (
    ErrorCode.QUEUE_FULL,
    ErrorCode.PROVIDER_UNAVAILABLE,
    ErrorCode.SAMPLES_NOT_FOUND,
    ErrorCode.MODEL_NOT_FOUND,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Submission:
    request: OptimizeRequest
    trigger: Trigger | None = None
    commit_status: CommitStatus | None = None

    @property
    def is_push(self) -> bool:
        return self.trigger is not None and self.trigger.sender != "ci"


@dataclass(frozen=True)
class Receipt:
    # If it is repeated: those of the first jobs that have not been deleted.
    jobs: list[Job]
    repeated: bool = False


@dataclass(frozen=True)
class _Identity:
    recipe: str
    source: str | None
    builders: set[str]  # Of the living workers that could be given the job.


@dataclass(frozen=True)
class Intake:
    engine: sa.Engine
    queue: Queue
    uploads: Uploads
    settings: Settings

    def submit(self, submissions: Sequence[Submission], key: str | None) -> Receipt:
        digest = key and hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()
        with self.engine.connect() as connection:
            earlier = _earlier_ids(connection, digest)
            stored = _stored(connection, earlier)
        if earlier and not any(map(was_turned_away, stored)):
            return Receipt(stored, repeated=True)
        # All that may wait for the Hub, a disk or the storage comes before the transaction.
        admitted = [replace(one, request=self._admit(one)) for one in submissions]
        pairs = list(zip(admitted, self._identify([one.request for one in admitted]), strict=True))
        with writing(self.engine) as connection:
            take_turns(connection, "submissions")
            if earlier := _earlier_ids(connection, digest):  # Also a twin of the same instant.
                ids = self._start_again(connection, earlier, pairs)
                its_receipt = sa.update(receipts).where(receipts.c.key == digest)
                connection.execute(its_receipt.values(job_ids=ids))
            else:
                ids = [self._start_or_fail(connection, *pair) for pair in pairs]
                if digest:
                    receipt = {"key": digest, "job_ids": ids, "created_at": now()}
                    connection.execute(sa.insert(receipts).values(receipt))
            stored = _stored(connection, ids)
        for job in stored:
            if job.id not in earlier:
                _log_arrival(job)
        return Receipt(stored, repeated=ids == earlier)

    def _admit(self, submission: Submission) -> OptimizeRequest:
        request = admit_request(submission.request, self.settings)
        if not submission.is_push:  # Before the Hub is asked.
            require_worker_for(self.engine, request.provider)
        if not isinstance(request.samples, str):  # Only an upload can have labels.
            require_labels(request.accuracy, None)
        elif request.text_column:
            try:
                require_column(request.text_column, self.uploads.get(request.samples).sample_file)
            except KilnError as refusal:
                if refusal.code != ErrorCode.SAMPLES_NOT_FOUND:  # `_start` deals with that.
                    raise
        if not isinstance(request.samples, list):
            return request
        # The request is repeated in every listing, status event and callback; its texts are not.
        upload = self.uploads.keep(from_request(request.samples, self.settings.sample_limits))
        return request.model_copy(update={"samples": upload.id})

    def _identify(self, requests: Sequence[OptimizeRequest]) -> list[_Identity]:
        identities, workers = [], list_workers(self.engine)
        for request, source in zip(requests, self._sources(requests), strict=True):
            provider, recipe = request.provider, reuse.recipe_of(request)
            builders = {one.kind(provider) for one in workers if provider in one.providers}
            if not request.force:
                with suppress(StorageError):  # It is away, which does not lose what it holds.
                    reuse.forget_lost_results(self.engine, self.uploads.artifacts, recipe, source)
            identities.append(_Identity(recipe, source, builders))
        return identities

    def _sources(self, requests: Sequence[OptimizeRequest]) -> list[str | None]:
        sources = identify(requests)
        with self.engine.connect() as connection:
            bases = [
                reuse.known_base(connection, reuse.recipe_of(request), source)
                for request, source in zip(requests, sources, strict=True)
            ]
        if not any(bases):
            return sources
        found = identify_bases(list(zip(requests, bases, strict=True)), self.settings.model_roots)
        return [
            joined(source, its_base) if base else source
            for source, base, its_base in zip(sources, bases, found, strict=True)
        ]

    def _start_or_fail(
        self, connection: sa.Connection, submission: Submission, same: _Identity
    ) -> str:
        try:
            return self._start(connection, submission, same)
        except KilnError as refusal:
            if not (submission.is_push and refusal.code in _NOT_NOW):
                raise
            row = _insert(connection, submission, same, twin=None)
            outcomes.fail(connection, row, refusal.info, report=None)
            return str(row["id"])

    def _start_again(
        self,
        connection: sa.Connection,
        earlier: Sequence[str],
        pairs: Sequence[tuple[Submission, _Identity]],
    ) -> list[str]:
        """A redelivery starts what was turned away. While it cannot, the failed job stands."""
        ids = list(earlier)
        if len(ids) == len(pairs):  # Else the trigger file has changed since.
            for index, pair in enumerate(pairs):
                if any(map(was_turned_away, _stored(connection, [ids[index]]))):
                    with suppress(KilnError):
                        ids[index] = self._start(connection, *pair)
        return ids

    def _start(self, connection: sa.Connection, submission: Submission, same: _Identity) -> str:
        """Every refusal comes before the job is stored."""
        request = submission.request
        # Not asked anew: in a burst, those who wait for this lock hold every other connection.
        if request.provider == "cuda" and not same.builders:
            raise no_cuda_worker()
        lock_recipe(connection, same.recipe)
        if isinstance(request.samples, str):
            use_upload(connection, request.samples)
        if upload_hash(request.model_id):
            use_upload(connection, request.model_id)
        source = None if request.force else same.source

        result = reuse.find_result(connection, same.recipe, source, same.builders)
        if result and not submission.is_push:  # A push learns of it from its failed gate.
            reuse.check_workload(connection, request, result)
        if not (result and reuse.answers(connection, submission, result)):
            result = None
            self._require_room(connection)
        twin = None if result else reuse.find_unfinished(connection, same.recipe, source)

        row = _insert(connection, submission, same, twin)
        # Nobody need hear that a job is pending which ends at once.
        announce(connection, row["id"], outward=not result)
        if result:
            reuse.take_result(connection, row, result)
        elif twin:
            reuse.join_run(connection, row, twin)
        else:
            self.queue.enqueue(connection, row["id"], place=row["number"])
        return row["id"]

    def _require_room(self, connection: sa.Connection) -> None:
        # A job that waits for another's run counts too: every event is written for each of them.
        sharing = (jobs.c.status == "running") & jobs.c.reused_from.is_not(None)
        waiting = sa.select(sa.func.count()).where((jobs.c.status == "queued") | sharing)
        limit = self.settings.max_queued_jobs
        if connection.execute(waiting).scalar_one() >= limit:
            raise KilnError(
                ErrorCode.QUEUE_FULL,
                f"The queue is full: at most {limit:,} jobs may wait. Try again later, add "
                "workers, or raise ONNXKILN_MAX_QUEUED_JOBS.",
            )


def was_turned_away(job: Job) -> bool:
    return job.started_at is None and job.error is not None and job.error.code in _NOT_NOW


def admit_request(request: OptimizeRequest, settings: Settings) -> OptimizeRequest:
    """The request as it will run; refused if this service's settings do not allow it."""
    check_limits(request, settings)
    if not request.samples:
        refuse_text_column(request)
    check_gate_workload(request)
    if request.callback_url is not None:
        admit_callback(request.callback_url, settings)
    if request.publish is not None:
        token_for(request.publish, settings)
        expected_folder(request, request.publish)
    return admit(request, settings.model_roots)


def _insert(
    connection: sa.Connection, submission: Submission, identity: _Identity, twin: Row | None
) -> Row:
    """A queued job, in its twin's run or in one of its own."""
    job_id = uuid.uuid4().hex
    request, trigger, status = submission.request, submission.trigger, submission.commit_status
    push = Publication(repository=request.publish, status="waiting") if request.publish else None
    connection.execute(
        sa.insert(jobs).values(
            id=job_id,
            request=request.model_dump(mode="json"),
            model_id=request.model_id,
            upload_id=request.samples,
            trigger=trigger and trigger.model_dump(mode="json"),
            commit_status=status and asdict(status),
            publication=push and push.model_dump(mode="json"),
            recipe=identity.recipe,
            source=identity.source,
            run_id=twin["run_id"] if twin else job_id,
            reused_from=twin and (twin["reused_from"] or twin["id"]),
            status="queued",
            attempts=0,
            has_report=False,
            created_at=clock(connection),
        )
    )
    return require_row(connection, job_id)


def _earlier_ids(connection: sa.Connection, digest: str | None) -> list[str]:
    query = sa.select(receipts.c.job_ids).where(receipts.c.key == digest)
    return (connection.scalar(query) or []) if digest else []


def _stored(connection: sa.Connection, ids: Sequence[str]) -> list[Job]:
    """Those that have not been deleted."""
    rows = [find_row(connection, job_id) for job_id in ids]
    return [placed(connection, row) for row in rows if row]


def _log_arrival(job: Job) -> None:
    about = {"job_id": job.id}
    if job.error:
        log.warning("Job %s was turned away. %s", job.id, job.error.message, extra=about)
    else:
        run = f", with the run of job {job.reused_from}" if job.reused_from else ""
        log.info("Job %s was accepted%s.", job.id, run, extra=about)
