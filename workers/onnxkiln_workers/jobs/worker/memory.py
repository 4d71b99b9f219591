"""Hold the pipeline's processes to a limit of memory, and tell when the system ran out of it."""

import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

from onnxkiln_workers.contract.errors import ErrorCode, KilnError

VMSTAT = Path("/proc/vmstat")
# Finding a process's children reads all of /proc.
_LOOK_SECONDS = 0.5


class MemoryLimit:
    """A limit on address space would not do: CUDA and the allocators reserve far more than they
    use."""

    def __init__(self, pid: int, limit_bytes: int | None) -> None:
        self._pid, self._limit = pid, limit_bytes
        self._next_look = 0.0
        self._kills = _kills_for_memory()
        with suppress(OSError):  # If the system must kill, let it be this process, not its worker.
            Path(f"/proc/{pid}/oom_score_adj").write_text("1000")

    def check(self) -> None:
        if self._limit is None or time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _LOOK_SECONDS
        if (used := self._used()) > self._limit:
            raise KilnError(
                ErrorCode.OUT_OF_MEMORY,
                f"The job used {used / 1e6:,.0f} MB of memory, past its limit of "
                f"{self._limit / 1e6:,.0f} MB. Use smaller workloads, or raise "
                "ONNXKILN_JOB_MEMORY_BYTES.",
            )

    def system_ran_out(self) -> bool:
        return _kills_for_memory() > self._kills

    def _used(self) -> int:
        """Without mapped files, such as weights, which the system can drop and read again."""
        used = 0
        with suppress(psutil.Error):
            child = psutil.Process(self._pid)
            for process in (child, *child.children(recursive=True)):
                with suppress(psutil.Error):
                    memory = process.memory_info()
                    used += memory.rss - getattr(memory, "shared", 0)
        return used


def _kills_for_memory() -> int:
    """Those for a container's limit count too."""
    with suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", VMSTAT.read_text(), re.MULTILINE):
            return int(found[1])
    return 0
