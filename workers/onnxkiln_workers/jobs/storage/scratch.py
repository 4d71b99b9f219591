"""Folders that belong to a living process.

The owner holds a lock on the folder. The kernel drops it however the owner ends, so any other
process on the machine can tell at once that a folder was abandoned.
"""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# The data folder may be one that the user keeps other things in; only these names are ours.
SCRATCH_PREFIX = "onnxkiln-job-"
WORKER_PREFIX = "onnxkiln-worker-"


@contextmanager
def claimed_folder(folder: Path) -> Iterator[Path]:
    """Create the folder, own it for the block, and remove it with all that it holds."""
    while True:
        folder.mkdir(exist_ok=True)
        try:
            descriptor = os.open(folder, os.O_RDONLY)
        except FileNotFoundError:
            continue
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError:  # No locks on this file system: then nobody can take it for abandoned.
            break
        if folder.exists():  # A sweep may have taken it in the instant before the lock.
            break
        os.close(descriptor)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)


def sweep(parent: Path, pattern: str = "*") -> list[str]:
    """Remove the folders that have lost their owner, and return their names."""
    removed = []
    for folder in parent.glob(pattern):
        try:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError:
            continue
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            continue
        else:
            shutil.rmtree(folder, ignore_errors=True)
            removed.append(folder.name)
        finally:
            os.close(descriptor)
    return removed
