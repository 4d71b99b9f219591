"""An artifact's graphs in Netron, whose files come from its Python package.

A graph is sent without its weights, so that a browser opens one of any size at once. The copy walks
protobuf's wire format, and never reads the bytes that it leaves out.
"""

import html
import io
import re
import struct
import zipfile
from importlib.metadata import distribution
from pathlib import Path
from typing import IO
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.responses import FileResponse, HTMLResponse

from onnxkiln.api.state import Jobs
from onnxkiln.dashboard.rendering import page_router, render, static_address
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.jobs.submit.job_store import JobStore

# Shapes, axes and scales stay visible.
_MAX_KEPT_BYTES = 1024
# For each message on the way to a tensor: the fields that lead on, by their numbers in onnx.proto.
_WAYS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
    "tensor": {},
}
_VALUE_FIELDS = {4, 5, 7, 9, 10, 11}
_EXTERNAL_DATA_FIELDS = {13, 14}
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
# A zip entry's local header ends with the lengths of the two fields that follow it.
_LOCAL_HEADER = struct.Struct("<26xHH")
_NETRON = Path(str(distribution("netron").locate_file("netron")))
_ASSET = re.compile(r"[\w-]{1,64}\.(js|css|json|png|ico)", re.ASCII)
# Netron styles its elements inline. Like every page of ours, it can reach no other host.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:; connect-src 'self'; form-action 'none'; base-uri 'none'; "
    "frame-ancestors 'self'"
)

router = page_router()


@router.get("/ui/jobs/{id}/graph")
def show_graph(request: Request, jobs: Jobs, id: str, file: str = "") -> Response:
    files = _graph_files(jobs, id)
    return render(request, "graph.html", job=jobs.get(id), files=files, file=_one(files, file))


@router.get("/ui/jobs/{id}/graphs/{file:path}")
def read_graph(jobs: Jobs, id: str, file: str) -> Response:
    file = _one(_graph_files(jobs, id), file)
    with jobs.artifact(id).open() as archive:
        graph = weightless_graph(archive, file)
    return Response(graph, media_type="application/octet-stream")


@router.get("/ui/netron/")
def show_netron(jobs: Jobs, job: str = "", file: str = "") -> Response:
    file = _one(_graph_files(jobs, job), file)
    ours = (
        f'<meta name="file" content="{html.escape(f"../jobs/{job}/graphs/{quote(file)}")}">'
        f'<script src="{static_address("netron.js")}"></script></head>'
    )
    page = (_NETRON / "index.html").read_text(encoding="utf-8").replace("</head>", ours, 1)
    page = page.replace(' href="javascript:void(0)"', "")
    return HTMLResponse(page, headers={"Content-Security-Policy": _POLICY})


@router.get("/ui/netron/{name}")
def read_netron_file(name: str) -> Response:
    if not (_ASSET.fullmatch(name) and (_NETRON / name).is_file()):
        raise KilnError(ErrorCode.ROUTE_NOT_FOUND, "The graph viewer has no such file.")
    return FileResponse(_NETRON / name, headers={"Cache-Control": "no-cache"})


def _graph_files(jobs: JobStore, job_id: str) -> list[str]:
    with jobs.artifact(job_id).open() as archive, zipfile.ZipFile(archive) as packed:
        return [name for name in packed.namelist() if name.endswith(".onnx")]


def _one(files: list[str], wanted: str) -> str:
    for file in files:
        if wanted in ("", file):
            return file
    raise KilnError(ErrorCode.NO_ARTIFACT, f"The artifact holds no graph {wanted[:80]!r}.")


def weightless_graph(archive: IO[bytes], name: str) -> bytes:
    with zipfile.ZipFile(archive) as packed:
        entry = packed.getinfo(name)
        if entry.compress_type != zipfile.ZIP_STORED:
            return _copy(io.BytesIO(packed.read(entry)), entry.file_size, "model")
    # Not through zipfile, whose `seek` reads all that it passes.
    archive.seek(entry.header_offset)
    archive.seek(sum(_LOCAL_HEADER.unpack(archive.read(_LOCAL_HEADER.size))), io.SEEK_CUR)
    return _copy(archive, entry.file_size, "model")


def _copy(file: IO[bytes], left: int, message: str) -> bytes:
    kept = bytearray()
    while left > 0:
        tag, head = _read_varint(file)
        number, kind, size = tag >> 3, tag & 7, 0
        if kind in (_VARINT, _SIZED):
            value, spelled = _read_varint(file)
            head, size = head + spelled, value if kind == _SIZED else 0
        else:
            size = _FIXED_BYTES[kind]
        left -= len(head) + size
        heavy = number in _VALUE_FIELDS and size > _MAX_KEPT_BYTES
        if kind == _SIZED and number in _WAYS[message]:
            inner = _copy(file, size, _WAYS[message][number])
            kept += _varint(tag) + _varint(len(inner)) + inner
        elif message == "tensor" and (heavy or number in _EXTERNAL_DATA_FIELDS):
            file.seek(size, io.SEEK_CUR)
        else:
            kept += head + file.read(size)
    return bytes(kept)


def _read_varint(file: IO[bytes]) -> tuple[int, bytes]:
    """Its value, and its bytes."""
    spelled = file.read(1)
    value = spelled[0] & 0x7F
    while spelled[-1] & 0x80:
        byte = file.read(1)[0]
        value |= (byte & 0x7F) << 7 * len(spelled)
        spelled += bytes([byte])
    return value, spelled


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
