"""From a path or an upload to samples: unpack, drop the clutter, and choose the reader."""

import io
import os
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from workers.contract.samples import SampleLimits
from workers.samples.media import checked_media, media_kind
from workers.samples.refusals import check_bytes, check_count, invalid, listed, shown
from workers.samples.text_files import read_text_file
from workers.samples.texts import from_request
from workers.samples.value import MANIFEST, NamedFile, Samples, load

# What file managers, archivers and office programs leave beside a user's files.
_CLUTTER = re.compile(
    r"(^|/)(\.(?!\.?/)|~\$|__MACOSX/|@eaDir/|(eh)?thumbs\.db$|desktop\.ini$)", re.IGNORECASE
)
# These are zips too, with one of these entries.
_OFFICE_ENTRIES = frozenset({"[Content_Types].xml", "mimetype", "Index/Document.iwa"})
# A clip or an image may have a transcript or labels beside it.
_FILES_PER_SAMPLE = 3
_DEFAULT_LIMITS = SampleLimits()


def read_samples(path: Path, limits: SampleLimits = _DEFAULT_LIMITS) -> Samples:
    """A file, a zip, or a folder with its subfolders."""
    try:
        if path.is_dir():
            return _read(list(_folder(path, limits)), limits)
        with path.open("rb") as source:  # It may be a pipe, which has no size.
            return read_uploads([(path.name, source.read(limits.bytes + 1))], limits)
    except OSError as error:
        raise invalid(
            f"Cannot read the samples at {shown(str(error.filename or path))} ({error.strerror}). "
            "Give the path of a file or folder."
        ) from None


def read_uploads(files: Sequence[NamedFile], limits: SampleLimits = _DEFAULT_LIMITS) -> Samples:
    """One file of texts, images, clips, or one zip of these. Without a name, content decides."""
    check_bytes(sum(len(data) for _, data in files), limits)
    if len(files) > 1:
        files = [file for file in files if not _CLUTTER.search(_slashed(file[0]))]
    if len(files) == 1 and files[0][1].startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _read_zip(*files[0], limits)
    return _read(files, limits)


def _read(files: Sequence[NamedFile], limits: SampleLimits) -> Samples:
    files = _tidily_named(files)
    media = [file for file in files if media_kind(*file)]
    if media:
        return checked_media(media, limits)
    if len(files) == 1:
        return read_text_file(*files[0], limits)
    if not files:
        raise invalid("There are no files of samples. Give a file of texts, or images or audio.")
    raise invalid(
        f"None of these files is an image or audio: {listed([name for name, _ in files])}. "
        "For texts, give one file."
    )


def _folder(root: Path, limits: SampleLimits) -> Iterator[NamedFile]:
    paths: list[tuple[str, Path]] = []
    for folder, subfolders, names in os.walk(root, onerror=_raise, followlinks=True):
        # A link to a folder above would never end.
        above = {path.resolve() for path in (Path(folder), *Path(folder).parents)}
        subfolders[:] = [
            name
            for name in subfolders
            if not _CLUTTER.search(f"{name}/") and Path(folder, name).resolve() not in above
        ]
        for path in (Path(folder, name) for name in names if not _CLUTTER.search(name)):
            paths.append((path.relative_to(root).as_posix(), path))
        check_count(len(paths) // _FILES_PER_SAMPLE, limits)
    check_bytes(sum(path.stat().st_size for _, path in paths), limits)
    return ((name, path.read_bytes()) for name, path in paths if path.is_file())


def _raise(error: OSError) -> None:
    raise error


def _read_zip(name: str, data: bytes, limits: SampleLimits) -> Samples:
    label = shown(name or "upload")
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            names = set(archive.namelist())
            if names & _OFFICE_ENTRIES:
                raise invalid(f"{label} is a spreadsheet or a document. Save it as CSV or text.")
            entries = [
                entry
                for entry in archive.infolist()
                if not entry.is_dir() and not _CLUTTER.search(_slashed(entry.filename))
            ]
            check_count(len(entries) // _FILES_PER_SAMPLE, limits)
            _check_entries(label, entries, limits)
            # Given no size, zipfile inflates all that is there, and then cuts to the stated one.
            files = [(e.filename, archive.open(e).read(e.file_size + 1)) for e in entries]
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OSError):
        raise invalid(f"{label} is a damaged or incomplete zip. Make it again.") from None
    except NotImplementedError:
        raise invalid(f"{label} is a zip of an unusual kind. Make it with `zip -r`.") from None
    if MANIFEST not in names:
        return _read(files, limits)
    saved = load(io.BytesIO(data))
    return _read(saved.files, limits) if saved.files else from_request(saved.texts, limits)


def _check_entries(label: str, entries: Iterable[zipfile.ZipInfo], limits: SampleLimits) -> None:
    total = 0
    for entry in entries:
        if entry.flag_bits & 1:
            raise invalid(f"{label} has a password. Make a zip without one.")
        # zipfile cannot bound what the other methods unpack to.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise NotImplementedError
        total += entry.file_size
    check_bytes(total, limits)


def _tidily_named(files: Sequence[NamedFile]) -> list[NamedFile]:
    """So that a folder, its zip and an upload of its files are the same samples."""
    names = [unicodedata.normalize("NFC", _slashed(name)) for name, _ in files]
    shared = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071  (cut at a slash)
    return sorted(
        (name[shared:].encode(errors="replace").decode(), data)
        for name, (_, data) in zip(names, files, strict=True)
    )


def _slashed(name: str) -> str:
    return name.replace("\\", "/")
