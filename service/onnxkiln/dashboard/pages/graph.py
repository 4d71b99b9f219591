"""An artifact's graphs in Netron, whose files come from its Python package."""

import html
import re
import zipfile
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.responses import FileResponse, HTMLResponse

from onnxkiln.api.state import Jobs
from onnxkiln.dashboard.rendering import page_router, render, static_address
from onnxkiln.dashboard.weightless import weightless_graph
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.jobs.submit.job_store import JobStore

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
