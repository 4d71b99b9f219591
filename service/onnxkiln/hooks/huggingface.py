"""The Hugging Face Hub's webhooks."""

from fastapi import Request
from pydantic import BaseModel, Field, SecretStr

from onnxkiln.api.bodies import read_body, require_shallow
from onnxkiln.hooks import push
from onnxkiln.hooks.push import Commit, Ignored, Push, Ref, Repository
from onnxkiln_workers.contract.settings import Settings


class _Event(BaseModel):
    scope: str


class _Repo(BaseModel):
    type: str
    name: Repository


class _UpdatedRef(BaseModel):
    ref: Ref
    old: str | None = Field(None, alias="oldSha")
    new: Commit | None = Field(None, alias="newSha")


class _Envelope(BaseModel):
    event: _Event


class _Change(BaseModel):
    repo: _Repo
    # Not `repo.headSha`, which is the tip of main whatever was pushed.
    refs: list[_UpdatedRef] = Field([], alias="updatedRefs")


async def receive(request: Request, secret: SecretStr, settings: Settings) -> Push:
    push.require_secret("X-Webhook-Secret", request.headers.get("x-webhook-secret"), secret)
    body = await read_body(request, "max_webhook_bytes")
    require_shallow(body, settings)
    scope = push.read_payload(_Envelope, body).event.scope
    # The Hub may add narrower scopes, which count as the broader one.
    if not f"{scope}.".startswith("repo.content."):
        raise Ignored(f"The scope is {scope[:80]!r}; only 'repo.content' starts a job.")
    change = push.read_payload(_Change, body)
    if change.repo.type != "model":
        raise Ignored(f"The repository is a {change.repo.type[:80]}, not a model.")
    updates = push.updates_of([(ref.ref, ref.new) for ref in change.refs])
    # The Hub documents no id for a delivery.
    return Push(change.repo.name, updates, push.fingerprint(change))
