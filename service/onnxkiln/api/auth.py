"""Who may use the service: a key's holder, or without keys anyone but another web site."""

import hashlib
import hmac
import time
from collections.abc import Sequence
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import SecretStr

from onnxkiln.api import sessions
from onnxkiln.api.origins import own_names, require_known_host, require_same_origin
from onnxkiln.api.state import OpenHome
from onnxkiln_workers.contract.errors import ErrorCode, KilnError

_bearer = HTTPBearer(
    scheme_name="ApiKey",
    description="One of `ONNXKILN_API_KEYS`. Not needed where that is unset.",
    auto_error=False,
)
_Sent = Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]


def is_key(candidate: str, keys: Sequence[SecretStr]) -> bool:
    """In constant time: digests have one length, and every key is tried."""
    digest = _digest(candidate)
    return sum(hmac.compare_digest(digest, _digest(key.get_secret_value())) for key in keys) > 0


async def require_key(request: Request, home: OpenHome, sent: _Sent) -> None:
    keys, names = home.settings.api_keys, own_names(home.settings)
    if not keys:
        require_known_host(request.headers, names)
    elif sent and is_key(sent.credentials.strip(), keys):
        return  # No browser adds this header by itself, so its sender meant it.
    elif not sessions.is_session(request.cookies.get(sessions.COOKIE, ""), keys, time.time()):
        cause = "This API key is not valid." if sent else "This service needs an API key."
        raise KilnError(
            ErrorCode.UNAUTHORIZED, f"{cause} Send one in the header 'Authorization: Bearer KEY'."
        )
    require_same_origin(request.method, request.headers, names)


async def require_key_if_set(request: Request, home: OpenHome, sent: _Sent) -> None:
    """For what describes the service and holds no data: without keys, any site may read it."""
    if home.settings.api_keys:
        await require_key(request, home, sent)


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()
