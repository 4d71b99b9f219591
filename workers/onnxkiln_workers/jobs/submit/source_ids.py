"""Name the files that a request stands for: a Hub model's commit, or a hash. An adapter that
names its base stands for both, and its name joins theirs.

The name serves reuse alone. Where it cannot be had, or not in time, it is None and the job runs.
"""

import hashlib
import json
import logging
import os
import re
import stat
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hf

from onnxkiln_workers.contract.background import in_background
from onnxkiln_workers.contract.model_id import is_local, real_path, upload_hash
from onnxkiln_workers.contract.model_roots import is_confined
from onnxkiln_workers.contract.report import Base
from onnxkiln_workers.contract.request import OptimizeRequest

# GitHub waits 10 s for the answer to a webhook.
LOOKUP_SECONDS = 3.0
# Far more than a model has. It also ends a walk through links that form a loop.
_MAX_ENTRIES = 10_000
# File times move in ticks of up to 2 s, so a second write within one leaves no trace in them.
_SETTLED_NANOSECONDS = 2 * 10**9
_REMEMBERED_FOLDERS = 256
JOINED = "+"

log = logging.getLogger(__name__)


class FileState(NamedTuple):
    name: str
    size: int
    inode: int
    modified: int
    changed: int  # Unlike `modified`, no program can set it back.


Listing = tuple[FileState, ...]


def identify(requests: Sequence[OptimizeRequest]) -> list[str | None]:
    lookups = [in_background(_identify, request.model_id, request.revision) for request in requests]
    wait(lookups, LOOKUP_SECONDS)
    return [lookup.result() if lookup.done() else None for lookup in lookups]


def identify_bases(
    adapters: Sequence[tuple[OptimizeRequest, Base | None]], roots: Sequence[Path]
) -> list[str | None]:
    """What each base is now, which need not be what it was when its report was written."""
    lookups = [in_background(_identify_base, request, base, roots) for request, base in adapters]
    wait(lookups, LOOKUP_SECONDS)
    return [lookup.result() if lookup.done() else None for lookup in lookups]


def joined(adapter: str | None, base: str | None) -> str | None:
    return f"{adapter}{JOINED}{base}" if adapter and base else None


def without_base(source: str | None) -> str | None:
    """The model's own commit or hash, of one that may be `joined`."""
    return (source or "").partition(JOINED)[0] or None


def local_base(request: OptimizeRequest) -> str | None:
    """The folder that a local adapter names. A report gives only its last part."""
    config = Path(request.model_id, request.subfolder or "", "adapter_config.json")
    if is_local(request.model_id) and os.path.isfile(config):  # noqa: PTH113
        with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            named = str(json.loads(config.read_bytes())["base_model_name_or_path"]).strip()
            return str(real_path(named)) if is_local(named) else None
    return None


def list_folder(folder: str) -> Listing | None:
    """Its files, but for those in hidden folders such as `.git`. For a graph, its folder's."""
    folder = str(Path(folder).parent) if os.path.isfile(folder) else folder  # noqa: PTH113
    found, pending, entries = [], [Path(folder)], 0
    try:
        while pending:
            for path in pending.pop().iterdir():
                if (entries := entries + 1) > _MAX_ENTRIES:
                    return None
                about = path.stat()
                if stat.S_ISDIR(about.st_mode) and not path.name.startswith("."):
                    pending.append(path)
                elif stat.S_ISREG(about.st_mode):
                    name = str(path.relative_to(folder))
                    times = about.st_mtime_ns, about.st_ctime_ns
                    found.append(FileState(name, about.st_size, about.st_ino, *times))
    except OSError:
        return None
    return tuple(sorted(found))


def hash_folder(folder: str, listing: Listing | None) -> str | None:
    """The hash of the listed files' names and contents; None if they have changed since."""
    if listing is None or listing != list_folder(folder):
        return None
    newest = max((file.changed for file in listing), default=0)
    settled = time.time_ns() - newest >= _SETTLED_NANOSECONDS
    if os.path.isfile(folder):  # noqa: PTH113
        # Any file around a graph may be its external data. They may also be many other models,
        # too much to read, so their sizes and times stand for them.
        return hashlib.sha256(json.dumps(listing).encode()).hexdigest() if settled else None
    return _hashing(folder, listing).result() if settled else _hash(folder, listing)


def _identify_base(
    request: OptimizeRequest, base: Base | None, roots: Sequence[Path]
) -> str | None:
    if base is None:
        return None
    if base.commit:
        return _identify(base.model_id, base.revision)
    folder = local_base(request)
    return _identify(folder, None) if folder and is_confined(Path(folder), roots) else None


def _identify(model_id: str, revision: str | None) -> str | None:
    if is_local(model_id):
        return hash_folder(model_id, list_folder(model_id))
    if content := upload_hash(model_id):
        return content
    if revision and re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    try:
        api = hf.HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)
        return api.model_info(model_id, revision=revision, timeout=LOOKUP_SECONDS).sha or None
    except Exception as error:  # If it matters, the job will fail and say why.
        # Not the error's text: it can hold a proxy's password.
        log.info("No commit of %s (%s); it will run.", model_id, type(error).__name__)
        return None


@lru_cache(_REMEMBERED_FOLDERS)
def _hashing(folder: str, listing: Listing) -> Future[str | None]:
    """A large folder is read once, however many ask, and although the first did not wait."""
    return in_background(_hash, folder, listing)


def _hash(folder: str, listing: Listing) -> str | None:
    digests = {}
    try:
        for entry in listing:
            with Path(folder, entry.name).open("rb") as file:
                digests[entry.name] = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None
    if listing != list_folder(folder):
        return None
    return hashlib.sha256(json.dumps(digests).encode()).hexdigest()
