"""The files of a user's folder or zip, without the clutter."""

import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onnxkiln_workers.contract.samples import SampleLimits
from onnxkiln_workers.samples.refusals import check_bytes, check_count, invalid, shown
from onnxkiln_workers.samples.value import NamedFile

# A clip or an image may have a transcript or labels beside it.
FILES_PER_SAMPLE = 3
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OSError)
# These are zips too, with one of these entries.
_OFFICE_ENTRIES = frozenset({"[Content_Types].xml", "mimetype", "Index/Document.iwa"})
# What file managers, archivers and office programs leave beside a user's files.
_CLUTTER = re.compile(
    r"(^|/)(\.(?!\.?/)|~\$|__MACOSX/|@eaDir/|(eh)?thumbs\.db$|desktop\.ini$)", re.IGNORECASE
)


def is_clutter(name: str) -> bool:
    return bool(_CLUTTER.search(name.replace("\\", "/")))


def files_in(root: Path) -> Iterator[tuple[str, Path]]:
    """With their names from `root` on. Subfolders and links count."""
    seen = {root.resolve(), *root.resolve().parents}  # A link to one of these would never end.
    for folder, subfolders, names in os.walk(root, onerror=_raise, followlinks=True):
        real = {Path(folder, name).resolve(): name for name in sorted(subfolders)}
        subfolders[:] = [n for path, n in real.items() if not (path in seen or is_clutter(f"{n}/"))]
        seen.update(real)
        for path in (Path(folder, name) for name in names if not is_clutter(name)):
            if path.is_file() or not path.exists():  # A broken link is reported when it is read.
                yield path.relative_to(root).as_posix(), path


def unzipped(name: str, data: bytes, limits: SampleLimits) -> list[NamedFile]:
    label = shown(name or "upload")
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if _OFFICE_ENTRIES.intersection(archive.namelist()):
                raise invalid(f"{label} is a spreadsheet or a document. Save it as CSV or text.")
            entries = [e for e in archive.infolist() if not (e.is_dir() or is_clutter(e.filename))]
            check_count(len(entries) // FILES_PER_SAMPLE, limits)
            if any(entry.flag_bits & 1 for entry in entries):
                raise invalid(f"{label} has a password. Make a zip without one.")
            # zipfile cannot bound what the other methods unpack to.
            if {e.compress_type for e in entries} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
                raise NotImplementedError
            check_bytes(sum(entry.file_size for entry in entries), limits)
            # Given no size, zipfile inflates all that is there, and then cuts to the stated one.
            return [(e.filename, archive.open(e).read(e.file_size + 1)) for e in entries]
    except ZIP_ERRORS:
        raise invalid(f"{label} is a damaged or incomplete zip. Make it again.") from None
    except NotImplementedError:
        raise invalid(f"{label} is a zip of an unusual kind. Make it with `zip -r`.") from None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise invalid(
            f"Cannot read the samples at {shown(str(error.filename or path))} ({error.strerror}). "
            "Give the path of a file or folder."
        ) from None


def _raise(error: OSError) -> None:
    raise error
