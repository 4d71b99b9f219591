"""Put the routes together, and serve them with their workers until a signal says to stop."""

import gc
import logging
import signal
import socket
import tempfile
from importlib.metadata import version

import uvicorn
from fastapi import Depends, FastAPI

from onnxkiln.api import events, jobs, monitoring, openapi, optimize, uploads
from onnxkiln.api.auth import require_key, require_key_if_set
from onnxkiln.api.connections import TimedConnection
from onnxkiln.api.listener import url_of
from onnxkiln.api.origins import SecurityHeaders
from onnxkiln.api.problems import answer_errors_as_problems, documented
from onnxkiln.dashboard.site import add_dashboard
from onnxkiln.hooks import routes as hooks
from onnxkiln_workers.contract.errors import ErrorCode
from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.jobs.deployment import Deployment, open_deployment
from onnxkiln_workers.jobs.publish.publisher import publishing
from onnxkiln_workers.jobs.worker.pool import worker_pool

# A download that is cut can resume; a stop that hangs on a slow client is worse.
_DRAIN_SECONDS = 5

log = logging.getLogger(__name__)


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


def serve(settings: Settings, listener: socket.socket, workers: int) -> None:
    with open_deployment(settings) as deployment:
        # Uploads wait in temporary files, and the system's folder for those may be in memory.
        tempfile.tempdir = str(deployment.scratch)
        server = uvicorn.Server(
            uvicorn.Config(
                create_app(deployment),
                http=TimedConnection,
                log_config=None,
                timeout_graceful_shutdown=_DRAIN_SECONDS,
            )
        )
        # uvicorn raises the signal again when it has stopped; the workers are still to be ended.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        with worker_pool(workers), publishing(deployment):
            url = url_of(listener)
            log.info(
                "Listening on %s (the dashboard; API docs: %s/docs), with data in %s",
                url,
                url,
                deployment,
            )
            gc.freeze()  # A full collection over every loaded module would stall all requests.
            server.run([listener])
