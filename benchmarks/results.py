"""The figures that are kept between runs, and the machine that they were measured on."""

import json
from contextlib import suppress
from pathlib import Path

from benchmarks.table import OPTIMIZERS, Row
from onnxkiln_workers.pipeline.runtime.machine import (
    EXPORT_LIBRARIES,
    describe_machine,
    library_versions,
)


class Results:
    """By part: `rows` and `machine` for each row's key, `size` and `cost` for each model."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> dict[str, dict]:
        empty = {part: {} for part in ("rows", "machine", "size", "cost")}
        return json.loads(self.path.read_text()) if self.path.exists() else empty

    def store(self, part: str, key: str, value: object) -> None:
        results, new = self.read(), self.path.with_suffix(".new")
        results[part][key] = value
        new.write_text(json.dumps(results, indent=1))
        new.replace(self.path)


def key_of(row: Row) -> str:
    """Two suites may time one workload, beside different peers."""
    return row.title if row.suite == OPTIMIZERS else f"{row.suite}: {row.title}"


def machine_words(provider: str) -> str:
    machine, vectors = describe_machine(provider), ""
    with suppress(OSError):
        vectors = vector_words(Path("/proc/cpuinfo").read_text())
    versions = library_versions(("onnxruntime", *EXPORT_LIBRARIES))
    libraries = ", ".join(f"{name} {version}" for name, version in versions.items())
    gpu = f" with an {machine.gpu}" if machine.gpu else ""
    return f"Measured on {machine.cores} cores of an {machine.cpu}{vectors}{gpu}; {libraries}."


def vector_words(cpuinfo: str) -> str:
    """One name covers several generations of x86, and VNNI about doubles the speed of int8."""
    flags = set(cpuinfo.split())
    if "avx2" not in flags:
        return ""
    width = "AVX-512" if "avx512f" in flags else "AVX2"
    return f" ({width}, {'with' if flags & {'avx512_vnni', 'avx_vnni'} else 'without'} VNNI)"
