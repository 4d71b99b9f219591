"""Templates into responses, and errors into pages."""

import hashlib
from collections.abc import Callable, Coroutine
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jinja2
from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute

from onnxkiln.api.problems import status_of
from onnxkiln.dashboard import figures
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.reporting.targets import IN_OPTIMUM

_FOLDER = Path(__file__).parent


@cache
def static_address(name: str) -> str:
    """The address changes with the content, so no browser keeps a file past an upgrade."""
    digest = hashlib.sha256((_FOLDER / "static" / name).read_bytes()).hexdigest()
    return f"/ui/static/{name}?v={digest[:10]}"


def address(path: str, **query: Any) -> str:
    given = {name: value for name, value in query.items() if value}
    return f"{path}?{urlencode(given, doseq=True)}" if given else path


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_FOLDER / "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(figures.FILTERS)
_templates.globals.update(static=static_address, address=address, in_optimum=IN_OPTIMUM)


def render(request: Request, template: str, status: int = 200, /, **values: Any) -> Response:
    has_keys = bool(request.app.state.deployment.settings.api_keys)
    page = _templates.get_template(template).render(has_keys=has_keys, **values)
    # A library's error text may hold half a surrogate pair.
    return HTMLResponse(page.encode(errors="replace"), status, {"Cache-Control": "no-store"})


def go_to(path: str) -> Response:
    return RedirectResponse(path, 303)


def local_path(wanted: str) -> str:
    """Where a form asks to go next: one of our pages, never another site."""
    ours = wanted.startswith(("/?", "/ui/", "/docs")) and wanted.isprintable()
    return wanted if ours else "/"


def page_router() -> APIRouter:
    return APIRouter(route_class=_Page, include_in_schema=False)


class _Page(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        answer = super().get_route_handler()

        async def answer_or_explain(request: Request) -> Response:
            try:
                return await answer(request)
            except KilnError as error:
                if error.code == ErrorCode.UNAUTHORIZED:
                    return go_to(address("/ui/sign-in", next=_return_path(request)))
                return render(request, "error.html", status_of(error.code), error=error)

        return answer_or_explain


def _return_path(request: Request) -> str | None:
    path = request.url.path + (f"?{request.url.query}" if request.url.query else "")
    return path if request.method == "GET" and path != "/" else None
