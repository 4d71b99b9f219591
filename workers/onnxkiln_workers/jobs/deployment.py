"""The database, the storage and the data folder, as the API and the workers open them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.jobs.db.database import describe, open_database
from onnxkiln_workers.jobs.queue.dbos_queue import Queue
from onnxkiln_workers.jobs.storage.artifacts import ArtifactStorage
from onnxkiln_workers.jobs.storage.backends import Bucket, Folder
from onnxkiln_workers.jobs.storage.mark import require_usable
from onnxkiln_workers.jobs.submit.job_store import JobStore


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
            require_usable(storage, engine, shared=url is not None)
        queue = Queue(engine)
        stack.callback(queue.close)
        stored = ArtifactStorage(storage, engine)
        jobs = JobStore(engine, queue, stored, settings)
        yield Deployment(settings, engine, queue, stored, jobs, scratch, workers)
