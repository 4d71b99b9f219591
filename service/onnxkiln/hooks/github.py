"""GitHub's webhooks."""

import hmac
from urllib.parse import unquote_to_bytes

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, SecretStr

from onnxkiln.api.bodies import read_body, require_shallow
from onnxkiln.hooks import push
from onnxkiln.hooks.push import Commit, Ignored, Push, Ref, Repository
from onnxkiln_workers.contract.settings import Settings

_SIGNATURE = "X-Hub-Signature-256"


class _Repository(BaseModel):
    full_name: Repository


class _Commit(BaseModel):
    id: Commit


class _Push(BaseModel):
    ref: Ref
    after: Commit
    deleted: bool = False
    head_commit: _Commit | None = None
    repository: _Repository


async def receive(request: Request, secret: SecretStr, settings: Settings) -> Push:
    signature = request.headers.get(_SIGNATURE)
    if not signature:
        raise push.unproven(_SIGNATURE, signature)
    body = await read_body(request, "max_webhook_bytes")
    digest = await run_in_threadpool(
        hmac.digest, secret.get_secret_value().encode(), body, "sha256"
    )
    if not hmac.compare_digest(f"sha256={digest.hex()}".encode(), signature.encode()):
        raise push.unproven(_SIGNATURE, signature)
    event = request.headers.get("x-github-event", "")
    if event == "ping":
        raise Ignored("A ping starts nothing. The secret is right.")
    if event != "push":
        raise Ignored(f"X-GitHub-Event is {event[:80]!r}; only 'push' starts a job.")
    return await run_in_threadpool(_read, body, request.headers.get("x-github-delivery"), settings)


def _read(body: bytes, delivery: str | None, settings: Settings) -> Push:
    # A webhook's content type is JSON, or a form with the JSON in `payload`.
    fields = [] if body.lstrip().startswith(b"{") else body.split(b"&", 16)
    form = next((field for field in fields if field.startswith(b"payload=")), None)
    text = unquote_to_bytes(form.removeprefix(b"payload=").replace(b"+", b" ")) if form else body
    require_shallow(text, settings)
    pushed = push.read_payload(_Push, text)
    commit = pushed.after
    if pushed.head_commit and pushed.ref.startswith("refs/tags/"):
        commit = pushed.head_commit.id  # For an annotated tag, `after` names the tag's own object.
    updates = push.updates_of([(pushed.ref, None if pushed.deleted else commit)])
    return Push(pushed.repository.full_name, updates, delivery or push.fingerprint(pushed))
