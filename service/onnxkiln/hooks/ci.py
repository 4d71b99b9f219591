"""Any other CI system: the body of `POST /optimize`, signed as Standard Webhooks or with a key."""

from fastapi import Request
from standardwebhooks import Webhook, WebhookVerificationError

from onnxkiln.api.auth import is_key
from onnxkiln.api.bodies import read_body
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.settings import Settings


async def receive(request: Request, settings: Settings) -> tuple[bytes, str | None]:
    """The proven body, and the id that its sender gave it."""
    headers, secret = request.headers, settings.webhook_secret_ci
    identity = headers.get("webhook-id") or headers.get("idempotency-key")
    scheme, _, key = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and is_key(key.strip(), settings.api_keys):
        return await read_body(request), identity
    if secret is None or "webhook-signature" not in headers:
        raise _unproven("This API key is not valid" if key else "There is no valid proof", settings)
    body = await read_body(request)
    try:
        Webhook(secret.get_secret_value()).verify(body, dict(headers), json_parse=False)
    except WebhookVerificationError as error:
        raise _unproven(f"The signature is not valid ({str(error).lower()})", settings) from None
    return body, identity


def _unproven(cause: str, settings: Settings) -> KilnError:
    ways = []
    if settings.webhook_secret_ci:
        ways.append("a Standard Webhooks signature made with ONNXKILN_WEBHOOK_SECRET_CI")
    if settings.api_keys:
        ways.append("the header 'Authorization: Bearer KEY'")
    return KilnError(ErrorCode.UNAUTHORIZED, f"{cause}. Send {', or '.join(ways)}.")
