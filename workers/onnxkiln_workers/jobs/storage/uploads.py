"""Users' samples and models, kept beside the artifacts under the hash of their content."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, disk_full, is_disk_full
from onnxkiln_workers.contract.job import ModelUpload, Upload
from onnxkiln_workers.contract.model_id import UPLOAD_PREFIX, upload_hash
from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.jobs.db.database import clock, insert_new, writing
from onnxkiln_workers.jobs.db.job_rows import Row, discard_artifact
from onnxkiln_workers.jobs.db.tables import uploads
from onnxkiln_workers.jobs.storage.artifacts import ArtifactStorage
from onnxkiln_workers.jobs.storage.backends import Checkpoint
from onnxkiln_workers.jobs.storage.model_archive import OpenFile, pack_model
from onnxkiln_workers.jobs.storage.scratch import SCRATCH_PREFIX, claimed_folder
from onnxkiln_workers.samples import Samples, id_of, read_uploads


@dataclass(frozen=True)
class Uploads:
    engine: sa.Engine
    artifacts: ArtifactStorage
    settings: Settings

    def add(self, files: Sequence[tuple[str, bytes]], text_column: str | None = None) -> Upload:
        """Read files, each a name and its content, as users save them."""
        return self.keep(read_uploads(files, self.settings.sample_limits, text_column))

    def keep(self, samples: Samples) -> Upload:
        packed = samples.packed()
        upload = Upload(
            id=id_of(packed),
            kind=samples.kind,
            count=len(samples),
            size_bytes=len(packed),
            sample_file=samples.file,
        )
        with self._new_file("samples") as file:
            file.write_bytes(packed)
            self._store(upload, file)
        with writing(self.engine) as connection:  # Another file may have given these samples.
            latest = upload.model_dump(include={"sample_file"})
            connection.execute(sa.update(uploads).where(uploads.c.id == upload.id).values(latest))
        return upload

    def add_model(self, files: Sequence[OpenFile]) -> ModelUpload:
        """A graph with its data and its config, each under its path; or one zip of them."""
        with self._new_file("model") as file:
            upload = pack_model(files, file, self.settings)
            self._store(upload, file)
        return upload

    def get(self, upload_id: str) -> Upload:
        if not upload_id.isalnum():
            raise _not_found(upload_id)
        return Upload.model_validate(dict(self._row(upload_id)))

    def get_model(self, upload_id: str) -> ModelUpload:
        if not upload_hash(upload_id):
            raise _not_found(UPLOAD_PREFIX + upload_id.removeprefix(UPLOAD_PREFIX))
        return ModelUpload.model_validate(dict(self._row(upload_id)))

    def fetch(self, upload_id: str, target: Path, checkpoint: Checkpoint = lambda: None) -> Path:
        file = self.artifacts.find(self._row(upload_id)["key"])
        if file is None:
            raise _not_found(upload_id)
        file.save(target, checkpoint)
        return target

    @contextmanager
    def _new_file(self, kind: str) -> Iterator[Path]:
        """Its name is a new key each time: the removal of an expired copy may be under way."""
        name = f"{kind}-{uuid.uuid4().hex}"
        scratch = self.settings.scratch / (SCRATCH_PREFIX + name)
        with naming_a_full_disk(), claimed_folder(scratch) as folder:
            yield folder / f"{name}.zip"

    def _store(self, upload: Upload | ModelUpload, file: Path) -> None:
        with writing(self.engine) as connection:
            known = _touch(connection, upload.id)
        if known and self.artifacts.find(known["key"]):
            return
        key = file.name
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
            if not insert_new(connection, uploads, **values):  # The same files, a moment sooner.
                discard_artifact(connection, key)

    def _row(self, upload_id: str) -> Row:
        query = sa.select(uploads).where(uploads.c.id == upload_id)
        with self.engine.connect() as connection:
            row = connection.execute(query).mappings().first()
        if row is None:
            raise _not_found(upload_id)
        return row


@contextmanager
def naming_a_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_disk_full(error):
            raise disk_full("The service's") from error
        raise


def use_upload(connection: sa.Connection, upload_id: str) -> None:
    """In the transaction that stores the job, so that retention cannot take it in between."""
    if _touch(connection, upload_id) is None:
        raise _not_found(upload_id)


def _touch(connection: sa.Connection, upload_id: str) -> Row | None:
    touch = sa.update(uploads).where(uploads.c.id == upload_id).values(used_at=clock(connection))
    return connection.execute(touch.returning(uploads)).mappings().first()


def _not_found(upload_id: str) -> KilnError:
    missing = f"There is no upload {upload_id[:200]!r}; it may have expired."
    if upload_id.startswith(UPLOAD_PREFIX):
        return KilnError(ErrorCode.MODEL_NOT_FOUND, f"{missing} Send the model to POST /models.")
    advice = "Send the samples to POST /samples, or give texts as a list."
    return KilnError(ErrorCode.SAMPLES_NOT_FOUND, f"{missing} {advice}")
