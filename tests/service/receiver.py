"""A server on loopback that stands in for a callback's receiver, or for GitHub's API."""

import base64
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.service.processes import eventually

CALLBACK_SECRET = "whsec_" + base64.b64encode(b"what signs callbacks, 32 bytes..").decode()


@dataclass(frozen=True)
class Received:
    path: str
    headers: dict
    body: bytes

    def json(self):
        return json.loads(self.body)


@dataclass
class Receiver:
    port: int = 0
    requests: list = field(default_factory=list)
    # By path: the statuses to answer with. The last one stays; None hangs up without an answer.
    answers: dict = field(default_factory=dict)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def at(self, path):
        return [request for request in self.requests if request.path == path]

    def wait_for(self, path, count=1):
        eventually(lambda: len(self.at(path)) >= count)
        return self.at(path)


@contextmanager
def receiving(tls=None):
    receiver = Receiver()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            answers = receiver.answers.get(self.path, [200])
            status = answers.pop(0) if len(answers) > 1 else answers[0]
            headers = {name.lower(): value for name, value in self.headers.items()}
            receiver.requests.append(Received(self.path, headers, body))
            if status is None:
                return
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            if status == 429:
                self.send_header("Retry-After", "120")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        receiver.port = server.server_address[1]
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield receiver
        finally:
            server.shutdown()
