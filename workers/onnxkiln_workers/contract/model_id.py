"""Read what people paste for a model: a Hub id or URL, an absolute path, or an upload's id."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.urls import hide_credentials

# The Hub's own rule for an owner or a name: 96 characters, no "-" or "." at either end.
_NAME = r"\w(?:[\w.-]{0,94}\w)?"
_HUB_ID = re.compile(rf"{_NAME}(?:/{_NAME})?", re.ASCII)
_HUB_URL = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/", re.IGNORECASE)
_NOT_MODELS = ("datasets", "spaces", "collections", "papers", "docs", "blog")
_FILE_PAGES = ("blob", "resolve", "raw", "blame")
_REVISION_PAGES = ("tree", "commit", "commits")
# What git forbids in the name of a ref, and what would change the meaning of a Hub URL.
_BAD_IN_REVISION = re.compile(r"[\s~^:?*\[\\]|\.\.|//|@\{|^[/.-]|[/.]$")
# What follows one of these in a URL is a folder: git has no branch main/x beside main.
_WHOLE_REVISION = re.compile(r"main|master|[0-9a-f]{40}|.+/.+")
# These files stand for their folder; any other, for the repository.
_OF_CHECKPOINTS = ("config.json", ".safetensors", "pytorch_model.bin")
MAX_REVISION_LENGTH = 255
MAX_PATH_LENGTH = 4096
UPLOAD_PREFIX = "upload:"
# The name comes last, where a Hub id and a path have theirs.
_UPLOAD_ID = re.compile(rf"{UPLOAD_PREFIX}([0-9a-f]{{64}})/[\w+-][\w.+-]*")


@dataclass(frozen=True)
class ModelReference:
    model_id: str
    revision: str | None = None
    subfolder: str | None = None


def is_local(model_id: str) -> bool:
    return model_id.startswith("/")


def real_path(path: Path | str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111  (never raises)


def beside_link(file: Path | str) -> Path:
    """A link keeps its own name and folder: external data lies beside the link in a Hub cache."""
    return real_path(Path(file).parent) / Path(file).name


def upload_hash(model_id: str) -> str | None:
    """None unless it is the id of an uploaded model."""
    return found[1] if (found := _UPLOAD_ID.fullmatch(model_id)) else None


def model_name(model_id: str) -> str:
    """As a report gives it: a Hub id in full, a path or an upload by its last part."""
    named = is_local(model_id) or upload_hash(model_id)
    return PurePosixPath(model_id).name if named else model_id


def upload_name(name: str) -> str:
    """A file's or a folder's name, as the end of an upload's id."""
    return re.sub(r"[^\w.+-]+", "-", name).lstrip(".") or "model"


def is_graph(path: str) -> bool:
    return path.lower().endswith(".onnx")


def parse_inner_path(text: str) -> str | None:
    """A path within a repository, a folder or an upload; None for its top."""
    path = PurePosixPath(text.strip())
    # Hidden folders too: they are no part of a folder's hash or of an upload.
    leaves = path.is_absolute() or any(part.startswith(".") for part in path.parts)
    if leaves or "\\" in text or not text.strip().isprintable():
        raise ValueError(
            "Give a relative path inside the model's repository or folder, with '/' between its "
            "parts, none of which starts with a dot."
        )
    return str(path) if path.parts else None


def parse_model_id(text: str) -> ModelReference:
    text = text.strip()
    if len(text) > MAX_PATH_LENGTH or not text.isprintable():
        raise _malformed(text)
    if is_local(text) or upload_hash(text):
        return ModelReference(text)
    path = _path_on_hub(text)
    reference = ModelReference(text.removesuffix("/")) if path is None else _from_url(path, text)
    name = reference.model_id
    if not _HUB_ID.fullmatch(name) or "--" in name or ".." in name or name.endswith(".git"):
        raise _malformed(text)
    return reference


def parse_repository(text: str) -> str:
    """OWNER/NAME on the Hub, from that or from its URL."""
    with suppress(KilnError):
        found = parse_model_id(text)
        is_whole = not (found.revision or found.subfolder)
        if is_whole and "/" in found.model_id and _HUB_ID.fullmatch(found.model_id):
            return found.model_id
    raise ValueError(f"{_quoted(text)} is not a repository on the Hub. Write it as OWNER/NAME.")


def parse_revision(text: str) -> str:
    revision = text.strip()
    fits = 0 < len(revision) <= MAX_REVISION_LENGTH and revision.isprintable()
    if not fits or _BAD_IN_REVISION.search(revision):
        raise KilnError(
            ErrorCode.INVALID_VALUE,
            f"{text[:80]!r} is not a revision. Give a branch, a tag or a commit hash, "
            "or leave it out for the default branch.",
        )
    return revision


def _path_on_hub(text: str) -> str | None:
    if match := _HUB_URL.match(text):
        return text[match.end() :]
    endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/")
    if endpoint and text.startswith(endpoint + "/"):
        return text[len(endpoint) + 1 :]
    return None


def _from_url(path: str, url: str) -> ModelReference:
    parts = [unquote(part) for part in re.split(r"[?#]", path)[0].split("/") if part]
    if not parts or parts[0] in _NOT_MODELS:
        raise KilnError(
            ErrorCode.INVALID_MODEL_ID,
            f"{_quoted(url)} is not a model's page. Give the URL of a model, or its id, "
            "such as 'facebook/bart-base'.",
        )
    # Old models have no owner: /gpt2/tree/main.
    pages = _REVISION_PAGES + _FILE_PAGES
    ownerless = len(parts) > 2 and parts[1] in pages and parts[2] not in pages
    length = 1 if ownerless else 2
    model_id = "/".join(parts[:length]).removesuffix(".git")
    page, *rest = parts[length:] or [""]
    if not page or (page in _REVISION_PAGES and not rest):
        return ModelReference(model_id)
    if page not in pages or not rest:
        raise _malformed(url)
    if page in _FILE_PAGES:
        if _WHOLE_REVISION.fullmatch(rest[0]) and rest[-1].endswith(_OF_CHECKPOINTS):
            rest = rest[:-1]
        else:
            rest = rest[:3] if rest[0] == "refs" else rest[:1]
    if _WHOLE_REVISION.fullmatch(rest[0]):
        return ModelReference(model_id, parse_revision(rest[0]), "/".join(rest[1:]) or None)
    # Any other branch may hold slashes. If the tail is a subfolder, the Hub refuses the
    # revision, which is better than optimizing the model at the root in its place.
    return ModelReference(model_id, parse_revision("/".join(rest)))


def _malformed(text: str) -> KilnError:
    return KilnError(
        ErrorCode.INVALID_MODEL_ID,
        f"{_quoted(text)} is not a model id. Give 'owner/name' (letters, digits, '-', '_' and "
        "'.'), the model's Hub URL, an absolute path, or the whole id of an upload.",
    )


def _quoted(text: str) -> str:
    """A URL copied from `git clone` may hold a token."""
    return repr(hide_credentials(text)[:120])
