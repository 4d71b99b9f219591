"""Add the dashboard to the application."""

from pathlib import Path

from fastapi import Depends, FastAPI
from fastapi.staticfiles import StaticFiles

from onnxkiln.api.auth import require_key, require_key_if_set
from onnxkiln.dashboard.pages import compare, graph, history, home, job, reference, sign_in, workers


def add_dashboard(app: FastAPI) -> None:
    for page in (home, job, graph, compare, history, workers):
        app.include_router(page.router, dependencies=[Depends(require_key)])
    app.include_router(reference.router, dependencies=[Depends(require_key_if_set)])
    app.include_router(sign_in.router)
    app.mount("/ui/static", StaticFiles(directory=Path(__file__).with_name("static")))
