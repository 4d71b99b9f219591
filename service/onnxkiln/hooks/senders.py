"""Prove each webhook's sender, and read what it posts."""

import hmac
from urllib.parse import unquote_to_bytes

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field, SecretStr
from standardwebhooks import Webhook, WebhookVerificationError

from onnxkiln.api.auth import is_key
from onnxkiln.api.bodies import read_body, require_shallow
from onnxkiln.hooks.push import (
    Commit,
    Ignored,
    Push,
    Ref,
    Repository,
    fingerprint,
    read_payload,
    require_secret,
    unproven,
    updates_of,
)
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.settings import Settings

_GITHUB_SIGNATURE = "X-Hub-Signature-256"
# These stay the same in a retry, from GitLab 19.0 and 17.4. `X-Gitlab-Event-UUID` will not do: a
# resent event gets a new one, and pushes that a webhook has caused share one.
_GITLAB_IDENTITIES = ("webhook-id", "idempotency-key")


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
        raise unproven(_GITHUB_SIGNATURE, signature)
    body = await read_body(request, "max_webhook_bytes")
    digest = await run_in_threadpool(
        hmac.digest, secret.get_secret_value().encode(), body, "sha256"
    )
    if not hmac.compare_digest(f"sha256={digest.hex()}".encode(), signature.encode()):
        raise unproven(_GITHUB_SIGNATURE, signature)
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
    pushed = read_payload(_GitHubPush, text)
    commit = pushed.after
    if pushed.head_commit and pushed.ref.startswith("refs/tags/"):
        commit = pushed.head_commit.id  # For an annotated tag, `after` names the tag's own object.
    updates = updates_of([(pushed.ref, None if pushed.deleted else commit)])
    return Push(pushed.repository.full_name, updates, delivery or fingerprint(pushed))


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
    require_secret("X-Gitlab-Token", request.headers.get("x-gitlab-token"), secret)
    body = await read_body(request, "max_webhook_bytes")
    require_shallow(body, settings)
    kind = read_payload(_GitLabEnvelope, body).object_kind
    if kind not in ("push", "tag_push"):
        raise Ignored(f"The object_kind is {kind[:80]!r}; only 'push' and 'tag_push' start a job.")
    pushed = read_payload(_GitLabPush, body)
    commit = (pushed.checkout_sha or pushed.after) if pushed.after.strip("0") else None
    identity = next(filter(None, map(request.headers.get, _GITLAB_IDENTITIES)), fingerprint(pushed))
    return Push(pushed.project.path_with_namespace, updates_of([(pushed.ref, commit)]), identity)


class _Event(BaseModel):
    scope: str


class _Repo(BaseModel):
    type: str
    name: Repository


class _UpdatedRef(BaseModel):
    ref: Ref
    old: str | None = Field(None, alias="oldSha")
    new: Commit | None = Field(None, alias="newSha")


class _HubEnvelope(BaseModel):
    event: _Event


class _Change(BaseModel):
    repo: _Repo
    # Not `repo.headSha`, which is the tip of main whatever was pushed.
    refs: list[_UpdatedRef] = Field([], alias="updatedRefs")


async def from_huggingface(request: Request, secret: SecretStr, settings: Settings) -> Push:
    require_secret("X-Webhook-Secret", request.headers.get("x-webhook-secret"), secret)
    body = await read_body(request, "max_webhook_bytes")
    require_shallow(body, settings)
    scope = read_payload(_HubEnvelope, body).event.scope
    # The Hub may add narrower scopes, which count as the broader one.
    if not f"{scope}.".startswith("repo.content."):
        raise Ignored(f"The scope is {scope[:80]!r}; only 'repo.content' starts a job.")
    change = read_payload(_Change, body)
    if change.repo.type != "model":
        raise Ignored(f"The repository is a {change.repo.type[:80]}, not a model.")
    updates = updates_of([(ref.ref, ref.new) for ref in change.refs])
    # The Hub documents no id for a delivery.
    return Push(change.repo.name, updates, fingerprint(change))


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
