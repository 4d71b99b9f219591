"""A browser's session: an expiry time, signed with a secret that is derived from its API key.

Nothing is stored. Every process that knows the key accepts the session, and none that does not.
"""

import hashlib
import hmac
import re
import secrets
from collections.abc import Sequence
from functools import cache

from pydantic import SecretStr

COOKIE = "onnxkiln_session"
LIFETIME_SECONDS = 14 * 24 * 3600
# A key may be short, so make guessing it from a copied cookie slow.
_ROUNDS = 200_000
_SHAPE = re.compile(r"(([0-9]{1,12})\.[0-9a-f]{16})\.([0-9a-f]{64})")


def new_session(key: str, now: float) -> str:
    claim = f"{int(now) + LIFETIME_SECONDS}.{secrets.token_hex(8)}"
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
