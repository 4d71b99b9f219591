"""Remove the downloads that jobs left in the Hub's cache: the old, then the least recently used."""

import logging
import math
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from onnxkiln_workers.contract.cache_ledger import NOTES, Ledger
from onnxkiln_workers.contract.settings import Settings

_SECONDS_PER_DAY = 86_400

log = logging.getLogger(__name__)


def prune_model_cache(settings: Settings) -> None:
    """A commit at a time. Several workers may do this to one cache at once."""
    days, room = settings.model_cache_retention_days, settings.model_cache_retention_bytes
    if days is None and room is None:
        return
    expired = time.time() - (days or math.inf) * _SECONDS_PER_DAY
    sizes, commits = {}, []
    for notes in Path(constants.HF_HUB_CACHE).glob(f"models--*/{NOTES}"):
        ledger = Ledger(notes.parent)
        sizes[ledger] = _size(ledger)
        with suppress(OSError):
            commits += [(mark.stat().st_mtime, ledger, mark.stem) for mark in notes.glob("*.used")]
    for used, ledger, commit in sorted(commits, key=lambda found: found[0]):
        if used > expired and sum(sizes.values()) <= (room or math.inf):
            return
        try:
            # The mark again: a job may have come and gone since.
            with ledger.if_unused() as unused:
                if unused and ledger.mark_of(commit).stat().st_mtime == used:
                    _remove(ledger, commit)
                    log.info("Removed our files of %s at %s.", ledger.folder, commit)
        except FileNotFoundError:
            pass  # Another worker was first.
        except OSError as error:
            log.warning("Could not tidy %s: %s", ledger.folder, error)
        sizes[ledger] = _size(ledger)


def _size(ledger: Ledger) -> int:
    """Of our files alone."""
    with suppress(OSError):
        paths = {ledger.folder / entry.path for entry in ledger.entries()}
        return sum(path.lstat().st_size for path in paths if not path.is_symlink())
    return 0


def _remove(ledger: Ledger, commit: str) -> None:
    folder, entries = ledger.folder, ledger.entries()
    ours = {folder / entry.path for entry in entries}
    snapshots = folder / "snapshots"
    for path in ours:
        if path.is_relative_to(snapshots / commit):
            path.unlink()
    _remove_empty_folders(snapshots / commit)

    # Commits share blobs, also with those that the user downloaded.
    linked = {path.resolve().name for path in snapshots.rglob("*") if path.is_symlink()}
    for path in ours:
        if path.parent == folder / "blobs" and path.name not in linked:
            path.unlink()

    # A branch that we moved goes back to the last of its commits that is still here.
    for entry in reversed(entries):
        reference = folder / entry.path
        if entry.before and _dangles(reference, snapshots) and (snapshots / entry.before).exists():
            reference.write_text(entry.before)
    for path in ours:
        if path.is_relative_to(folder / "refs") and _dangles(path, snapshots):
            path.unlink()

    ledger.rewrite(ledger.entries())
    ledger.mark_of(commit).unlink()
    if not any(ledger.file.parent.glob("*.used")):
        shutil.rmtree(ledger.file.parent)
        _remove_empty_folders(folder)


def _dangles(reference: Path, snapshots: Path) -> bool:
    return not (snapshots / reference.read_text()).exists()


def _remove_empty_folders(top: Path) -> None:
    for folder, _, _ in os.walk(top, topdown=False):
        with suppress(OSError):
            Path(folder).rmdir()
