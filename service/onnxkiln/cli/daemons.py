"""`onnxkiln serve` and `onnxkiln worker`: refuse a wrong set-up first, then load the rest."""

import logging
import threading

from onnxkiln.api.listener import listen
from onnxkiln.library.failures import checking_usage
from onnxkiln_workers.contract.settings import Settings, load_settings, unknown_variables
from onnxkiln_workers.jobs.logs import start_logging
from onnxkiln_workers.startup import loading_libraries

log = logging.getLogger(__name__)


def run_server(host: str, port: int, workers: int, allow_anonymous: bool) -> None:
    settings = _start()
    with loading_libraries():
        from onnxkiln.hooks.trigger_file import load_rules, warn_of_idle_parts
        from onnxkiln_workers.jobs.publish.admission import check_publishing

    with checking_usage():
        warn_of_idle_parts(load_rules(settings), settings)
        check_publishing(settings)
        listener = listen(host, port, may_be_public=allow_anonymous or bool(settings.api_keys))
    with listener:
        with loading_libraries():
            from onnxkiln.api.app import serve

        serve(settings, listener, workers)


def run_lone_worker() -> None:
    settings = _start()
    with loading_libraries():
        from onnxkiln_workers.jobs.worker.loop import run_worker

    run_worker(settings, threading.Event())


def _start() -> Settings:
    start_logging()
    for name in unknown_variables():
        log.warning("%s is not a setting of the service, and has no effect on it.", name)
    with checking_usage():
        return load_settings()
