"""Read an HTTP URL that someone has typed."""

import ipaddress
import re
from contextlib import suppress

import httpx

MAX_URL_LENGTH = 2048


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
