"""A worker that `onnxkiln serve` keeps. It closes its standard output when it is ready, and stops
when its standard input closes."""

import os
import sys
import threading

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.contract.settings import load_settings
from onnxkiln_workers.jobs.logs import start_logging
from onnxkiln_workers.jobs.worker.environment import hide_secrets
from onnxkiln_workers.startup import loading_libraries

with loading_libraries():
    from onnxkiln_workers.jobs.worker.loop import run_worker


def main() -> None:
    stopping = threading.Event()

    def stop_with_parent() -> None:
        os.read(0, 1)
        stopping.set()

    def close_output() -> None:
        os.dup2(2, 1)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    start_logging()
    try:
        run_worker(load_settings(), stopping, ready=close_output)
    except KilnError as error:
        sys.exit(hide_secrets(error.message))


if __name__ == "__main__":
    main()
