"""Files by name, in a folder or in an S3 bucket. All that is particular to either is here."""

import io
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import IO, Any, BinaryIO
from urllib.parse import urlsplit

import obstore
from obstore import exceptions
from obstore.store import S3Store

from onnxkiln_workers.contract.errors import ErrorCode, KilnError

Checkpoint = Callable[[], None]

# What a transfer holds in memory, and what one request to a bucket brings.
CHUNK_BYTES = 4 << 20
# Small reads, such as those of a zip's directory, share one request.
_READ_AHEAD_BYTES = 256 << 10
# S3 takes 10,000 parts, so files of up to 160 GB.
_PART_BYTES = 16 << 20
_PARTS_AT_ONCE = 4
# A request to the API waits for a read, so that must end soon. A part may be slow to send.
_READ_TIMEOUT, _WRITE_TIMEOUT = timedelta(seconds=20), timedelta(minutes=3)
_RETRIES, _RETRY_WITHIN = 3, timedelta(seconds=5)

log = logging.getLogger(__name__)


def copy_file(source: IO[bytes], target: IO[bytes], checkpoint: Checkpoint) -> None:
    while chunk := source.read(CHUNK_BYTES):
        checkpoint()
        target.write(chunk)


class StorageError(KilnError):
    """`lasting` if waiting will not help. `cause` may name hosts, so it is for the log alone."""

    def __init__(self, message: str, cause: str, lasting: bool = False) -> None:
        super().__init__(ErrorCode.UNAVAILABLE, message)
        self.cause = cause
        self.lasting = lasting


class FileRemoved(KilnError):
    """It was found a moment ago. A DELETE or retention can come between any two steps."""

    def __init__(self) -> None:
        message = "The artifact's file has been removed from the server. Submit the request again."
        super().__init__(ErrorCode.NO_ARTIFACT, message)


