"""Work that a caller waits for only so long."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(work: Callable[..., T], *arguments: object) -> Future[T]:
    """On a daemon thread: an executor's would keep an interrupted process alive."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work(*arguments))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result
