"""Which addresses a callback may reach. Nothing here touches the network."""

import socket
from collections.abc import Collection, Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from onnxkiln_workers.contract.errors import ErrorCode
from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.contract.urls import parse_http_url, plain_host
from onnxkiln_workers.contract.validation import FieldError, InvalidInput

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Older Pythons take most of this block of protocol addresses for global.
_PROTOCOL_ASSIGNMENTS = ip_network("192.0.0.0/24")


def may_reach(host: str, addresses: Iterable[str], allowed_hosts: Collection[str]) -> bool:
    """One private address among a host's is enough to refuse it, unless the host is listed."""
    return plain_host(host) in allowed_hosts or all(_public(ip_address(a)) for a in addresses)


def refusal(host: str) -> str:
    return (
        f"{host} has a loopback, private or link-local address. A callback reaches it only if "
        "it is listed in ONNXKILN_CALLBACK_HOSTS."
    )


def admit_callback(url: str, settings: Settings) -> None:
    """Refuse now what the URL alone shows. A name is resolved and checked at each attempt."""
    if settings.callback_secret is None:
        raise _not_allowed(
            "This service sends no callbacks, as it has no secret to sign them with. "
            "Leave callback_url out, or set ONNXKILN_CALLBACK_SECRET."
        )
    host = plain_host(parse_http_url(url).raw_host.decode())
    if not may_reach(host, _evident_addresses(host), settings.callback_hosts):
        raise _not_allowed(refusal(host))


def _not_allowed(message: str) -> InvalidInput:
    code = ErrorCode.CALLBACK_NOT_ALLOWED
    return InvalidInput([FieldError(field="callback_url", code=code, message=message)])


def _evident_addresses(host: str) -> list[str]:
    if host.rpartition(".")[2] == "localhost":
        return ["127.0.0.1"]
    with suppress(ValueError):
        return [str(ip_address(host))]
    with suppress(OSError):  # The resolver also reads 2130706433 and 0x7f.1 as addresses.
        return [socket.inet_ntoa(socket.inet_aton(host))]
    return []


def _public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv4Address):
        return address.is_global and not (address.is_multicast or address in _PROTOCOL_ASSIGNMENTS)
    translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
    if inner := address.ipv4_mapped or address.sixtofour or translated:
        return _public(inner)
    return address.is_global and address in _GLOBAL_UNICAST
