"""The files of a user's folder, without the clutter."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onnxkiln_workers.samples.refusals import invalid, shown

# What file managers, archivers and office programs leave beside a user's files.
_CLUTTER = re.compile(
    r"(^|/)(\.(?!\.?/)|~\$|__MACOSX/|@eaDir/|(eh)?thumbs\.db$|desktop\.ini$)", re.IGNORECASE
)


def is_clutter(name: str) -> bool:
    return bool(_CLUTTER.search(name))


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
