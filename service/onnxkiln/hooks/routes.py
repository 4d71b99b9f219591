"""The `/webhooks/` routes. Each proves its sender itself, so none is behind the API keys."""

import json
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from onnxkiln.api.bodies import parse_json
from onnxkiln.api.openapi import OPTIMIZE_BODY
from onnxkiln.api.optimize import submit_once
from onnxkiln.api.problems import documented
from onnxkiln.api.state import Deployed
from onnxkiln.hooks import senders
from onnxkiln.hooks.senders import Ignored, Push
from onnxkiln.hooks.trigger_file import PushSender, load_rules, submissions_for
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.job import Job, Sender, Trigger
from onnxkiln_workers.jobs.deployment import Deployment
from onnxkiln_workers.jobs.notify.sender import delivering
from onnxkiln_workers.jobs.publish.own_commits import BRANCH, why_ignored
from onnxkiln_workers.jobs.submit.submission import Receipt, was_turned_away

log = logging.getLogger(__name__)


class WebhookAnswer(BaseModel):
    jobs: list[Job] = Field(description="For a redelivery: those that the first delivery started.")
    reason: str | None = Field(None, description="Why nothing was started, or not everything.")


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    deployment: Deployment = app.state.deployment
    app.state.trigger_rules = load_rules(deployment.settings)
    async with delivering(deployment.engine, deployment.settings):
        yield


router = APIRouter(
    prefix="/webhooks",
    tags=["webhooks"],
    lifespan=_lifespan,
    responses={
        200: {"model": WebhookAnswer, "description": "An ignored event, or a redelivery."},
        **documented(
            ErrorCode.MALFORMED_REQUEST,
            ErrorCode.UNAUTHORIZED,
            ErrorCode.PATH_NOT_ALLOWED,
            ErrorCode.PUBLISH_NOT_ALLOWED,
            ErrorCode.WEBHOOK_OFF,
            ErrorCode.REQUEST_TOO_LARGE,
            ErrorCode.INVALID_VALUE,
            ErrorCode.LIMIT_EXCEEDED,
            ErrorCode.SAMPLES_NOT_FOUND,
            ErrorCode.PROVIDER_UNAVAILABLE,
            ErrorCode.QUEUE_FULL,
            ErrorCode.UNAVAILABLE,
        ),
    },
)
_ANY_JSON = {"required": True, "content": {"application/json": {"schema": {"type": "object"}}}}
_PUSH: dict[str, Any] = {"status_code": 202, "openapi_extra": {"requestBody": _ANY_JSON}}
_RECEIVERS = {
    "huggingface": senders.from_huggingface,
    "github": senders.from_github,
    "gitlab": senders.from_gitlab,
}


@router.post("/huggingface", summary="A push to the Hugging Face Hub", **_PUSH)
async def huggingface_webhook(
    request: Request, response: Response, deployment: Deployed
) -> WebhookAnswer:
    """Optimizes the pushed commit. `X-Webhook-Secret` holds the secret."""
    return await _on_push("huggingface", request, response, deployment)


@router.post("/github", summary="A push to GitHub", **_PUSH)
async def github_webhook(
    request: Request, response: Response, deployment: Deployed
) -> WebhookAnswer:
    """Starts what the trigger file maps it to. `X-Hub-Signature-256` signs the body."""
    return await _on_push("github", request, response, deployment)


@router.post("/gitlab", summary="A push to GitLab", **_PUSH)
async def gitlab_webhook(
    request: Request, response: Response, deployment: Deployed
) -> WebhookAnswer:
    """Starts what the trigger file maps it to. `X-Gitlab-Token` holds the secret."""
    return await _on_push("gitlab", request, response, deployment)


@router.post(
    "/ci",
    summary="A request from any CI system",
    status_code=202,
    openapi_extra={"requestBody": OPTIMIZE_BODY},
)
async def ci_webhook(request: Request, response: Response, deployment: Deployed) -> WebhookAnswer:
    """The body of `POST /optimize`, signed as Standard Webhooks or sent with an API key."""
    if not (deployment.settings.webhook_secret_ci or deployment.settings.api_keys):
        raise _off("ci")
    body, identity = await senders.from_ci(request, deployment.settings)
    parsed, trigger = parse_json(body, deployment.settings), Trigger(sender="ci")
    receipt = await run_in_threadpool(submit_once, deployment.jobs, parsed, identity, trigger)
    return _answer(receipt, response)


async def _on_push(
    sender: PushSender, request: Request, response: Response, deployment: Deployment
) -> WebhookAnswer:
    secret = getattr(deployment.settings, f"webhook_secret_{sender}")
    if secret is None:
        raise _off(sender)
    try:
        push = await _RECEIVERS[sender](request, secret, deployment.settings)
        if sender == "huggingface":
            push = await run_in_threadpool(_without_our_own, push, deployment)
        submissions = submissions_for(
            sender, push, request.app.state.trigger_rules, deployment.settings
        )
    except Ignored as reason:
        log.info("A webhook from %s was ignored: %r", sender, str(reason))
        response.status_code = 200
        return WebhookAnswer(jobs=[], reason=str(reason))
    key = json.dumps([sender, push.identity])
    return _answer(await run_in_threadpool(deployment.jobs.submit_all, submissions, key), response)


def _without_our_own(push: Push, deployment: Deployment) -> Push:
    others = [update for update in push.updates if update.ref != BRANCH]
    for update in (update for update in push.updates if update.ref == BRANCH):
        if reason := why_ignored(deployment, push.repository, update.before, update.commit):
            if not others:
                raise Ignored(reason)
            return replace(push, updates=others)
    return push


def _answer(receipt: Receipt, response: Response) -> WebhookAnswer:
    reasons = [job.error.message for job in receipt.jobs if job.error and was_turned_away(job)]
    if reasons:
        reasons.append("Deliver the push again to retry the jobs that failed.")
    if receipt.repeated:
        response.status_code = 200
        reasons.insert(0, "This was delivered before; no job was started.")
    return WebhookAnswer(jobs=receipt.jobs, reason=" ".join(dict.fromkeys(reasons)) or None)


def _off(sender: Sender) -> KilnError:
    return KilnError(
        ErrorCode.WEBHOOK_OFF,
        f"This webhook is off. Set ONNXKILN_WEBHOOK_SECRET_{sender.upper()} to turn it on.",
    )
