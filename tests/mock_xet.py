"""The mock Hub's Xet storage, as the real hf_xet client reads and writes it.

The Hub names a file's hash and grants a token. With that, the storage lists the file's parts (its
reconstruction), each a range of a xorb at a signed URL. A xorb is a row of chunks, each behind a
header of eight bytes. Here a file is one xorb, whose chunks are not compressed.
"""

import hashlib
import json
import re
import time
from dataclasses import dataclass, field

CHUNK_BYTES = 64 << 10
TOKEN = "xet_granted"
_ROUTES = {
    "grant": r"GET /api/models/.+/xet-(?:read|write)-token/.+",
    "reconstruction": r"GET /xet/v2/reconstructions/(?P<key>\w+)",
    "xorb": r"GET /xet/signed/(?P<key>\w+)",
    "put_xorb": r"POST /xet/v1/xorbs/default/(?P<key>\w+)",
    "put_shard": r"POST /xet/v1/shards",
}


@dataclass
class XetStorage:
    url: str
    files: dict = field(default_factory=dict)  # By hash.
    # By route: what the next requests meet. A status, "lose" for no answer, or "drop" for half.
    faults: dict = field(default_factory=dict)
    served: list = field(default_factory=list)  # The routes, in order.
    chunks: list = field(default_factory=list)  # Those that were uploaded.

    def announce(self, repo, commit, content):
        """The headers with which the Hub sends a client here."""
        key = hashlib.sha256(content).hexdigest()
        self.files[key] = content
        grant = f"{self.url}/api/models/{repo}/xet-read-token/{commit}"
        return {"X-Xet-Hash": key, "Link": f'<{grant}>; rel="xet-auth"'}

    def find(self, sha256, size):
        """An uploaded file that repeats no chunk. The real storage learns its chunks by a shard."""
        rows = (b"".join(self.chunks[first:])[:size] for first in range(len(self.chunks)))
        return next((row for row in rows if hashlib.sha256(row).hexdigest() == sha256), None)

    def answer(self, method, path, headers, body):
        """(status, headers, body); "lose"; or None if the request is not for this storage."""
        routes = ((name, re.fullmatch(p, f"{method} {path}")) for name, p in _ROUTES.items())
        route, found = next(((name, found) for name, found in routes if found), (None, None))
        if not found:  # Such as the search for chunks that are stored already.
            return (404, {}, b"") if path.startswith("/xet/") else None
        self.served.append(route)
        fault = self.faults[route].pop(0) if self.faults.get(route) else None
        if fault not in (None, "drop"):
            return fault if fault == "lose" else (fault, {}, b"")
        if route not in ("grant", "xorb") and headers["Authorization"] != f"Bearer {TOKEN}":
            return 401, {}, b""
        serve = getattr(self, f"_{route}")
        status, sent, body = serve(headers=headers, body=body, **found.groupdict())
        if fault == "drop":
            return status, sent | {"Content-Length": len(body)}, body[: len(body) // 2]
        return status, sent, body

    def _grant(self, **_):
        grant = {
            "X-Xet-Cas-Url": f"{self.url}/xet",
            "X-Xet-Access-Token": TOKEN,
            "X-Xet-Token-Expiration": int(time.time()) + 900,
        }
        return 200, grant, b"{}"

    def _reconstruction(self, key, headers, **_):
        content, (start, _) = self.files[key], _range(headers)
        if start >= len(content):
            return 416, {}, b""
        chunks = {"start": 0, "end": -(-len(content) // CHUNK_BYTES)}
        ranges = [{"chunks": chunks, "bytes": {"start": 0, "end": len(_xorb(content)) - 1}}]
        url = f"{self.url}/xet/signed/{key}?Signature=signed"
        return _json(
            offset_into_first_range=start,
            terms=[{"hash": key, "unpacked_length": len(content), "range": chunks}],
            xorbs={key: [{"url": url, "ranges": ranges}]},
        )

    def _xorb(self, key, headers, **_):
        xorb, (start, end) = _xorb(self.files[key]), _range(headers)
        return 206, {"Content-Range": f"bytes {start}-{end}/{len(xorb)}"}, xorb[start : end + 1]

    def _put_xorb(self, body, **_):
        while body:
            assert body[4] == 0, "Upload random bytes, which the client does not compress."
            end = 8 + int.from_bytes(body[1:4], "little")
            self.chunks.append(body[8:end])
            body = body[end:]
        return _json(was_inserted=True)

    def _put_shard(self, **_):
        return _json(result=1)


def _xorb(content):
    """A header has a version, the packed length, the kind of compression and the length."""
    chunks = (content[at : at + CHUNK_BYTES] for at in range(0, len(content), CHUNK_BYTES))
    return b"".join((b"\0" + len(chunk).to_bytes(3, "little")) * 2 + chunk for chunk in chunks)


def _range(headers):
    start, _, end = headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
    return int(start), int(end or 0)


def _json(**content):
    return 200, {"Content-Type": "application/json"}, json.dumps(content).encode()
