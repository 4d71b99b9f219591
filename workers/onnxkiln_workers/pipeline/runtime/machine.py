"""What this process may use of its machine: the container's limits, not the host's size."""

import ctypes
import gc
import math
import os
import platform
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.contract.report import Machine

ROOT = Path("/")
GRAPH_LIBRARIES = ("onnxkiln", "onnx", "onnx-ir", "onnxruntime", "onnxruntime-gpu")
EXPORT_LIBRARIES = ("torch", "transformers", "optimum", "optimum-onnx")


def library_versions(names: Iterable[str] = GRAPH_LIBRARIES) -> dict[str, str]:
    versions = {}
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def cpu_limit() -> int:
    """The number of threads worth running: physical cores, within affinity, quota and limit."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # onnxruntime's default is a thread per physical core; two on one core only compete.
    limits = (allowed, psutil.cpu_count(logical=False), cpu_quota(), _thread_limit())
    return min((limit for limit in limits if limit), default=1)


def _thread_limit() -> int | None:
    """OpenMP's, which PyTorch cannot exceed. `nproc` keeps to it too."""
    text = os.environ.get("OMP_THREAD_LIMIT", "").strip()
    return int(text) if text.isdecimal() else None


def cpu_quota(root: Path = ROOT) -> int | None:
    """Whole cores that the tightest cgroup above this process allows, if any limits it."""
    shares = []
    for folder in _cgroup_folders("cpu", root):
        fields = _words(folder / "cpu.max") or (
            _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        )
        if len(fields) == 2 and all(field.isdigit() for field in fields):
            shares.append(int(fields[0]) / int(fields[1]))
    # Rounded down: a thread that is throttled holds up all the others.
    return max(1, math.floor(min(shares))) if shares else None


def memory_limit(root: Path = ROOT) -> int:
    limits = [
        int(word)
        for folder in _cgroup_folders("memory", root)
        for word in _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes")
        if word.isdigit()
    ]
    return min([psutil.virtual_memory().total, *limits])


def describe_machine(provider: Provider = "cpu") -> Machine:
    return Machine(
        cpu=_cpu_name(),
        cores=cpu_limit(),
        memory_bytes=memory_limit(),
        platform=f"{platform.system()} {platform.machine()}",
        gpu=gpu_name() if provider == "cuda" else None,
    )


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup and its ancestors, under v1 and v2.

    Inside a container the mount point is the cgroup itself, and the deeper folders do not exist.
    """
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        own = Path(group.lstrip("/"))
        for mount in {controllers, controller} if controllers else {""}:
            for folder in (own, *own.parents):
                yield root / "sys/fs/cgroup" / mount / folder


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _cpu_name() -> str:
    for line in _text(ROOT / "proc/cpuinfo").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def gpu_name() -> str | None:
    """CUDA's first device. nvidia-smi's first may be another: it ignores CUDA_VISIBLE_DEVICES."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
    )
    return None if failed else name.value.decode()


def release_free_memory() -> None:
    """glibc keeps what an export has freed, and cannot reuse its pieces for a whole graph."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
