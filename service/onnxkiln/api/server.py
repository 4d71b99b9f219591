"""Serve the API, with its workers beside it, until a signal says to stop."""

import gc
import logging
import signal
import socket
import tempfile

import uvicorn

from onnxkiln.api.app import create_app
from onnxkiln.api.listener import url_of
from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.jobs.deployment import open_deployment
from onnxkiln_workers.jobs.worker.pool import worker_pool

# A download that is cut can resume; a stop that hangs on a slow client is worse.
_DRAIN_SECONDS = 5

log = logging.getLogger(__name__)


def serve(settings: Settings, listener: socket.socket, workers: int) -> None:
    logging.getLogger("uvicorn.access").addFilter(_is_worth_a_line)
    with open_deployment(settings) as deployment:
        # Uploads wait in temporary files, and the system's folder for those may be in memory.
        tempfile.tempdir = str(deployment.scratch)
        server = uvicorn.Server(
            uvicorn.Config(
                create_app(deployment), log_config=None, timeout_graceful_shutdown=_DRAIN_SECONDS
            )
        )
        # uvicorn raises the signal again when it has stopped; the workers are still to be ended.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        with worker_pool(workers):
            url = url_of(listener)
            log.info(
                "Listening on %s (the dashboard; API docs: %s/docs), with data in %s",
                url,
                url,
                deployment,
            )
            gc.freeze()  # A full collection over every loaded module would stall all requests.
            server.run([listener])


def _is_worth_a_line(record: logging.LogRecord) -> bool:
    """An open dashboard asks every second or two, which would bury the rest of the log."""
    match record.args:
        case (_, "GET", str(path), _, 200):
            return not path.endswith("&refresh")
    return True
