"""A Hub on loopback that serves local folders, and refuses as the real one does."""

import hashlib
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tests.mock_commits import LFS_SUFFIXES, CommitApi
from tests.mock_xet import XetStorage


@dataclass
class Repo:
    folder: Path
    commit: str = "c0ffee" + "0" * 34
    token: str | None = None  # Needed for everything; if `gated`, only for the files.
    gated: bool = False
    info: dict = field(default_factory=dict)
    status: int | None = None  # The answer to every request.
    cut: str | None = None  # A file of which only a half is sent.
    # The next answers about a file, or about the model for "": a status, a status with headers,
    # or "drop" for a connection that ends half-way. Only GET meets them.
    faults: dict = field(default_factory=dict)
    states_sizes: bool = True  # A mirror may not.
    pause: threading.Event | None = None  # Weights stop before their last byte until it is set.
    xet: bool = False  # Its weights are offered over Xet too.


@dataclass
class MockHub:
    url: str
    git: CommitApi  # The repositories that can be written to.
    xet: XetStorage
    repos: dict = field(default_factory=dict)
    requests: list = field(default_factory=list)  # (method, path, Authorization header)
    ranges: list = field(default_factory=list)  # The first byte of each download that resumed.

    def downloaded(self):
        paths = [path for method, path, _ in self.requests if method == "GET"]
        return {path.split("/", 5)[5] for path in paths if "/resolve/" in path}


@contextmanager
def serve_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        server.hub = MockHub(url, CommitApi(url), XetStorage(url))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.hub
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        given = self.headers.get("Authorization")
        hub.requests.append((self.command, path, given))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = (given or "").removeprefix("Bearer ")
        answer = hub.xet.answer(self.command, path, self.headers, body)
        if answer := answer or hub.git.answer(self.command, path, token, body):
            return None if answer == "lose" else self._answer(*answer)
        describing = path.startswith("/api/models/")
        owner, name, *rest = path.removeprefix("/api/models").strip("/").split("/", 4)
        repo = hub.repos.get(f"{owner}/{name}")
        revision = rest[1] if rest else "main"
        if repo is None:
            return self._deny_existence(token)
        if repo.status:
            return self._answer(repo.status)
        if repo.token and token != repo.token:
            if not repo.gated:
                return self._deny_existence(token)
            if not describing:
                return self._answer(403 if given else 401, {"X-Error-Code": "GatedRepo"})
        if revision not in ("main", repo.commit):
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        faults = repo.faults.get("" if describing else rest[2])
        fault = faults.pop(0) if faults and self.command == "GET" else None
        if fault not in (None, "drop"):
            return self._answer(*(fault if isinstance(fault, tuple) else [fault]))
        if not describing:
            return self._send_file(f"{owner}/{name}", repo, rest[2], drop=fault == "drop")
        files = [p.relative_to(repo.folder) for p in repo.folder.rglob("*") if p.is_file()]
        if rest[:1] == ["tree"]:
            entries = [{"type": "file", "path": str(f), "size": 0, "oid": "0"} for f in files]
            return self._answer(200, body=json.dumps(entries).encode())
        siblings = [{"rfilename": file.as_posix()} for file in files]
        if repo.states_sizes and "blobs=true" in self.path.lower():
            for sibling in siblings:
                sibling["size"] = (repo.folder / sibling["rfilename"]).stat().st_size
        info = {"id": f"{owner}/{name}", "sha": repo.commit, "siblings": siblings} | repo.info
        self._answer(200, body=json.dumps(info).encode())

    do_HEAD = do_POST = do_PUT = do_GET

    def _deny_existence(self, token):
        """A private repository and a missing one get the same answer."""
        hub = self.server.hub
        if not token:
            self._answer(401, {"X-Error-Message": "Invalid username or password."})
        elif token in hub.git.accounts or any(token == one.token for one in hub.repos.values()):
            self._answer(404, {"X-Error-Code": "RepoNotFound"})
        else:
            self._answer(401, {"X-Error-Message": "Invalid credentials in Authorization header"})

    def _send_file(self, name, repo, file, drop):
        body = (repo.folder / file).read_bytes()
        headers = {"X-Repo-Commit": repo.commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        if repo.xet and file.endswith(LFS_SUFFIXES):
            headers |= self.server.hub.xet.announce(name, repo.commit, body)
        if self.command == "GET" and file == repo.cut:
            body = body[: len(body) // 2]
        elif start := int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0]):
            self.server.hub.ranges.append(start)
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
            body = body[start:]
        status = 206 if "Content-Range" in headers else 200
        if drop:
            self._answer(status, headers | {"Content-Length": len(body)}, body[: len(body) // 2])
        elif self.command == "GET" and repo.pause and file.endswith(".safetensors"):
            self._answer(status, headers | {"Content-Length": len(body)}, body[:-1])
            repo.pause.wait(60)
            self.wfile.write(body[-1:])
        else:
            self._answer(status, headers, body)

    def _answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
