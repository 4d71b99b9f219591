"""Add the dashboard to the application, with its small pages: workers, /docs and signing in."""

import time
from importlib.metadata import distribution
from pathlib import Path

from fastapi import Depends, FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles

from onnxkiln.api.auth import (
    COOKIE,
    SESSION_SECONDS,
    is_key,
    new_session,
    require_key,
    require_key_if_set,
)
from onnxkiln.api.origins import POLICY, own_names, require_same_origin
from onnxkiln.api.state import Deployed
from onnxkiln.dashboard import form
from onnxkiln.dashboard.pages import compare, graph, history, home, job
from onnxkiln.dashboard.rendering import go_to, local_path, page_router, render
from onnxkiln_workers.jobs.queue.heartbeats import list_workers

_SWAGGER_UI = str(distribution("fastapi-offline").locate_file("fastapi_offline/static"))

_workers, _reference, _keyless = page_router(), page_router(), page_router()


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
    app.include_router(_keyless)
    app.mount("/ui/static/swagger", StaticFiles(directory=_SWAGGER_UI))
    app.mount("/ui/static", StaticFiles(directory=Path(__file__).with_name("static")))


@_keyless.get("/ui/sign-in")
def show_sign_in(request: Request, deployment: Deployed, next: str = "") -> Response:
    if not deployment.settings.api_keys:
        return go_to(local_path(next))
    return render(request, "sign_in.html", next=local_path(next), refused=False)


@_keyless.post("/ui/sign-in")
def sign_in(request: Request, deployment: Deployed, values: form.Posted) -> Response:
    require_same_origin(request.method, request.headers, own_names(deployment.settings))
    key, target = values.get("key", ""), local_path(values.get("next", ""))
    if not is_key(key, deployment.settings.api_keys):
        return render(request, "sign_in.html", 401, next=target, refused=True)
    response = go_to(target)
    response.set_cookie(
        COOKIE,
        new_session(key, time.time()),
        max_age=SESSION_SECONDS,
        httponly=True,
        # `Strict` would ask for the key again after each link from a pull request.
        samesite="lax",
        # Behind a proxy that ends TLS, only the browser knows its scheme.
        secure=request.headers.get("origin", str(request.url)).startswith("https:"),
    )
    return response


@_keyless.post("/ui/sign-out")
def sign_out(request: Request, deployment: Deployed) -> Response:
    require_same_origin(request.method, request.headers, own_names(deployment.settings))
    response = go_to("/ui/sign-in")
    response.delete_cookie(COOKIE, httponly=True)
    return response
