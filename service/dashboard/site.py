"""Add the dashboard to the application."""

from pathlib import Path

from fastapi import Depends, FastAPI
from fastapi.staticfiles import StaticFiles

from service.api.auth import require_key
from service.dashboard.pages import compare, graph, history, home, job, reference, sign_in


def add_dashboard(app: FastAPI) -> None:
    for page in (home, job, graph, compare, history):
        app.include_router(page.router, dependencies=[Depends(require_key)])
    for page in (sign_in, reference):
        app.include_router(page.router)
    app.mount("/ui/static", StaticFiles(directory=Path(__file__).with_name("static")))
