"""Which files of a model in the Hub's cache onnxkiln put there, and whether a job uses them.

The pipeline writes this, and the workers' housekeeping reads it. It lies in the model's own folder,
so it serves every process that shares the cache, and goes when a user deletes that folder. What it
does not list is the user's; so a note that cannot be written is only left out.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

NOTES = ".onnxkiln"


class Entry(BaseModel):
    path: str  # Relative to the model's folder.
    # Tells our file from one that a user has since put in its place. None if it keeps changing.
    mtime_ns: int | None = None
    # For a file under refs/: the commit that it named before, or "".
    before: str | None = None


@dataclass(frozen=True)
class Ledger:
    folder: Path  # Such as hub/models--facebook--bart-base.

    @property
    def file(self) -> Path:
        return self.folder / NOTES / "files.jsonl"

    def mark_of(self, commit: str) -> Path:
        """An empty file whose time is the commit's last use."""
        return self.folder / NOTES / f"{commit}.used"

    def hold(self, commit: str) -> None:
        """Keep the model from being removed for as long as this process lives."""
        with suppress(OSError):
            fcntl.flock(self._open_lock(os.O_RDONLY), fcntl.LOCK_SH)
            os.utime(self.mark_of(commit))

    @contextmanager
    def if_unused(self) -> Iterator[bool]:
        """Whether no process holds the model. If so, none can until the block ends."""
        descriptor = self._open_lock(os.O_RDWR)  # NFS gives an exclusive lock only to a writer.
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                yield False
            else:
                yield True
        finally:
            os.close(descriptor)

    @contextmanager
    def adding(self, commit: str, file: str) -> Iterator[None]:
        """Around a download. Its content may be a blob that the user had, under another commit."""
        had = set(self.folder.glob("blobs/*"))
        with suppress(OSError):
            self.file.parent.mkdir(parents=True, exist_ok=True)
            self.mark_of(commit).touch()
        yield
        link = self.folder / "snapshots" / commit / file
        blob = self.folder / "blobs" / link.resolve().name
        for path in [link] if blob in had else [link, blob]:
            with suppress(OSError):  # Where links do not work, there is no blob.
                self._add(path, mtime_ns=path.lstat().st_mtime_ns)

    def expect(self, unfinished: Path) -> None:
        """Before a download, as a killed job leaves this file behind."""
        with suppress(OSError):
            if not unfinished.exists():
                self._add(unfinished)

    def note_reference(self, reference: Path, before: str) -> None:
        self._add(reference, before=before)

    def entries(self) -> list[Entry]:
        """Those whose file is still the one that was noted, oldest first."""
        found = []
        for line in self.file.read_bytes().splitlines():
            with suppress(ValidationError, OSError):  # A line cut by a full disk; a file gone.
                entry = Entry.model_validate_json(line)
                path = self.folder / entry.path
                inside = path.parent.resolve().is_relative_to(self.folder.resolve())
                if entry.mtime_ns in (None, path.lstat().st_mtime_ns) and inside:
                    found.append(entry)
        return found

    def rewrite(self, entries: list[Entry]) -> None:
        draft = self.file.with_suffix(".new")
        draft.write_text("".join(f"{entry.model_dump_json()}\n" for entry in entries))
        draft.replace(self.file)

    def _add(self, path: Path, mtime_ns: int | None = None, before: str | None = None) -> None:
        entry = Entry(path=str(path.relative_to(self.folder)), mtime_ns=mtime_ns, before=before)
        self.file.parent.mkdir(parents=True, exist_ok=True)
        with self.file.open("a") as file:
            file.write(f"{entry.model_dump_json()}\n")

    def _open_lock(self, mode: int) -> int:
        # Beside the Hub client's own locks: it must outlive the model's folder.
        lock = self.folder.parent / ".locks" / self.folder.name / "onnxkiln.lock"
        lock.parent.mkdir(parents=True, exist_ok=True)
        return os.open(lock, mode | os.O_CREAT, 0o666)


def hold_if_cached(folder: Path) -> None:
    """A folder that is named as a local model may be a snapshot in the cache."""
    snapshot = folder.resolve()
    ledger = Ledger(snapshot.parent.parent)
    if snapshot.parent.name == "snapshots" and os.path.exists(ledger.file):  # noqa: PTH110
        ledger.hold(snapshot.name)
