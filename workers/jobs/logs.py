"""The log of the service's processes: lines on standard error."""

import logging


def start_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("uvicorn.access").addFilter(_drop_webhook_query)
    for name in ("service", "workers", "uvicorn.access"):
        logging.getLogger(name).setLevel(logging.INFO)
    logging.getLogger("dbos").setLevel(logging.WARNING)


def _drop_webhook_query(record: logging.LogRecord) -> bool:
    """The Hub's manual suggests `?secret=`. We do not accept it, and must not log it."""
    if isinstance(record.args, tuple):
        record.args = tuple(
            part.partition("?")[0] if isinstance(part, str) and "/webhook" in part else part
            for part in record.args
        )
    return True
