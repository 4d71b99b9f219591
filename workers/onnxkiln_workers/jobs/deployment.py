"""The database, the storage and the data folder, as the API and the workers open them."""

import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.jobs.db.database import describe, insert_new, open_database, writing
from onnxkiln_workers.jobs.db.tables import storage_marks
from onnxkiln_workers.jobs.queue.dbos_queue import Queue
from onnxkiln_workers.jobs.storage.artifacts import ArtifactStorage
from onnxkiln_workers.jobs.storage.backends import Backend, Bucket, Folder, StorageError
from onnxkiln_workers.jobs.submit.job_store import JobStore

MARK_PREFIX = "onnxkiln-mark-"


@dataclass(frozen=True)
class Deployment:
    settings: Settings
    engine: sa.Engine
    queue: Queue
    artifacts: ArtifactStorage
    jobs: JobStore
    scratch: Path
    workers: Path

    def __str__(self) -> str:
        if self.settings.database_url or self.settings.storage_url:
            return f"{describe(self.engine)} and {self.artifacts.backend.place}"
        return str(self.settings.home)


@contextmanager
def open_deployment(settings: Settings) -> Iterator[Deployment]:
    root, url, bucket = settings.home, settings.database_url, settings.storage_url
    artifacts, scratch, workers = root / "artifacts", settings.scratch, root / "workers"
    storage = Bucket(bucket) if bucket else Folder(artifacts)
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in (scratch, workers) if bucket else (scratch, workers, artifacts):
            folder.mkdir(exist_ok=True)
        engine = open_database(url.get_secret_value() if url else root / "onnxkiln.sqlite")
    except OSError as error:
        raise KilnError(
            ErrorCode.NOT_WRITABLE,
            f"The data folder {root} cannot be used ({error.strerror}). "
            "Set ONNXKILN_HOME to a folder that you may write to.",
        ) from error
    with ExitStack() as stack:
        stack.callback(engine.dispose)
        if url or bucket:
            _require_usable(storage, engine, shared=url is not None)
        queue = Queue(engine)
        stack.callback(queue.close)
        stored = ArtifactStorage(storage, engine)
        jobs = JobStore(engine, queue, stored, settings)
        yield Deployment(settings, engine, queue, stored, jobs, scratch, workers)


def _require_usable(storage: Backend, engine: sa.Engine, shared: bool) -> None:
    """A worker that stored artifacts where the API does not look would lose them without a word.

    So the first process on a shared database leaves a file there, and all others must find it.
    """
    name = MARK_PREFIX + uuid.uuid4().hex[:12]
    try:
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / name).touch()
            storage.put(name, Path(folder) / name, lambda: None)
        if not shared:
            storage.remove(name)
            return
        with writing(engine) as connection:
            insert_new(connection, storage_marks, number=1, name=name, place=storage.place)
            first = connection.execute(sa.select(storage_marks)).one()
        if first.name != name:
            storage.remove(name)
        found = storage.find(first.name)
    except StorageError as error:
        advice = (
            "Check that the bucket exists, and that AWS_ENDPOINT_URL, AWS_REGION, "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY are right."
            if isinstance(storage, Bucket)
            else "Check ONNXKILN_HOME."
        )
        message = f"The storage {storage.place} cannot be used ({error.cause}). {advice}"
        raise KilnError(ErrorCode.STORAGE_UNUSABLE, message) from None
    if found is None:
        raise KilnError(
            ErrorCode.STORAGE_UNUSABLE,
            f"The storage {storage.place} is not the one that this database uses: it lacks the "
            f"file {first.name}, first written to {first.place}. Give every process the same "
            "ONNXKILN_STORAGE_URL. To move the storage, copy all its files; to start with an "
            "empty one, put an empty file of that name in it.",
        )
