"""Download a large artifact in two parts, and watch the API's memory meanwhile."""

import threading
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

_BLOCK = 1 << 20
_GLANCE_SECONDS = 0.02


@dataclass(frozen=True)
class Downloaded:
    added_bytes: int
    checksum: int
    seconds: float


def write_large_file(path: Path, size: int) -> int:
    """Returns its checksum. Each block starts with its offset, so a wrong resumption shows."""
    checksum = 0
    with path.open("wb") as file:
        for offset in range(0, size, _BLOCK):
            mark = offset.to_bytes(8)
            file.seek(offset)  # What lies between stays a hole, and takes no disk.
            file.write(mark)
            checksum = zlib.crc32(mark.ljust(_BLOCK, b"\0")[: size - offset], checksum)
        file.truncate(size)
    return checksum


def download_with_a_break(http: httpx.Client, link: str, api: psutil.Process) -> Downloaded:
    sizes, done = [api.memory_info().rss], threading.Event()

    def watch() -> None:
        while not done.wait(_GLANCE_SECONDS):
            sizes.append(api.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start, received, checksum = time.perf_counter(), 0, 0
    try:
        with http.stream("GET", link) as first:
            first.raise_for_status()
            time.sleep(2)  # A slow client: the server must not read ahead of it.
            for chunk in first.iter_raw():
                received, checksum = received + len(chunk), zlib.crc32(chunk, checksum)
                if received > int(first.headers["content-length"]) // 2:
                    break
        resume = {"Range": f"bytes={received}-", "If-Range": first.headers["etag"]}
        with http.stream("GET", link, headers=resume) as rest:
            for chunk in rest.iter_raw():
                checksum = zlib.crc32(chunk, checksum)
    finally:
        done.set()
    return Downloaded(max(sizes) - sizes[0], checksum, time.perf_counter() - start)
