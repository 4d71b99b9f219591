"""Refuse at start-up a storage that cannot be written, or that is not the database's own.

A worker that stored its artifacts where the API does not look would lose them without a word. So
the first process on a shared database leaves a file in its storage, and all others must find it.
"""

import tempfile
import uuid
from pathlib import Path

import sqlalchemy as sa

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.jobs.db.database import insert_new, writing
from onnxkiln_workers.jobs.db.tables import storage_marks
from onnxkiln_workers.jobs.storage.backends import Backend, Bucket, StorageError

MARK_PREFIX = "onnxkiln-mark-"


def require_usable(storage: Backend, engine: sa.Engine, shared: bool) -> None:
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
        found = storage.entry(first.name)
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
