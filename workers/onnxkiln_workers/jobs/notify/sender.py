"""Empty the outbox. It runs beside the API, so that no worker needs a secret to send with.

No redirect is followed, and no answer's body is read.
"""

import asyncio
import logging
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cache
from importlib.metadata import version

import httpx
import sqlalchemy as sa
from standardwebhooks import Webhook

from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.jobs.db.tables import now
from onnxkiln_workers.jobs.logs import job_context
from onnxkiln_workers.jobs.notify.addresses import may_reach, refusal
from onnxkiln_workers.jobs.notify.outbox import Message, Outcome, claim_due, release, settle

_POLL_SECONDS = 0.5
_OUTAGE_PAUSE_SECONDS = 2
# Enough that a few receivers which hang do not hold up the rest.
_AT_ONCE = 32
# For the whole attempt, so that an answer which trickles in ends too. Shorter than a claim.
ATTEMPT_SECONDS = 15
# Short enough to leave time for a host's other addresses.
_TIMEOUT = httpx.Timeout(None, connect=5)
_HEADERS = {"Content-Type": "application/json", "User-Agent": f"onnxkiln/{version('onnxkiln')}"}

log = logging.getLogger(__name__)


@asynccontextmanager
async def delivering(engine: sa.Engine, settings: Settings) -> AsyncIterator[None]:
    sender = asyncio.create_task(_run(engine, settings))
    try:
        yield
    finally:
        sender.cancel()
        await asyncio.wait([sender])


async def _run(engine: sa.Engine, settings: Settings) -> None:
    under_way: set[asyncio.Task[None]] = set()
    async with asyncio.TaskGroup() as tasks:
        while True:
            try:
                due = await asyncio.to_thread(claim_due, engine, _AT_ONCE - len(under_way))
            except sa.exc.SQLAlchemyError as error:
                log.error("The outbox cannot be read (%s).", type(error).__name__)
                due = []
                await asyncio.sleep(_OUTAGE_PAUSE_SECONDS)
            for message in due:
                task = tasks.create_task(_deliver(engine, settings, message))
                under_way.add(task)
                task.add_done_callback(under_way.discard)
            await asyncio.sleep(_POLL_SECONDS)


async def _deliver(engine: sa.Engine, settings: Settings, message: Message) -> None:
    try:
        outcome = await send(message, settings)
    except asyncio.CancelledError:
        with suppress(sa.exc.SQLAlchemyError):  # Then the claim runs out.
            release(engine, message)
        raise
    except Exception as error:  # Only its type: the text could hold a header or the URL.
        outcome = Outcome(error=f"Sending failed unexpectedly ({type(error).__name__}).")
    level = logging.WARNING if outcome.error else logging.INFO
    with job_context(message.job_id):
        news = outcome.error or "delivered."
        log.log(level, "Job %s, %s: %s", message.job_id, message.kind, news)
    try:
        await asyncio.to_thread(settle, engine, message, outcome)
    except sa.exc.SQLAlchemyError as error:  # The claim runs out, and it is sent again.
        log.error("The outbox cannot be written (%s).", type(error).__name__)


async def send(message: Message, settings: Settings) -> Outcome:
    attempt = _send_callback if message.kind == "callback" else _send_commit_status
    try:
        async with asyncio.timeout(ATTEMPT_SECONDS):
            return await attempt(message, settings)
    except (TimeoutError, httpx.TimeoutException):
        return Outcome(error="The receiver did not answer in time.")
    except socket.gaierror:
        return Outcome(error="The receiver's name could not be resolved.")
    except httpx.ConnectError as error:
        return Outcome(error=f"No connection could be made ({error}).")
    except (httpx.HTTPError, OSError):  # Not its text, which may quote what the receiver sent.
        return Outcome(error="The connection broke off, or the answer was not HTTP.")


async def _send_callback(message: Message, settings: Settings) -> Outcome:
    if settings.callback_secret is None:
        return Outcome(error="ONNXKILN_CALLBACK_SECRET is no longer set.")
    url = httpx.URL(message.target)
    host = url.raw_host.decode()
    addresses = await _resolve(host)
    if not may_reach(host, addresses, settings.callback_hosts):
        return Outcome(error=refusal(host), final=True)

    time, signer = now(), Webhook(settings.callback_secret.get_secret_value())
    headers = {
        "Host": url.netloc.decode(),
        "webhook-id": message.id,
        "webhook-timestamp": str(int(time.timestamp())),
        "webhook-signature": signer.sign(message.id, time, message.body),
    }

    # To the address that was checked: a second look-up, ours or a proxy's, could give another.
    async def post_to(address: str) -> Outcome:
        async with httpx.AsyncClient(verify=_certificates(), trust_env=False) as client:
            return await _post(client, url.copy_with(host=address), headers, message.body, host)

    for address in addresses[:-1]:
        try:
            return await post_to(address)
        except (httpx.ConnectError, httpx.ConnectTimeout):
            continue
    return await post_to(addresses[-1])


async def _send_commit_status(message: Message, settings: Settings) -> Outcome:
    if settings.github_token is None:
        return Outcome(error="ONNXKILN_GITHUB_TOKEN is no longer set.")
    url = httpx.URL(settings.github_api_url + message.target)
    headers = {
        "Authorization": f"Bearer {settings.github_token.get_secret_value()}",
        "Accept": "application/vnd.github+json",
    }
    async with httpx.AsyncClient(verify=_certificates()) as client:
        outcome = await _post(client, url, headers, message.body)
    status = outcome.response_status
    if status in (401, 403, 404):
        advice = "ONNXKILN_GITHUB_TOKEN needs write access to the repository's commit statuses."
        error = f"GitHub answered {status}. {advice}"
        return Outcome(status, error, retry_after_seconds=outcome.retry_after_seconds)
    if status == 422:
        return Outcome(status, "GitHub answered 422; it may not know the commit.", final=True)
    return outcome


async def _resolve(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


async def _post(
    client: httpx.AsyncClient,
    url: httpx.URL,
    headers: dict[str, str],
    body: str,
    certified_name: str | None = None,
) -> Outcome:
    async with client.stream(
        "POST",
        url,
        headers=_HEADERS | headers,
        content=body.encode(),
        timeout=_TIMEOUT,
        follow_redirects=False,
        extensions={"sni_hostname": certified_name} if certified_name else None,
    ) as response:
        status, pause = response.status_code, response.headers.get("retry-after", "")
    if 200 <= status < 300:
        return Outcome(status)
    redirect = ", a redirect, which is not followed" if 300 <= status < 400 else ""
    return Outcome(
        status,
        f"The receiver answered {status}{redirect}.",
        final=status == 410,  # Standard Webhooks: the receiver wants no more.
        retry_after_seconds=int(pause[:9]) if pause.isascii() and pause.isdigit() else 0,
    )


@cache
def _certificates() -> ssl.SSLContext:
    """Loading them is slow. `SSL_CERT_FILE` names other authorities."""
    return httpx.create_ssl_context()
