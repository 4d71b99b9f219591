"""The image's health check, for a container that runs either `serve` or `worker`.

Usage: healthcheck.py [PORT]. It imports nothing of ours: it runs every few seconds, also beside
a benchmark.
"""

import os
import sys
import time
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

# After this long, the other workers take a silent one for dead.
SILENCE_SECONDS = 45


def complaint(port: int, home: Path) -> str | None:
    try:
        with closing(HTTPConnection("127.0.0.1", port, timeout=8)) as api:
            api.request("GET", "/readyz")
            answer = api.getresponse()
            return None if answer.status == 200 else answer.read().decode(errors="replace")
    except ConnectionRefusedError:
        if has_beating_worker(home):
            return None
        return f"No API listens on port {port}, and no worker here reaches the database."
    except (OSError, HTTPException) as error:
        return f"The API does not answer: {error}"


def has_beating_worker(home: Path) -> bool:
    """A worker touches its folder after each heartbeat that reached the database."""
    for folder in home.glob("workers/*"):
        with suppress(FileNotFoundError):
            if time.time() - folder.stat().st_mtime < SILENCE_SECONDS:
                return True
    return False


if __name__ == "__main__":
    sys.exit(complaint(int((sys.argv[1:] or ["8000"])[0]), Path(os.environ["ONNXKILN_HOME"])))