@dataclass(frozen=True)
class StoredFile:
    backend: "Backend"
    key: str
    size: int
    modified: datetime

    def open(self, read_ahead: int = _READ_AHEAD_BYTES) -> BinaryIO:
        """It can seek, so a zip's entries are read without the rest."""
        return self.backend.open(self.key, self.size, read_ahead)

    def stream(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        left = (self.size if end is None else end) - start
        with self.open(min(max(left, 1), CHUNK_BYTES)) as file:
            file.seek(start)
            while left > 0 and (chunk := file.read(min(left, CHUNK_BYTES))):
                left -= len(chunk)
                yield chunk

    def save(self, target: Path, checkpoint: Checkpoint = lambda: None) -> None:
        with self.open(CHUNK_BYTES) as source, target.open("wb") as file:
            copy_file(source, file, checkpoint)


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def place(self) -> str:
        return str(self.path)

    def check(self) -> None:
        if not (self.path.is_dir() and os.access(self.path, os.R_OK | os.W_OK)):
            raise StorageError(
                "The folder of artifacts is missing or read-only. Check ONNXKILN_HOME.",
                f"{self.path} is missing or read-only",
            )

    def put(self, key: str, file: Path, checkpoint: Checkpoint) -> None:
        self.check()
        target = self.path / key
        try:
            shutil.move(file, target, shutil.copyfile)  # The scratch folder may be on another disk.
        except OSError:
            target.unlink(missing_ok=True)
            raise
        for written in (target, self.path):
            descriptor = os.open(written, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def find(self, key: str) -> StoredFile | None:
        try:
            found = (self.path / key).stat()
        except FileNotFoundError:
            self.check()  # A volume that is away has not lost the file.
            return None
        return StoredFile(self, key, found.st_size, datetime.fromtimestamp(found.st_mtime, UTC))

    def open(self, key: str, size: int, read_ahead: int) -> BinaryIO:
        try:
            return (self.path / key).open("rb")
        except FileNotFoundError:
            self.check()
            raise FileRemoved from None

    def remove(self, key: str) -> None:
        self.check()
        (self.path / key).unlink(missing_ok=True)


class Bucket:
    """The endpoint, the region and the credentials come from the usual `AWS_*` variables."""

    def __init__(self, url: str) -> None:
        self.place = url
        self._reader = _connect(url, _READ_TIMEOUT)
        self._writer = _connect(url, _WRITE_TIMEOUT)

    def check(self) -> None:
        # Unlike a look at one key, a listing tells a missing bucket from a missing file.
        with _translated():
            self._reader.list_with_delimiter("nothing")

    def put(self, key: str, file: Path, checkpoint: Checkpoint) -> None:
        def parts() -> Iterator[bytes]:
            with file.open("rb") as source:
                while part := source.read(_PART_BYTES):
                    checkpoint()
                    yield part

        content = parts() if file.stat().st_size > _PART_BYTES else file.read_bytes()
        with _translated():
            self._writer.put(key, content, chunk_size=_PART_BYTES, max_concurrency=_PARTS_AT_ONCE)

    def find(self, key: str) -> StoredFile | None:
        with _translated(), suppress(FileNotFoundError):
            found = self._reader.head(key)
            return StoredFile(self, key, found["size"], found["last_modified"])
        return None

    def open(self, key: str, size: int, read_ahead: int) -> BinaryIO:
        # Each refill is a request of its own, so a slow reader keeps no connection waiting.
        reader = obstore.open_reader(self._reader, key, buffer_size=read_ahead, size=size)
        return io.BufferedReader(_Raw(reader), read_ahead)

    def remove(self, key: str) -> None:
        with _translated(), suppress(FileNotFoundError):
            self._reader.delete(key)


Backend = Folder | Bucket


class _Raw(io.RawIOBase):
    """obstore's reader as a file of Python's, with our errors."""

    def __init__(self, reader: "obstore.ReadableFile") -> None:
        self._reader = reader

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._reader.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        with _translated():
            try:
                data = memoryview(self._reader.read(len(buffer)))
            except FileNotFoundError:
                raise FileRemoved from None
        buffer[: len(data)] = data
        return len(data)


def _connect(url: str, timeout: timedelta) -> S3Store:
    names = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    name, endpoint = next(((n, os.environ[n]) for n in names if n in os.environ), (None, ""))
    if name and not _is_endpoint(endpoint):
        raise KilnError(
            ErrorCode.INVALID_SETTING,
            f"{name} is wrong: it should be like https://s3.example.com, without a user or "
            "password. Unset it for Amazon's S3.",
        )
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    try:
        return S3Store(
            bucket,
            prefix=prefix or None,
            disable_bulk_delete=True,  # Not every server has it, and we remove one at a time.
            client_options={"timeout": timeout, "allow_http": endpoint.startswith("http://")},
            retry_config={"max_retries": _RETRIES, "retry_timeout": _RETRY_WITHIN},
        )
    except (exceptions.BaseError, ValueError) as error:
        raise KilnError(
            ErrorCode.INVALID_SETTING,
            f"ONNXKILN_STORAGE_URL or an AWS_* variable is wrong ({_cause(error)}).",
        ) from None


def _is_endpoint(text: str) -> bool:
    try:
        parts = urlsplit(text)
        plain = "@" not in text and " " not in text and parts.port != 0
    except ValueError:
        return False
    return plain and parts.scheme in ("http", "https") and bool(parts.hostname)


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (exceptions.BaseError, OSError) as error:  # The reader raises only OSError.
        cause = _cause(error)
        log.warning("The storage failed: %s", cause)
        refusals = (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError)
        if lasting := isinstance(error, (*refusals, FileNotFoundError)):
            message = "The storage refused the service. Check its bucket and its credentials"
        else:
            message = "The service cannot reach its storage. Try again soon"
        raise StorageError(f"{message}; the log has the cause.", cause, lasting) from None


def _cause(error: Exception) -> str:
    """Up to the answer's body, in which S3 repeats the credentials that it refuses."""
    text = str(error).partition("\n\nDebug source")[0]
    head, _, body = text.partition("<")
    code = body.partition("Code>")[2].partition("<")[0]
    return " ".join(f"{head} {code}".split()).rstrip(":")
