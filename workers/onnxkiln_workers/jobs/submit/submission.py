"""From requests to stored jobs: each is queued, joins a run, or ends at once with a result."""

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
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.contract.workload_names import check_gate_workload
from onnxkiln_workers.jobs.db.database import clock, take_turns, writing
from onnxkiln_workers.jobs.db.job_rows import Row, announce, find_row, lock_recipe, require_row
from onnxkiln_workers.jobs.db.listing import placed
from onnxkiln_workers.jobs.db.tables import jobs, now, receipts
from onnxkiln_workers.jobs.notify.addresses import admit_callback
from onnxkiln_workers.jobs.notify.outbox import CommitStatus
from onnxkiln_workers.jobs.publish.admission import expected_folder, token_for
from onnxkiln_workers.jobs.queue.dbos_queue import Queue
from onnxkiln_workers.jobs.queue.heartbeats import list_workers, require_worker_for
from onnxkiln_workers.jobs.storage.backends import StorageError
from onnxkiln_workers.jobs.storage.uploads import Uploads, use_upload
from onnxkiln_workers.jobs.submit import reuse
from onnxkiln_workers.jobs.submit.admission import admit, check_limits
from onnxkiln_workers.jobs.submit.source_ids import identify, identify_bases, joined
from onnxkiln_workers.samples import from_request, require_labels

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Submission:
    request: OptimizeRequest
    trigger: Trigger | None = None
    commit_status: CommitStatus | None = None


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
            if earlier := _receipt(connection, digest):
                return earlier
        # All that may wait for the Hub, a disk or the storage comes before the transaction.
        admitted = [replace(one, request=self._admit(one.request)) for one in submissions]
        identities = self._identify([one.request for one in admitted])
        with writing(self.engine) as connection:
            take_turns(connection, "submissions")
            if earlier := _receipt(connection, digest):  # Its twin arrived in the same instant.
                return earlier
            pairs = zip(admitted, identities, strict=True)
            ids = [self._start(connection, *pair) for pair in pairs]
            if digest:
                receipt = {"key": digest, "job_ids": ids, "created_at": now()}
                connection.execute(sa.insert(receipts).values(receipt))
            started = [placed(connection, require_row(connection, one)) for one in ids]
        for job in started:
            run = f", with the run of job {job.reused_from}" if job.reused_from else ""
            log.info("Job %s was accepted%s.", job.id, run, extra={"job_id": job.id})
        return Receipt(started)

    def _admit(self, request: OptimizeRequest) -> OptimizeRequest:
        request = admit_request(request, self.settings)
        require_worker_for(self.engine, request.provider)
        if not isinstance(request.samples, str):  # Only an upload can have labels.
            require_labels(request.accuracy, None)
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

    def _start(self, connection: sa.Connection, submission: Submission, same: _Identity) -> str:
        request = submission.request
        lock_recipe(connection, same.recipe)
        if isinstance(request.samples, str):
            use_upload(connection, request.samples)
        if upload_hash(request.model_id):
            use_upload(connection, request.model_id)
        source = None if request.force else same.source

        result = reuse.find_result(connection, same.recipe, source, same.builders)
        if not result:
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


def admit_request(request: OptimizeRequest, settings: Settings) -> OptimizeRequest:
    """The request as it will run; refused if this service's settings do not allow it."""
    check_limits(request, settings)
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


def _receipt(connection: sa.Connection, digest: str | None) -> Receipt | None:
    ids = digest and connection.scalar(
        sa.select(receipts.c.job_ids).where(receipts.c.key == digest)
    )
    if not ids:
        return None
    rows = [find_row(connection, job_id) for job_id in ids]
    return Receipt([placed(connection, row) for row in rows if row], repeated=True)
