"""Read an HTTP URL that someone has typed, and keep the credentials in URLs out of sight."""

import ipaddress
import re
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import unquote

import httpx

MAX_URL_LENGTH = 2048
HIDDEN = "[hidden]"

_LOGIN = re.compile(r'(?<=://)[^\s/:"\\]*(?::(?P<password>[^\s/"\\]*))?(?=@)')
# As in a signed download link, and in a database's URL.
_QUERY_SECRET = re.compile(
    r"""([?&][\w-]{0,40}(?:token|secret|password|key|credential|signature)=)([^\s&"'\\]+)""",
    re.IGNORECASE,
)


def parse_http_url(text: str) -> httpx.URL:
    """Raises ValueError, which never repeats the text: it may hold a password."""
    text = text.strip()
    try:
        url = httpx.URL(text)
        plain_host(url.raw_host.decode("ascii"))
        web = url.scheme in ("http", "https") and url.host  # Reading it decodes it, and may fail.
        sound = web and 0 < (80 if url.port is None else url.port) < 2**16
    except (httpx.InvalidURL, ValueError):
        sound = False
    if not sound or len(text) > MAX_URL_LENGTH or not text.isprintable() or " " in text:
        raise ValueError(
            "Give a URL that starts with http:// or https:// and a host, without spaces, "
            f"of at most {MAX_URL_LENGTH:,} characters."
        )
    if url.userinfo:
        raise ValueError("Leave the user name and password out of the URL.")
    return url


def parse_base_url(text: str) -> str:
    """A URL to which paths are appended."""
    url = parse_http_url(text)
    if "?" in text or "#" in text:
        raise ValueError("Leave the query and the fragment out of the URL.")
    return str(url).rstrip("/")


def plain_host(text: str) -> str:
    """One spelling for each host name or address. Raises ValueError if it is neither."""
    with suppress(ValueError):
        return str(ipaddress.ip_address(text.removeprefix("[").removesuffix("]")))
    name = text.lower().removesuffix(".")
    if not re.fullmatch(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*", name):
        raise ValueError("not a host")
    return name


def hide_credentials(text: str) -> str:
    """In every URL within the text."""
    return _QUERY_SECRET.sub(rf"\1{HIDDEN}", _LOGIN.sub(HIDDEN, text))


def credentials_in(url: str) -> Iterator[str]:
    """As they are written and as they are meant, since a library may quote either."""
    found = [*_LOGIN.findall(url), *(secret for _, secret in _QUERY_SECRET.findall(url))]
    for secret in filter(None, found):
        yield from (secret, unquote(secret))
