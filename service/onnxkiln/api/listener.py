"""The socket that the service listens on, and who may be able to reach it."""

import ipaddress
import socket

from onnxkiln_workers.contract.errors import ErrorCode, KilnError


def require_guarded(address: str, may_be_public: bool) -> None:
    if not may_be_public and not ipaddress.ip_address(address).is_loopback:
        raise KilnError(
            ErrorCode.INVALID_SETTING,
            f"On {address}, anyone who can reach this machine could start jobs and download "
            "artifacts. Set ONNXKILN_API_KEYS, or pass --allow-anonymous if something else "
            "guards the port.",
        )


def listen(host: str, port: int, may_be_public: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        # IPv4 first: `localhost` has both, and ::1 is often switched off in containers.
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        require_guarded(str(address[0]), may_be_public)
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise KilnError(
            ErrorCode.CANNOT_LISTEN,
            f"Cannot listen on {host!r}, port {port} ({cause}). Choose another --host or --port.",
        ) from error
    # Connections inherit it. Without it, each answer on a kept connection waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
