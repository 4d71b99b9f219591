"""Who may use the service: a key's holder, or without keys anyone but another web site.

A browser's session is an expiry time, signed with a secret that is derived from its API key.
Nothing is stored. Every process that knows the key accepts the session, and none that does not.
"""

import hashlib
import hmac
import re
import secrets
import time
from collections.abc import Sequence
from functools import cache
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import SecretStr

from onnxkiln.api.origins import own_names, require_known_host, require_same_origin
from onnxkiln.api.state import Deployed
from onnxkiln_workers.contract.errors import ErrorCode, KilnError

_bearer = HTTPBearer(
    scheme_name="ApiKey",
    description="One of `ONNXKILN_API_KEYS`. Not needed where that is unset.",
    auto_error=False,
)
_Sent = Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
COOKIE = "onnxkiln_session"
SESSION_SECONDS = 14 * 24 * 3600
# A key may be short, so make guessing it from a copied cookie slow.
_ROUNDS = 200_000
_SHAPE = re.compile(r"(([0-9]{1,12})\.[0-9a-f]{16})\.([0-9a-f]{64})")


def is_key(candidate: str, keys: Sequence[SecretStr]) -> bool:
    """In constant time: digests have one length, and every key is tried."""
    digest = _digest(candidate)
    return sum(hmac.compare_digest(digest, _digest(key.get_secret_value())) for key in keys) > 0


async def require_key(request: Request, deployment: Deployed, sent: _Sent) -> None:
    keys, names = deployment.settings.api_keys, own_names(deployment.settings)
    if not keys:
        require_known_host(request.headers, names)
    elif sent and is_key(sent.credentials.strip(), keys):
        return  # No browser adds this header by itself, so its sender meant it.
    elif not is_session(request.cookies.get(COOKIE, ""), keys, time.time()):
        cause = "This API key is not valid." if sent else "This service needs an API key."
        raise KilnError(
            ErrorCode.UNAUTHORIZED, f"{cause} Send one in the header 'Authorization: Bearer KEY'."
        )
    require_same_origin(request.method, request.headers, names)


async def require_key_if_set(request: Request, deployment: Deployed, sent: _Sent) -> None:
    """For what describes the service and holds no data: without keys, any site may read it."""
    if deployment.settings.api_keys:
        await require_key(request, deployment, sent)


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()


def new_session(key: str, now: float) -> str:
    claim = f"{int(now) + SESSION_SECONDS}.{secrets.token_hex(8)}"
    return f"{claim}.{_signature(claim, key)}"


def is_session(cookie: str, keys: Sequence[SecretStr], now: float) -> bool:
    if not (parts := _SHAPE.fullmatch(cookie)):
        return False
    claim, expiry, signature = parts.groups()
    expected = [_signature(claim, key.get_secret_value()) for key in keys]
    return sum(hmac.compare_digest(signature, one) for one in expected) > 0 and now < int(expiry)


def _signature(claim: str, key: str) -> str:
    return hmac.new(_secret(key), claim.encode(), hashlib.sha256).hexdigest()


@cache
def _secret(key: str) -> bytes:
    return hashlib.pbkdf2_hmac("sha256", key.encode(), b"onnxkiln session", _ROUNDS)
