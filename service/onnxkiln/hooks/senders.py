"""Prove each webhook's sender, and read what it posts as a push."""

import hashlib
import hmac
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, TypeVar
from urllib.parse import unquote_to_bytes

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from pydantic import AliasPath, BaseModel, Field, SecretStr, StringConstraints, ValidationError
from standardwebhooks import Webhook, WebhookVerificationError

from onnxkiln.api.auth import is_key
from onnxkiln.api.bodies import read_body, require_shallow
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.settings import Settings

Commit = Annotated[str, StringConstraints(pattern=r"^([0-9a-fA-F]{40}|[0-9a-fA-F]{64})$")]
# Git allows no NUL in it, and PostgreSQL cannot search JSON that holds one.
Ref = Annotated[str, StringConstraints(max_length=1024, pattern=r"^[^\x00]+$")]
# It becomes part of a URL's path, so no part of it is only dots.
Repository = Annotated[
    str, StringConstraints(max_length=512, pattern=r"^(\.*[\w+-][\w.+-]*/)*\.*[\w+-][\w.+-]*$")
]
Payload = TypeVar("Payload", bound=BaseModel)
_GITHUB_SIGNATURE = "X-Hub-Signature-256"
# These stay the same in a retry, from GitLab 19.0 and 17.4. `X-Gitlab-Event-UUID` will not do: a
# resent event gets a new one, and pushes that a webhook has caused share one.
_GITLAB_IDENTITIES = ("webhook-id", "idempotency-key")


class Ignored(Exception):
    """A genuine event that starts nothing. Its text is the reason."""


@dataclass(frozen=True)
class Update:
    """A branch or a tag that now points at a commit."""

    ref: str
    commit: str
    before: str | None = None  # From the Hub alone, which leaves it out for a new ref.

    @property
    def is_tag(self) -> bool:
        return self.ref.startswith("refs/tags/")

    @property
    def name(self) -> str:
        return self.ref.split("/", 2)[2]


@dataclass(frozen=True)
class Push:
    repository: str
    updates: list[Update]
    # The same when the sender delivers this push again.
    identity: str


def _updates_of(refs: Sequence[tuple[str, str | None]]) -> list[Update]:
    """Senders write a deleted ref's commit as null or as zeros."""
    ours = [(ref, sha) for ref, sha in refs if ref.startswith(("refs/heads/", "refs/tags/"))]
    if not ours:
        raise Ignored("No branch or tag was pushed. A pull request's ref starts nothing.")
    if updates := [Update(ref, sha.lower()) for ref, sha in ours if sha and sha.strip("0")]:
        return updates
    raise Ignored("The branch or tag was deleted.")


def _read_payload(model: type[Payload], body: bytes) -> Payload:
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        finding = error.errors()[0]
        where = ".".join(map(str, finding["loc"])) or "The body"
        raise KilnError(
            ErrorCode.MALFORMED_REQUEST,
            f"This is not the JSON that this route's sender posts. {where}: {finding['msg']}. "
            "Check that the webhook's URL ends in the name of its sender.",
        ) from None


async def _read_with_secret(
    request: Request, header: str, secret: SecretStr, settings: Settings
) -> bytes:
    sent = request.headers.get(header)
    # HTTP headers arrive as Latin-1, and a secret may be any text.
    if not (sent and is_key(sent.encode("latin-1").decode(errors="replace"), [secret])):
        raise _unproven(header, sent)
    body = await read_body(request, "max_webhook_bytes")
    require_shallow(body, settings)
    return body


def _unproven(header: str, sent: str | None) -> KilnError:
    return KilnError(
        ErrorCode.UNAUTHORIZED,
        f"The header {header} is {'wrong' if sent else 'missing'}. "
        "Give the webhook the secret that this service has for its sender.",
    )


def _fingerprint(change: BaseModel) -> str:
    """Where a delivery has no id, what the push did names it."""
    return hashlib.sha256(change.model_dump_json().encode()).hexdigest()


class _Repository(BaseModel):
    full_name: Repository


class _Commit(BaseModel):
    id: Commit


class _GitHubPush(BaseModel):
    ref: Ref
    after: Commit
    deleted: bool = False
    head_commit: _Commit | None = None
    repository: _Repository


async def from_github(request: Request, secret: SecretStr, settings: Settings) -> Push:
    signature = request.headers.get(_GITHUB_SIGNATURE)
    if not signature:
        raise _unproven(_GITHUB_SIGNATURE, signature)
    body = await read_body(request, "max_webhook_bytes")
    digest = await run_in_threadpool(
        hmac.digest, secret.get_secret_value().encode(), body, "sha256"
    )
    if not hmac.compare_digest(f"sha256={digest.hex()}".encode(), signature.encode()):
        raise _unproven(_GITHUB_SIGNATURE, signature)
    event = request.headers.get("x-github-event", "")
    if event == "ping":
        raise Ignored("A ping starts nothing. The secret is right.")
    if event != "push":
        raise Ignored(f"X-GitHub-Event is {event[:80]!r}; only 'push' starts a job.")
    return await run_in_threadpool(
        _read_github, body, request.headers.get("x-github-delivery"), settings
    )


