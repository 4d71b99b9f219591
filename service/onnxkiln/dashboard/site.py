"""Add the dashboard to the application, with its two smallest pages."""

from importlib.metadata import distribution
from pathlib import Path

from fastapi import Depends, FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles

from onnxkiln.api.auth import require_key, require_key_if_set
from onnxkiln.api.origins import POLICY
from onnxkiln.api.state import Deployed
from onnxkiln.dashboard.pages import compare, graph, history, home, job, sign_in
from onnxkiln.dashboard.rendering import page_router, render
from onnxkiln_workers.jobs.queue.heartbeats import list_workers

_SWAGGER_UI = str(distribution("fastapi-offline").locate_file("fastapi_offline/static"))

_workers, _reference = page_router(), page_router()


@_workers.get("/ui/workers")
def show_workers(request: Request, deployment: Deployed) -> Response:
    return render(request, "workers.html", workers=list_workers(deployment.engine))


@_reference.get("/docs")
def show_reference(request: Request) -> Response:
    page = render(request, "docs.html")
    # Swagger UI's style sheet holds its icons.
    page.headers["Content-Security-Policy"] = POLICY.replace("img-src", "img-src data:")
    return page


def add_dashboard(app: FastAPI) -> None:
    for router in (home.router, job.router, graph.router, compare.router, history.router, _workers):
        app.include_router(router, dependencies=[Depends(require_key)])
    app.include_router(_reference, dependencies=[Depends(require_key_if_set)])
    app.include_router(sign_in.router)
    app.mount("/ui/static/swagger", StaticFiles(directory=_SWAGGER_UI))
    app.mount("/ui/static", StaticFiles(directory=Path(__file__).with_name("static")))
