"""Put the routes together."""

from importlib.metadata import version

from fastapi import Depends, FastAPI

from onnxkiln.api import events, jobs, monitoring, openapi, optimize, uploads
from onnxkiln.api.auth import require_key, require_key_if_set
from onnxkiln.api.origins import SecurityHeaders
from onnxkiln.api.problems import answer_errors_as_problems, documented
from onnxkiln.dashboard.site import add_dashboard
from onnxkiln.hooks import routes as hooks
from onnxkiln_workers.contract.errors import ErrorCode
from onnxkiln_workers.jobs.deployment import Deployment


def create_app(deployment: Deployment) -> FastAPI:
    app = FastAPI(
        title="onnxkiln",
        version=version("onnxkiln"),
        description=openapi.DESCRIPTION,
        # FastAPI's own route takes no key, and its pages load from a CDN.
        openapi_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.deployment = deployment
    app.add_middleware(SecurityHeaders)
    answer_errors_as_problems(app)
    for router in (optimize.router, jobs.router, events.router, uploads.router, monitoring.router):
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
    app.include_router(openapi.router, dependencies=[Depends(require_key_if_set)])
    app.include_router(hooks.router)
    app.include_router(monitoring.keyless)
    add_dashboard(app)
    openapi.complete_document(app)
    return app
