"""Artifacts and uploads in storage. A file counts once the database names its key."""

import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from onnxkiln_workers.jobs.db.database import insert_new, writing
from onnxkiln_workers.jobs.db.tables import discarded_artifacts, jobs
from onnxkiln_workers.jobs.storage.backends import (
    Backend,
    Checkpoint,
    StorageError,
    StoredFile,
    copy_file,
)


def artifact_key(attempt_id: str) -> str:
    return f"{attempt_id}.zip"


def pack(folder: Path, archive: Path, checkpoint: Checkpoint) -> None:
    """Move the folder's files into a zip. Uncompressed: weights hardly shrink."""
    with zipfile.ZipFile(archive, "w") as packed:
        for file in sorted(path for path in folder.rglob("*") if path.is_file()):
            name = file.relative_to(folder)
            entry = zipfile.ZipInfo.from_file(file, name, strict_timestamps=False)
            with file.open("rb") as source, packed.open(entry, "w") as target:
                copy_file(source, target, checkpoint)
            file.unlink()


@dataclass(frozen=True)
class ArtifactStorage:
    backend: Backend
    engine: sa.Engine

    def put(self, key: str, file: Path, checkpoint: Checkpoint = lambda: None) -> None:
        """Take the file, which may be moved. A key is never used for another file.

        `checkpoint` raises to break off.
        """
        self.backend.put(key, file, checkpoint)

    def find(self, key: str) -> StoredFile | None:
        return self.backend.find(key)

    def discard(self, key: str) -> None:
        """Remove the file unless a job names it: now, or when the storage is back."""
        with writing(self.engine) as connection:
            insert_new(connection, discarded_artifacts, key=key)
        self.remove_discarded()

    def remove_discarded(self) -> None:
        with self.engine.connect() as connection:
            keys = connection.scalars(sa.select(discarded_artifacts.c.key)).all()
        with suppress(StorageError):  # The notes stay, for the next time.
            for key in keys:
                if not self._is_published(key):
                    self.backend.remove(key)
                with writing(self.engine) as connection:
                    connection.execute(
                        sa.delete(discarded_artifacts).where(discarded_artifacts.c.key == key)
                    )

    def _is_published(self, key: str) -> bool:
        """A worker that never heard the answer to its commit takes its own success for a loss."""
        with self.engine.connect() as connection:
            return bool(connection.scalar(sa.select(sa.exists().where(jobs.c.artifact_key == key))))
