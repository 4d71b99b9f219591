"""API keys."""

import hashlib
import hmac
from collections.abc import Sequence
from typing import Annotated

from fastapi import Depends
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import SecretStr

from service.api.state import OpenHome
from workers.contract.errors import ErrorCode, KilnError

_bearer = HTTPBearer(
    scheme_name="ApiKey",
    description="One of `ONNXKILN_API_KEYS`. Not needed where that is unset.",
    auto_error=False,
)


def is_key(candidate: str, keys: Sequence[SecretStr]) -> bool:
    """In constant time: digests have one length, and every key is tried."""
    digest = _digest(candidate)
    return sum(hmac.compare_digest(digest, _digest(key.get_secret_value())) for key in keys) > 0


async def require_key(
    home: OpenHome, sent: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
) -> None:
    keys = home.settings.api_keys
    if keys and not (sent and is_key(sent.credentials.strip(), keys)):
        cause = "This API key is not valid." if sent else "This service needs an API key."
        raise KilnError(
            ErrorCode.UNAUTHORIZED, f"{cause} Send one in the header 'Authorization: Bearer KEY'."
        )


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()
