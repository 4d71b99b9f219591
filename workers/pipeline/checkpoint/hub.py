"""A model on the Hugging Face Hub: pin its revision, download files, and explain refusals."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub as hf
import requests
from huggingface_hub import errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import disable_progress_bars

from workers.contract.errors import ErrorCode, KilnError
from workers.contract.progress import Download, Emit
from workers.pipeline.checkpoint.repository import Repository, local_repository, stays_inside

# A Hub that has not described a model by then counts as unreachable.
_ANSWER_SECONDS = 30
_PROGRESS_SECONDS = 1.0
# Files worth one more request, to learn their size and watch them arrive.
_LARGE = (".safetensors", ".bin")


def hub_repository(model_id: str, revision: str | None, emit: Emit) -> Repository:
    disable_progress_bars()
    if hf.constants.HF_HUB_OFFLINE:
        return _from_the_cache(model_id, revision)
    api = hf.HfApi(
        endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None, token=hf.get_token()
    )
    with _explained(api, model_id, revision):
        info = api.model_info(model_id, revision=revision, timeout=_ANSWER_SECONDS)
    if not info.sha:
        raise _unreachable(model_id, "its answer names no commit")
    _remember(model_id, revision or "main", info.sha)
    licenses = [t.removeprefix("license:") for t in info.tags or () if t.startswith("license:")]
    return Repository(
        name=model_id,
        files=frozenset(sibling.rfilename for sibling in info.siblings or ()),
        locate=_Downloader(api, model_id, info.sha, emit),
        commit=info.sha,
        pipeline_tag=info.pipeline_tag,
        license=", ".join(licenses) or None,
    )


@dataclass(frozen=True)
class _Downloader:
    api: hf.HfApi
    model_id: str
    commit: str
    emit: Emit

    def __call__(self, file: str) -> Path:
        cached = hf.try_to_load_from_cache(self.model_id, file, revision=self.commit)
        if isinstance(cached, str):
            return Path(cached)

        def download() -> str:
            return self.api.hf_hub_download(self.model_id, file, revision=self.commit)

        with _explained(self.api, self.model_id, self.commit):
            path = Path(self._watch(file, download) if file.endswith(_LARGE) else download())
        size = path.stat().st_size
        self.emit(Download(file=file, done_bytes=size, total_bytes=size))
        return path

    def _watch(self, file: str, download: Callable[[], str]) -> str:
        """The client has no progress callback, so watch its partial file grow."""
        url = hf.hf_hub_url(self.model_id, file, revision=self.commit, endpoint=self.api.endpoint)
        about = hf.get_hf_file_metadata(url, token=self.api.token, timeout=_ANSWER_SECONDS)
        partial = _cache_folder(self.model_id) / "blobs" / f"{about.etag}.incomplete"
        self.emit(Download(file=file, done_bytes=0, total_bytes=about.size))
        result, reported = _in_background(download), 0
        while wait([result], _PROGRESS_SECONDS).not_done:
            with suppress(FileNotFoundError):
                if (done := partial.stat().st_size) > reported:
                    self.emit(Download(file=file, done_bytes=done, total_bytes=about.size))
                    reported = done
        return result.result()


def _in_background(work: Callable[[], str]) -> Future[str]:
    """On a daemon thread: an executor's would keep an interrupted process alive."""
    result: Future[str] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result


def _cache_folder(model_id: str) -> Path:
    return Path(hf.constants.HF_HUB_CACHE, repo_folder_name(repo_id=model_id, repo_type="model"))


def _remember(model_id: str, revision: str, commit: str) -> None:
    """Offline, the client finds a branch by this file; it writes none when asked for a commit."""
    if revision != commit and stays_inside(revision):
        reference = _cache_folder(model_id) / "refs" / revision
        with suppress(OSError):  # The cache may be read-only.
            if not reference.exists() or reference.read_text() != commit:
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


@contextmanager
def _explained(api: hf.HfApi, model_id: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except (requests.RequestException, errors.FileMetadataError) as error:
        # A failed download is reported as a miss in the cache, with the real failure as its cause.
        wrapped = isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__
        raise _explain(wrapped or error, model_id, revision, bool(api.token)) from error
    except OSError as error:
        if error.errno is not None:  # This machine's fault, such as a full disk.
            raise
        raise _unreachable(model_id, "a download was cut short") from error


def _explain(error: BaseException, model: str, revision: str | None, token: bool) -> KilnError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    account = (
        "the account behind HF_TOKEN" if token else "an account, and set HF_TOKEN to its token"
    )
    if isinstance(error, errors.GatedRepoError):
        return KilnError(
            ErrorCode.MODEL_GATED,
            f"{model} is gated. Accept its terms on its Hub page with {account}.",
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return KilnError(
            ErrorCode.REVISION_NOT_FOUND,
            f"{model} has no revision {revision!r}. Name one of its branches, tags or commits, "
            "or leave the revision out.",
        )
    if status in (401, 403) and token:
        return KilnError(
            ErrorCode.MODEL_PRIVATE,
            f"The Hub refused HF_TOKEN for {model}. Check the id, and that the token is valid "
            "and may read this repository.",
        )
    if status == 401:
        return KilnError(
            ErrorCode.MODEL_PRIVATE,
            f"{model} is private or does not exist; without a token the Hub does not say which. "
            "Check the id, and for a private model set HF_TOKEN to a token that may read it.",
        )
    if status in (403, 404, 410) or isinstance(error, errors.DisabledRepoError):
        return KilnError(
            ErrorCode.MODEL_NOT_FOUND,
            f"The Hub does not serve {model} (it answered {status}). Check the id; if the model "
            "is private, set HF_TOKEN to a token that may read it.",
        )
    # The exception's own text is left out: it can hold a signed URL or a proxy's password.
    return _unreachable(model, f"it answered {status}" if status else type(error).__name__)


def _unreachable(model: str, cause: str) -> KilnError:
    return KilnError(
        ErrorCode.HUB_UNREACHABLE,
        f"Could not get {model} from the Hub ({cause}). Check the network, the proxy and "
        "HF_ENDPOINT and try again, or set HF_HUB_OFFLINE=1 to use a model downloaded earlier.",
    )
