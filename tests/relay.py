"""A loopback port that leads to a test's server, and can be cut as a network is."""

import socket
import threading
from contextlib import contextmanager, suppress


class Relay:
    def __init__(self, listener, target_port):
        self.port = listener.getsockname()[1]
        self._listener, self._target = listener, ("127.0.0.1", target_port)
        self._open, self._cut = set(), False

    @contextmanager
    def cut(self):
        self._cut = True
        self.drop_connections()
        try:
            yield
        finally:
            self._cut = False

    def drop_connections(self):
        for connection in list(self._open):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def serve(self):
        with suppress(OSError):
            while True:
                _in_background(self._join, self._listener.accept()[0])

    def _join(self, client):
        with client, socket.create_connection(self._target) as server:
            self._open |= {client, server}
            if not self._cut:
                back = _in_background(_copy, server, client)
                _copy(client, server)
                back.join()
            self._open -= {client, server}


@contextmanager
def relay_to(port):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        relay = Relay(listener, port)
        _in_background(relay.serve)
        try:
            yield relay
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            relay.drop_connections()


def _copy(source, target):
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


def _in_background(work, *arguments):
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread
