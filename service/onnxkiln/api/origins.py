"""Keep other web sites from using a visitor's browser to reach the service."""

import ipaddress
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.settings import Settings

# No site can register a name under these, so none can point one at this machine.
_PRIVATE_NAMES = ("*.localhost", "*.internal", "*.cluster.local")
# They confine every answer in a browser, unless a route sets its own.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; frame-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'"
)
_SECURITY_HEADERS = {
    "Content-Security-Policy": POLICY,
    "Cross-Origin-Resource-Policy": "same-origin",
    # With `no-referrer`, our own forms would be sent with `Origin: null`.
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def own_names(settings: Settings) -> list[str]:
    public = urlsplit(str(settings.public_url or "")).netloc.lower()
    return [*settings.allowed_hosts, *([public] if public else [])]


def require_known_host(headers: Mapping[str, str], names: Sequence[str]) -> None:
    """DNS rebinding makes the service part of another site; only `Host` still gives that away."""
    host = _name_in(headers.get("host", "localhost"))
    patterns = (*_PRIVATE_NAMES, *map(_name_in, names))
    if host and ("." not in host or _is_address(host)):
        return
    if not any(fnmatchcase(host, pattern) for pattern in patterns):
        raise KilnError(
            ErrorCode.HOST_NOT_ALLOWED,
            f"This service has no API keys, and does not answer to the name {host[:80]!r}. "
            "Add the name to ONNXKILN_ALLOWED_HOSTS, or set ONNXKILN_API_KEYS.",
        )


def require_same_origin(method: str, headers: Mapping[str, str], names: Sequence[str]) -> None:
    """Programs send neither of the headers read here, and a page can forge neither."""
    if site := headers.get("sec-fetch-site"):
        # A link from elsewhere may open a page: its author sees nothing of the answer.
        link = method == "GET" and headers.get("sec-fetch-dest") == "document"
        allowed = link or site in ("same-origin", "none")
    elif origin := headers.get("origin"):  # Over plain HTTP, browsers send only this one.
        forwarded = headers.get("x-forwarded-host", "").partition(",")[0].strip()
        ours = {name.lower() for name in (headers.get("host"), forwarded, *names) if name}
        allowed = origin.partition("://")[2].lower() in ours
    else:
        allowed = True
    if not allowed:
        raise KilnError(
            ErrorCode.CROSS_SITE_REQUEST,
            "A page of another site sent this request. Use the service's own dashboard; behind a "
            "proxy, pass the Host header on or set ONNXKILN_PUBLIC_URL.",
        )


def _name_in(authority: str) -> str:
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


class SecurityHeaders:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await self.app(scope, receive, send_with_headers)
