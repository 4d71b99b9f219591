"""Open a request's repository. On the Hub: pin its revision, and download its files."""

import os
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import disable_progress_bars

from onnxkiln_workers.contract.background import in_background
from onnxkiln_workers.contract.cache_ledger import Ledger
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.progress import Download, Emit
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.bundle.orders import HubEntry, Pins
from onnxkiln_workers.exporters.checkpoint.base_model import BaseFinder
from onnxkiln_workers.exporters.checkpoint.hub_faults import HubCalls, unreachable
from onnxkiln_workers.exporters.checkpoint.repository import (
    Repository,
    SizeLimit,
    local_repository,
    stays_inside,
)

# A Hub that has not described a model by then counts as unreachable.
_ANSWER_SECONDS = 30
_PROGRESS_SECONDS = 1.0
# Files worth one more request, to watch them arrive. A graph's external data may have any name.
_WEIGHTS = (".safetensors", ".bin", ".onnx")
_LARGE_BYTES = 20 * 10**6


def open_repository(
    request: OptimizeRequest,
    emit: Emit,
    pins: Pins | None = None,
    base_roots: tuple[Path, ...] | None = None,
) -> Repository:
    """A local adapter's base may lie under `base_roots`, or anywhere if that is None."""
    pins = pins or Pins()
    if not Path(request.model_id).is_absolute():
        repository = hub_repository(request.model_id, request.revision, emit, pins.model)
        base_roots = ()
    elif request.revision:
        raise KilnError(
            ErrorCode.REVISION_NOT_FOUND, "A local folder has no revisions. Leave the revision out."
        )
    else:
        repository = local_repository(Path(request.model_id))
    return replace(repository, bases=BaseFinder(hub_repository, emit, base_roots, pins.base))


def hub_repository(
    model_id: str, revision: str | None, emit: Emit, entry: HubEntry | None = None
) -> Repository:
    disable_progress_bars()
    if hf.constants.HF_HUB_OFFLINE and entry is None:
        return _from_the_cache(model_id, revision)
    api = hf.HfApi(
        endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None, token=hf.get_token()
    )
    calls = HubCalls(model_id, revision, bool(api.token), emit)
    entry = entry or _look_up(api, calls)
    folder = repo_folder_name(repo_id=model_id, repo_type="model")
    ledger = Ledger(Path(hf.constants.HF_HUB_CACHE, folder))
    ledger.hold(entry.commit)
    _remember(ledger, revision or "main", entry.commit)
    files = _Files(api, replace(calls, revision=entry.commit), entry, ledger)
    return Repository(
        name=model_id,
        listing=lambda prefix: [file for file in entry.sizes if file.startswith(prefix)],
        locate=files.download,
        limit=SizeLimit(model_id, files.size),
        commit=entry.commit,
        pipeline_tag=entry.pipeline_tag,
        license=entry.license,
        hub_entry=entry,
    )


def _look_up(api: hf.HfApi, calls: HubCalls) -> HubEntry:
    info = calls.ask(
        lambda: api.model_info(
            calls.model_id, revision=calls.revision, files_metadata=True, timeout=_ANSWER_SECONDS
        )
    )
    if not (info.sha and info.sha.isalnum()):  # It becomes a folder's name.
        raise unreachable(calls.model_id, "its answer names no commit")
    sizes = {sibling.rfilename: sibling.size for sibling in info.siblings or ()}
    licenses = [t.removeprefix("license:") for t in info.tags or () if t.startswith("license:")]
    return HubEntry(info.sha, sizes, info.pipeline_tag, ", ".join(licenses) or None)


@dataclass(frozen=True)
class _Files:
    api: hf.HfApi
    calls: HubCalls
    entry: HubEntry
    ledger: Ledger

    def size(self, file: str) -> int:
        if (stated := self.entry.sizes[file]) is not None:
            return stated
        cached = self._cached(file)
        return cached.stat().st_size if cached else self._describe(file).size or 0

    def download(self, file: str) -> Path:
        if cached := self._cached(file):
            return cached
        call = partial(
            self.api.hf_hub_download, self.calls.model_id, file, revision=self.entry.commit
        )
        large = file.endswith(_WEIGHTS) or self.size(file) > _LARGE_BYTES
        with self.ledger.adding(self.entry.commit, file):
            path = Path(self._watch(file, call) if large else self.calls.fetch(call))
        size = path.stat().st_size
        self.calls.emit(Download(file=file, done_bytes=size, total_bytes=size))
        return path

    def _cached(self, file: str) -> Path | None:
        found = hf.try_to_load_from_cache(self.calls.model_id, file, revision=self.entry.commit)
        return Path(found) if isinstance(found, str) else None

    def _describe(self, file: str) -> hf.HfFileMetadata:
        model_id, endpoint = self.calls.model_id, self.api.endpoint
        url = hf.hf_hub_url(model_id, file, revision=self.entry.commit, endpoint=endpoint)
        return self.calls.fetch(
            lambda: hf.get_hf_file_metadata(url, token=self.api.token, timeout=_ANSWER_SECONDS)
        )

    def _watch(self, file: str, download: Callable[[], str]) -> str:
        """The client has no progress callback, so watch its partial file grow."""
        about, emit = self._describe(file), self.calls.emit
        unfinished = self.ledger.folder / "blobs" / f"{about.etag}.incomplete"
        self.ledger.expect(unfinished)

        def arrived() -> int:
            with suppress(FileNotFoundError):
                return unfinished.stat().st_size
            return 0

        emit(Download(file=file, done_bytes=0, total_bytes=about.size))
        result, reported = in_background(self.calls.fetch, download, arrived), 0
        while wait([result], _PROGRESS_SECONDS).not_done:
            if (done := arrived()) > reported:
                emit(Download(file=file, done_bytes=done, total_bytes=about.size))
                reported = done
        return result.result()


def _remember(ledger: Ledger, revision: str, commit: str) -> None:
    """Offline, the client finds a branch by this file; it writes none when asked for a commit."""
    if revision != commit and stays_inside(revision):
        reference = ledger.folder / "refs" / revision
        with suppress(OSError):  # The cache may be read-only.
            before = reference.read_text() if reference.exists() else ""
            if before != commit:
                ledger.note_reference(reference, before)
                reference.parent.mkdir(parents=True, exist_ok=True)
                reference.write_text(commit)


def _from_the_cache(model_id: str, revision: str | None) -> Repository:
    try:
        folder = Path(hf.snapshot_download(model_id, revision=revision, local_files_only=True))
    except errors.LocalEntryNotFoundError as error:
        raise KilnError(
            ErrorCode.HUB_UNREACHABLE,
            f"HF_HUB_OFFLINE is set, and {model_id} is not in this machine's cache. Unset it, or "
            "name a local folder.",
        ) from error
    return replace(local_repository(folder, model_id), commit=folder.name)
