"""Put the routes together."""

from importlib.metadata import version

from fastapi import Depends, FastAPI

from service.api import events, health, jobs, optimize
from service.api.auth import require_key
from service.api.headers import SecurityHeaders
from service.api.openapi import DESCRIPTION, complete_document
from service.api.problems import answer_errors_as_problems, documented
from service.dashboard.site import add_dashboard
from service.hooks import routes as hooks
from workers.contract.errors import ErrorCode
from workers.jobs.home import Home


def create_app(home: Home) -> FastAPI:
    app = FastAPI(
        title="onnxkiln",
        version=version("onnxkiln"),
        description=DESCRIPTION,
        docs_url=None,  # FastAPI's page loads from a CDN; the dashboard has its own.
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.home = home
    app.add_middleware(SecurityHeaders)
    answer_errors_as_problems(app)
    for router in (optimize.router, jobs.router, events.router):
        app.include_router(
            router,
            dependencies=[Depends(require_key)],
            responses=documented(
                ErrorCode.UNAUTHORIZED,
                ErrorCode.UNAVAILABLE,
                ErrorCode.CROSS_SITE_REQUEST,
                ErrorCode.HOST_NOT_ALLOWED,
            ),
        )
    app.include_router(hooks.router)
    app.include_router(health.router)
    add_dashboard(app)
    complete_document(app)
    return app
