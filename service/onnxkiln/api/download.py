"""A stored file, streamed in bounded memory, whose download can resume."""

import re
from email.utils import formatdate

from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from onnxkiln.api.problems import problem_response
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.jobs.storage.artifacts import StoredFile

_RANGE = re.compile(r"\s*([0-9]{0,30})-([0-9]{0,30})\s*")


def artifact_name(model_id: str) -> str:
    """Safe as a file's name, and as a word in a shell."""
    name = model_id.rpartition("/")[2].removesuffix(".onnx")
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip(".-")
    return f"{name or 'model'}-onnx"


class Download(Response):
    """Answers with the whole zip or with a part of it, by the request's headers."""

    def __init__(self, file: StoredFile, filename: str) -> None:
        super().__init__()
        self._file = file
        self._headers_of_file = {
            # A key never names another file, so every API process gives the same tag.
            "ETag": f'"{file.key}"',
            "Last-Modified": formatdate(file.modified.timestamp(), usegmt=True),
            "Accept-Ranges": "bytes",
            "Content-Disposition": f'attachment; filename="{filename}"',
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._answer(scope["method"], Headers(scope=scope))(scope, receive, send)

    def _answer(self, method: str, asked: Headers) -> Response:
        headers, size = dict(self._headers_of_file), self._file.size
        tag = headers["ETag"]
        if tag in asked.get("if-none-match", ""):
            return Response(status_code=304, headers={"ETag": tag})
        status, part = 200, range(size)
        if "range" in asked and asked.get("if-range", tag) in (tag, headers["Last-Modified"]):
            try:
                parts = [one for one in _read_ranges(asked["range"], size) if one]
            except ValueError:
                return _refusal(400, {})
            if not parts:
                return _refusal(416, {"Content-Range": f"bytes */{size}"})
            # HTTP lets one range stand for several, if it covers them.
            status, part = 206, range(min(p.start for p in parts), max(p.stop for p in parts))
            headers["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{size}"
        headers["Content-Length"] = str(len(part))
        body = iter(()) if method == "HEAD" else self._file.stream(part.start, part.stop)
        return StreamingResponse(body, status, headers, "application/zip")


def _read_ranges(header: str, size: int) -> list[range]:
    unit, _, listed = header.partition("=")
    ranges = []
    for found in map(_RANGE.fullmatch, listed.split(",")):
        if unit.strip().lower() != "bytes" or found is None:
            raise ValueError(header)
        first, last = found.groups()
        if not first:
            ranges.append(range(max(size - int(last), 0), size))
        elif last and int(last) < int(first):
            raise ValueError(header)
        else:
            ranges.append(range(int(first), min(int(last) + 1, size) if last else size))
    return ranges


def _refusal(status: int, headers: dict[str, str]) -> Response:
    message = "The Range header names no part of the file. Leave it out to get the whole."
    return problem_response(KilnError(ErrorCode.MALFORMED_REQUEST, message), status, headers)
