"""The log of the service's processes: a line on standard error for each record, with no secret."""

import json
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime

from onnxkiln_workers.contract.settings import variable
from onnxkiln_workers.jobs.worker.environment import hide_secrets

_JOB_IN_PATH = re.compile(r"/jobs/([0-9a-f]{32})\b")
_job_id: ContextVar[str | None] = ContextVar("job_id", default=None)

log = logging.getLogger(__name__)


@contextmanager
def job_context(job_id: str) -> Iterator[None]:
    """Whatever this thread or task logs meanwhile, a library's lines too, names the job.

    For a single line, `extra={"job_id": ...}` does the same.
    """
    token = _job_id.set(job_id)
    try:
        yield
    finally:
        _job_id.reset(token)


def start_logging() -> None:
    # Read here, as the settings are loaded, and a wrong one refused, only once there is a log.
    chosen = os.environ.get(variable("log_format"))
    as_json = chosen == "json" or (chosen != "text" and not sys.stderr.isatty())
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines() if as_json else _TextLines())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("uvicorn.access").addFilter(_describe_request)
    for name in ("onnxkiln", "onnxkiln_workers", "uvicorn.access"):
        logging.getLogger(name).setLevel(logging.INFO)
    logging.getLogger("dbos").setLevel(logging.WARNING)
    # Without a handler, DBOS installs its own, and its lines would go past ours.
    logging.getLogger("dbos").addHandler(logging.NullHandler())
    logging.captureWarnings(True)
    sys.excepthook = lambda kind, error, trace: _log_uncaught(error)
    threading.excepthook = lambda failure: _log_uncaught(failure.exc_value)


def _log_uncaught(error: BaseException | None) -> None:
    if not isinstance(error, KeyboardInterrupt | SystemExit):
        log.critical("An error was not expected. Please report it.", exc_info=error)


def _job_of(record: logging.LogRecord) -> str | None:
    return getattr(record, "job_id", None) or _job_id.get()


class _TextLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text, job_id = hide_secrets(super().format(record)), _job_of(record)
        label = f"[{job_id}] " if job_id and job_id not in text else ""
        return f"{self.formatTime(record)} {record.levelname} {label}{text}"


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": hide_secrets(record.getMessage()),
            "job_id": _job_of(record),
            "logger": record.name,
            "pid": record.process,
            "traceback": record.exc_info and hide_secrets(self.formatException(record.exc_info)),
        }
        return json.dumps({name: value for name, value in fields.items() if value})


def _describe_request(record: logging.LogRecord) -> bool:
    match record.args:
        # An open dashboard asks every second or two, which would bury the rest of the log.
        case (_, "GET", str(target), _, 200) if target.endswith("&refresh"):
            return False
        case (client, method, str(target), version, status):
            if found := _JOB_IN_PATH.search(target):
                record.job_id = found[1]
            # The Hub's manual suggests `?secret=`. We do not accept it, and must not log it.
            if "/webhook" in target:
                record.args = (client, method, target.partition("?")[0], version, status)
    return True
