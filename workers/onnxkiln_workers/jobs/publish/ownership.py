"""Which files of a repository are ours, and so what a push may write and delete.

Each push commits a record of the files that it wrote, with their hashes. A file is ours for as
long as it is what the record says. The artifact's report would not do as that record: it also
lists files that the repository had before.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

from pydantic import BaseModel

from onnxkiln_workers.jobs.publish.faults import PushFailed

RECORD = ".onnxkiln.json"
_CARD, _SPARE_CARD = "README.md", "README.onnxkiln.md"
_MAX_NAMED = 5


class Hashes(BaseModel, frozen=True):
    """The Hub names a large file by the first, and any other by the second."""

    sha256: str
    git_blob: str

    def match(self, found: str | None) -> bool:
        return found in (self.sha256, self.git_blob)


class Record(BaseModel):
    schema_version: Literal[1] = 1
    source: str
    source_commit: str | None
    # Where the artifact lies: "" for the top.
    folder: str
    # The commit that the push followed. A later commit has the record too, but another parent.
    parent: str
    files: dict[str, Hashes]


@dataclass(frozen=True)
class Plan:
    write: dict[str, str]  # For a path in the repository, the artifact's file.
    delete: list[str]
    ours: dict[str, Hashes]  # Afterwards.
    notes: list[str]


def foreign_files(present: Mapping[str, str], record: Record | None) -> set[str]:
    """`present` has the hash of each file in the repository."""
    written = record.files if record else {}
    ours = {path for path, hashes in written.items() if hashes.match(present.get(path))}
    return present.keys() - ours - ({RECORD} if record else set())


def plan_push(
    artifact: Mapping[str, Hashes], folder: str, present: Mapping[str, str], record: Record | None
) -> Plan:
    """Raises if a file that is not ours is in the way: half an artifact would be a wrong one."""
    foreign, notes = foreign_files(present, record), []
    wanted = {within(folder, name): name for name in artifact}

    def differs(path: str) -> bool:
        return not artifact[wanted[path]].match(present.get(path))

    card, spare = within(folder, _CARD), within(folder, _SPARE_CARD)
    if card in foreign and card in wanted and differs(card):
        wanted[spare] = wanted.pop(card)
        notes.append(
            f"{card} was written or edited by someone else, so it stays, and the card is in "
            f"{spare}. Delete {card} to have the next push write the card there."
        )

    write = {path: name for path, name in wanted.items() if differs(path)}
    needed = {*write, RECORD}
    refuse_clashes({one for one in foreign if any(_clash(one, path) for path in needed)}, record)
    earlier = record.files.keys() & present.keys() if record else set()
    stale = earlier - wanted.keys()
    if edited := (stale & foreign) - {card}:
        notes.append(
            f"No longer part of the artifact, and kept since someone has edited it: {_few(edited)}."
        )
    return Plan(
        write=write,
        delete=sorted(stale - foreign),
        # A file that was there already, with the same content, does not become ours.
        ours={path: artifact[name] for path, name in wanted.items() if path not in foreign},
        notes=notes,
    )


def refuse_clashes(paths: set[str], record: Record | None) -> None:
    if paths:
        edited = record is not None and paths <= record.files.keys()
        whose = "someone has edited since onnxkiln pushed" if edited else "onnxkiln did not push"
        raise PushFailed(
            f"The artifact would replace what {whose}: {_few(paths)}. Move or delete that on the "
            "Hub, or publish to another repository.",
            "never",
        )


def within(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def _clash(one: str, other: str) -> bool:
    """Also a file that has the name of the other's folder."""
    return PurePosixPath(one).is_relative_to(other) or PurePosixPath(other).is_relative_to(one)


def _few(paths: set[str]) -> str:
    named, more = sorted(paths)[:_MAX_NAMED], len(paths) - _MAX_NAMED
    return ", ".join(named) + (f" and {more:,} more" if more > 0 else "")
