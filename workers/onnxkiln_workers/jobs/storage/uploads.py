"""Users' samples, kept beside the artifacts under the hash of their content."""

import errno
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.job import Upload
from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.jobs.db.database import clock, insert_new, writing
from onnxkiln_workers.jobs.db.job_rows import Row, discard_artifact
from onnxkiln_workers.jobs.db.tables import uploads
from onnxkiln_workers.jobs.storage.artifacts import ArtifactStorage
from onnxkiln_workers.jobs.storage.backends import Checkpoint
from onnxkiln_workers.samples import Samples, id_of, read_uploads


@dataclass(frozen=True)
class Uploads:
    engine: sa.Engine
    artifacts: ArtifactStorage
    settings: Settings

    def add(self, files: Sequence[tuple[str, bytes]]) -> Upload:
        """Read files, each a name and its content, as users save them."""
        return self.keep(read_uploads(files, self.settings.sample_limits))

    def keep(self, samples: Samples) -> Upload:
        packed = samples.packed()
        upload = Upload(
            id=id_of(packed), kind=samples.kind, count=len(samples), size_bytes=len(packed)
        )
        with writing(self.engine) as connection:
            known = _touch(connection, upload.id)
        if known and self.artifacts.find(known["key"]):
            return upload
        # A new key each time: the removal of an expired copy may still be under way.
        key = f"samples-{upload.id[:16]}-{uuid.uuid4().hex[:8]}.zip"
        with naming_a_full_disk(), tempfile.TemporaryDirectory(prefix="onnxkiln-upload-") as folder:
            file = Path(folder, key)
            file.write_bytes(packed)
            # Under an id that no request can name: if we get no further, retention finds the file.
            with writing(self.engine) as connection:
                note = {"id": key, "key": key, "used_at": clock(connection)}
                connection.execute(sa.insert(uploads).values(upload.model_dump() | note))
            try:
                self.artifacts.put(key, file)
            except Exception:  # Else each try during an outage would count towards the total size.
                with writing(self.engine) as connection:
                    connection.execute(sa.delete(uploads).where(uploads.c.id == key))
                    discard_artifact(connection, key)
                raise
        with writing(self.engine) as connection:
            connection.execute(sa.delete(uploads).where(uploads.c.id == key))
            if known:  # Its file was lost.
                connection.execute(sa.delete(uploads).where(uploads.c.key == known["key"]))
            values = upload.model_dump() | {"key": key, "used_at": clock(connection)}
            if not insert_new(connection, uploads, **values):  # The same samples, a moment sooner.
                discard_artifact(connection, key)
        return upload

    def get(self, upload_id: str) -> Upload:
        return Upload.model_validate(dict(self._row(upload_id)))

    def fetch(self, upload_id: str, target: Path, checkpoint: Checkpoint = lambda: None) -> Path:
        file = self.artifacts.find(self._row(upload_id)["key"])
        if file is None:
            raise _not_found(upload_id)
        file.save(target, checkpoint)
        return target

    def _row(self, upload_id: str) -> Row:
        with self.engine.connect() as connection:
            row = _find(connection, upload_id) if upload_id.isalnum() else None
        if row is None:
            raise _not_found(upload_id)
        return row


@contextmanager
def naming_a_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise KilnError(
            ErrorCode.DISK_FULL,
            "The service has no disk space for these samples. Delete old jobs or free some "
            "space, and send them again.",
        ) from error


def use_upload(connection: sa.Connection, upload_id: str) -> None:
    """In the transaction that stores the job, so that retention cannot take it in between."""
    if _touch(connection, upload_id) is None:
        raise _not_found(upload_id)


def _touch(connection: sa.Connection, upload_id: str) -> Row | None:
    this = uploads.c.id == upload_id
    connection.execute(sa.update(uploads).where(this).values(used_at=clock(connection)))
    return _find(connection, upload_id)


def _find(connection: sa.Connection, upload_id: str) -> Row | None:
    query = sa.select(uploads).where(uploads.c.id == upload_id)
    return connection.execute(query).mappings().first()


def _not_found(upload_id: str) -> KilnError:
    return KilnError(
        ErrorCode.SAMPLES_NOT_FOUND,
        f"There is no upload {upload_id[:80]!r}; it may have expired. "
        "Send the samples to POST /samples, or give texts as a list.",
    )
