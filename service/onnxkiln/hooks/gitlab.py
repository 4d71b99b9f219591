"""GitLab's webhooks."""

from fastapi import Request
from pydantic import BaseModel, SecretStr

from onnxkiln.api.bodies import read_body, require_shallow
from onnxkiln.hooks import push
from onnxkiln.hooks.push import Commit, Ignored, Push, Ref, Repository
from onnxkiln_workers.contract.settings import Settings

# These stay the same in a retry, from GitLab 19.0 and 17.4. `X-Gitlab-Event-UUID` will not do: a
# resent event gets a new one, and pushes that a webhook has caused share one.
_IDENTITIES = ("webhook-id", "idempotency-key")


class _Envelope(BaseModel):
    object_kind: str = ""


class _Project(BaseModel):
    path_with_namespace: Repository


class _Push(BaseModel):
    ref: Ref
    before: str | None = None
    after: Commit
    # For an annotated tag this is the commit, and `after` is the tag's own object.
    checkout_sha: Commit | None = None
    project: _Project


async def receive(request: Request, secret: SecretStr, settings: Settings) -> Push:
    push.require_secret("X-Gitlab-Token", request.headers.get("x-gitlab-token"), secret)
    body = await read_body(request, "max_webhook_bytes")
    require_shallow(body, settings)
    kind = push.read_payload(_Envelope, body).object_kind
    if kind not in ("push", "tag_push"):
        raise Ignored(f"The object_kind is {kind[:80]!r}; only 'push' and 'tag_push' start a job.")
    pushed = push.read_payload(_Push, body)
    commit = (pushed.checkout_sha or pushed.after) if pushed.after.strip("0") else None
    identity = next(filter(None, map(request.headers.get, _IDENTITIES)), push.fingerprint(pushed))
    return Push(
        pushed.project.path_with_namespace, push.updates_of([(pushed.ref, commit)]), identity
    )
