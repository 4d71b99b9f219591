"""From a path or an upload to samples: unpack, drop the clutter, and choose the reader."""

import io
import os
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

from onnxkiln_workers.contract.samples import SampleLimits
from onnxkiln_workers.samples.folders import files_in, is_clutter, reading
from onnxkiln_workers.samples.media import checked_media, media_kind
from onnxkiln_workers.samples.refusals import check_bytes, check_count, invalid, listed, shown
from onnxkiln_workers.samples.text_files import read_text_file
from onnxkiln_workers.samples.value import NamedFile, Samples

# These are zips too, with one of these entries.
_OFFICE_ENTRIES = frozenset({"[Content_Types].xml", "mimetype", "Index/Document.iwa"})
# A clip or an image may have a transcript or labels beside it.
_FILES_PER_SAMPLE = 3
_DEFAULT_LIMITS = SampleLimits()


def read_samples(path: Path, limits: SampleLimits = _DEFAULT_LIMITS) -> Samples:
    """A file, a zip, or a folder with its subfolders."""
    with reading(path):
        if not path.is_dir():
            with path.open("rb") as source:  # It may be a pipe, which has no size.
                return read_uploads([(path.name, source.read(limits.bytes + 1))], limits)
        paths = dict(islice(files_in(path), _FILES_PER_SAMPLE * (limits.count + 1)))
        check_count(len(paths) // _FILES_PER_SAMPLE, limits)
        check_bytes(sum(file.stat().st_size for file in paths.values()), limits)
        return _read([(name, file.read_bytes()) for name, file in paths.items()], limits)


def read_uploads(files: Sequence[NamedFile], limits: SampleLimits = _DEFAULT_LIMITS) -> Samples:
    """One file of texts, images, clips, or one zip of these. Without a name, content decides."""
    check_bytes(sum(len(data) for _, data in files), limits)
    if len(files) > 1:
        files = [file for file in files if not is_clutter(_slashed(file[0]))]
    if len(files) == 1 and files[0][1].startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _read_zip(*files[0], limits)
    if len(files) > 1 and (zips := [name for name, _ in files if name.lower().endswith(".zip")]):
        raise invalid(f"{shown(zips[0])} is a zip among other files. Put them all in one zip.")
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


def _read_zip(name: str, data: bytes, limits: SampleLimits) -> Samples:
    label = shown(name or "upload")
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if _OFFICE_ENTRIES.intersection(archive.namelist()):
                raise invalid(f"{label} is a spreadsheet or a document. Save it as CSV or text.")
            entries = [
                entry
                for entry in archive.infolist()
                if not entry.is_dir() and not is_clutter(_slashed(entry.filename))
            ]
            check_count(len(entries) // _FILES_PER_SAMPLE, limits)
            _check_entries(label, entries, limits)
            # Given no size, zipfile inflates all that is there, and then cuts to the stated one.
            files = [(e.filename, archive.open(e).read(e.file_size + 1)) for e in entries]
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OSError):
        raise invalid(f"{label} is a damaged or incomplete zip. Make it again.") from None
    except NotImplementedError:
        raise invalid(f"{label} is a zip of an unusual kind. Make it with `zip -r`.") from None
    return _read(files, limits)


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
