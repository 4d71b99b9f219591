"""The data folder, and the parts that the API and the workers open on it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from workers.contract.errors import ErrorCode, KilnError
from workers.contract.settings import Settings
from workers.jobs.artifacts import ArtifactStorage
from workers.jobs.database import open_database
from workers.jobs.queue import Queue
from workers.jobs.store import JobStore


@dataclass(frozen=True)
class Home:
    settings: Settings
    engine: sa.Engine
    queue: Queue
    artifacts: ArtifactStorage
    jobs: JobStore
    scratch: Path
    workers: Path


@contextmanager
def open_home(settings: Settings) -> Iterator[Home]:
    root = settings.home
    artifacts, scratch, workers = root / "artifacts", root / "scratch", root / "workers"
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in (artifacts, scratch, workers):
            folder.mkdir(exist_ok=True)
        engine = open_database(root / "onnxkiln.sqlite")
    except OSError as error:
        raise KilnError(
            ErrorCode.NOT_WRITABLE,
            f"The data folder {root} cannot be used ({error.strerror}). "
            "Set ONNXKILN_HOME to a folder that you may write to.",
        ) from error
    with ExitStack() as stack:
        stack.callback(engine.dispose)
        queue = Queue(engine)
        stack.callback(queue.close)
        storage = ArtifactStorage(artifacts, engine)
        jobs = JobStore(engine, queue, storage, settings)
        yield Home(settings, engine, queue, storage, jobs, scratch, workers)