def _read_github(body: bytes, delivery: str | None, settings: Settings) -> Push:
    # A webhook's content type is JSON, or a form with the JSON in `payload`.
    fields = [] if body.lstrip().startswith(b"{") else body.split(b"&", 16)
    form = next((field for field in fields if field.startswith(b"payload=")), None)
    text = unquote_to_bytes(form.removeprefix(b"payload=").replace(b"+", b" ")) if form else body
    require_shallow(text, settings)
    pushed = _read_payload(_GitHubPush, text)
    commit = pushed.after
    if pushed.head_commit and pushed.ref.startswith("refs/tags/"):
        commit = pushed.head_commit.id  # For an annotated tag, `after` names the tag's own object.
    updates = _updates_of([(pushed.ref, None if pushed.deleted else commit)])
    return Push(pushed.repository.full_name, updates, delivery or _fingerprint(pushed))


class _GitLabEnvelope(BaseModel):
    object_kind: str = ""


class _Project(BaseModel):
    path_with_namespace: Repository


class _GitLabPush(BaseModel):
    ref: Ref
    before: str | None = None
    after: Commit
    # For an annotated tag this is the commit, and `after` is the tag's own object.
    checkout_sha: Commit | None = None
    project: _Project


async def from_gitlab(request: Request, secret: SecretStr, settings: Settings) -> Push:
    body = await _read_with_secret(request, "X-Gitlab-Token", secret, settings)
    kind = _read_payload(_GitLabEnvelope, body).object_kind
    if kind not in ("push", "tag_push"):
        raise Ignored(f"The object_kind is {kind[:80]!r}; only 'push' and 'tag_push' start a job.")
    pushed = _read_payload(_GitLabPush, body)
    commit = (pushed.checkout_sha or pushed.after) if pushed.after.strip("0") else None
    identity = next(
        filter(None, map(request.headers.get, _GITLAB_IDENTITIES)), _fingerprint(pushed)
    )
    return Push(pushed.project.path_with_namespace, _updates_of([(pushed.ref, commit)]), identity)


class _Repo(BaseModel):
    type: str
    name: Repository


class _UpdatedRef(BaseModel):
    ref: Ref
    old: str | None = Field(None, alias="oldSha")
    new: Commit | None = Field(None, alias="newSha")


class _HubEnvelope(BaseModel):
    scope: str = Field(validation_alias=AliasPath("event", "scope"))


class _Change(BaseModel):
    repo: _Repo
    # Not `repo.headSha`, which is the tip of main whatever was pushed.
    refs: list[_UpdatedRef] = Field([], alias="updatedRefs")


async def from_huggingface(request: Request, secret: SecretStr, settings: Settings) -> Push:
    body = await _read_with_secret(request, "X-Webhook-Secret", secret, settings)
    scope = _read_payload(_HubEnvelope, body).scope
    # The Hub may add narrower scopes, which count as the broader one.
    if not f"{scope}.".startswith("repo.content."):
        raise Ignored(f"The scope is {scope[:80]!r}; only 'repo.content' starts a job.")
    change = _read_payload(_Change, body)
    if change.repo.type != "model":
        raise Ignored(f"The repository is a {change.repo.type[:80]}, not a model.")
    updates = _updates_of([(ref.ref, ref.new) for ref in change.refs])
    earlier = {ref.ref: ref.old.lower() for ref in change.refs if ref.old and ref.old.strip("0")}
    updates = [replace(update, before=earlier.get(update.ref)) for update in updates]
    # The Hub documents no id for a delivery.
    return Push(change.repo.name, updates, _fingerprint(change))


async def from_ci(request: Request, settings: Settings) -> tuple[bytes, str | None]:
    """The body of `POST /optimize`, signed or sent with a key, and the id that its sender gave."""
    headers, secret = request.headers, settings.webhook_secret_ci
    identity = headers.get("webhook-id") or headers.get("idempotency-key")
    scheme, _, key = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and is_key(key.strip(), settings.api_keys):
        return await read_body(request), identity
    if secret is None or "webhook-signature" not in headers:
        raise _unproven_ci(
            "This API key is not valid" if key else "There is no valid proof", settings
        )
    body = await read_body(request)
    try:
        Webhook(secret.get_secret_value()).verify(body, dict(headers), json_parse=False)
    except WebhookVerificationError as error:
        raise _unproven_ci(f"The signature is not valid ({str(error).lower()})", settings) from None
    return body, identity


def _unproven_ci(cause: str, settings: Settings) -> KilnError:
    ways = []
    if settings.webhook_secret_ci:
        ways.append("a Standard Webhooks signature made with ONNXKILN_WEBHOOK_SECRET_CI")
    if settings.api_keys:
        ways.append("the header 'Authorization: Bearer KEY'")
    return KilnError(ErrorCode.UNAUTHORIZED, f"{cause}. Send {', or '.join(ways)}.")
