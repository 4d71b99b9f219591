"""Unpack a downloaded artifact, and prove that it is the one that its report describes."""

import hashlib
import json
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from pydantic import BaseModel

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.report import FileEntry

_REPORT = "report.json"
_MAX_REPORT_BYTES = 256 << 20
_CHUNK_BYTES = 1 << 20


class _Listing(BaseModel):
    files: list[FileEntry]


def unpack(archive: Path, report: bytes, folder: Path) -> None:
    """`folder` is new, and gets only plain files: those that the report lists, and the report."""
    try:
        listed = _Listing.model_validate_json(report).files
        with zipfile.ZipFile(archive) as packed:
            _check_names([entry.filename for entry in packed.infolist()], listed)
            folder.mkdir()
            for file in listed:
                _extract(packed, file, folder / file.path)
            with packed.open(_REPORT) as source:
                own_report = source.read(_MAX_REPORT_BYTES)
        if json.loads(own_report) != json.loads(report):
            raise _corrupt(f"its {_REPORT} is not the job's report")
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError):
        raise _corrupt("it or its report cannot be read") from None
    except (FileExistsError, NotADirectoryError, IsADirectoryError):
        raise _corrupt("two of its files claim one place") from None
    (folder / _REPORT).write_bytes(own_report)


def _check_names(packed: list[str], listed: list[FileEntry]) -> None:
    expected = [_REPORT, *(file.path for file in listed)]
    for name in (*packed, *expected):
        leaves_on_windows = "\\" in name or PureWindowsPath(name).drive
        if {"", ".", ".."} & set(name.split("/")) or leaves_on_windows or not name.isprintable():
            raise _corrupt(f"{name!r} is not a path inside a folder")
    if missing := sorted(set(expected) - set(packed)):
        raise _corrupt(f"it lacks {missing[0]!r}")
    if extra := sorted(set(packed) - set(expected)):
        raise _corrupt(f"its report does not list {extra[0]!r}")
    if not len(packed) == len(expected) == len(set(expected)):
        raise _corrupt("it holds a file twice")


def _extract(packed: zipfile.ZipFile, file: FileEntry, target: Path) -> None:
    # zipfile reads no more than an entry's stated size, so this also bounds what is written.
    if packed.getinfo(file.path).file_size != file.size_bytes:
        raise _corrupt(f"{file.path!r} has another size than its report says")
    target.parent.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with packed.open(file.path) as source, target.open("xb") as written:
        while chunk := source.read(_CHUNK_BYTES):
            digest.update(chunk)
            written.write(chunk)
    if digest.hexdigest() != file.sha256:
        raise _corrupt(f"{file.path!r} has another SHA-256 than its report says")


def _corrupt(cause: str) -> KilnError:
    return KilnError(
        ErrorCode.CORRUPT_ARTIFACT,
        f"The downloaded artifact is not sound: {cause}. Nothing was kept. Submit it again.",
    )
