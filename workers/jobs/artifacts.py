"""Where artifacts are kept: one zip per attempt, which appears whole or not at all."""

import errno
import os
import shutil
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from workers.jobs.database import writing
from workers.jobs.tables import discarded_artifacts

_CHUNK_BYTES = 8 << 20


def artifact_key(attempt_id: str) -> str:
    return f"{attempt_id}.zip"


def pack(folder: Path, archive: Path, checkpoint: Callable[[], None]) -> None:
    """Move the folder's files into a zip. Uncompressed: weights hardly shrink."""
    with zipfile.ZipFile(archive, "w") as packed:
        for file in sorted(path for path in folder.rglob("*") if path.is_file()):
            name = file.relative_to(folder)
            entry = zipfile.ZipInfo.from_file(file, name, strict_timestamps=False)
            with file.open("rb") as source, packed.open(entry, "w") as target:
                while chunk := source.read(_CHUNK_BYTES):
                    checkpoint()
                    target.write(chunk)
            file.unlink()


@dataclass(frozen=True)
class ArtifactStorage:
    folder: Path
    engine: sa.Engine

    def path(self, key: str) -> Path:
        return self.folder / key

    def put(self, key: str, archive: Path) -> None:
        """Take the file. Nobody reads it until a job names its key."""
        try:
            archive.replace(self.path(key))
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            shutil.copyfile(archive, self.path(key))  # The scratch folder is on another disk.
        for written in (self.path(key), self.folder):
            descriptor = os.open(written, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def remove(self, key: str) -> None:
        self.path(key).unlink(missing_ok=True)

    def remove_discarded(self) -> None:
        with self.engine.connect() as connection:
            keys = connection.scalars(sa.select(discarded_artifacts.c.key)).all()
        for key in keys:
            self.remove(key)
            with writing(self.engine) as connection:
                connection.execute(
                    sa.delete(discarded_artifacts).where(discarded_artifacts.c.key == key)
                )
