"""Seal a build's folder with its card and report, and deliver it."""

import hashlib
import shutil
import tempfile
from pathlib import Path

from onnxkiln_workers.contract.report import FileEntry, Report

REPORT = "report.json"


def list_files(folder: Path) -> list[FileEntry]:
    return [_entry(path, folder) for path in sorted(folder.rglob("*")) if path.is_file()]


def deliver(report: Report, folder: Path, output: Path) -> None:
    """Add the report and move the folder, so that `output` is never seen incomplete."""
    (folder / REPORT).write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
    output.parent.mkdir(parents=True, exist_ok=True)
    # A move between file systems is a copy, so it ends beside the target and is renamed there.
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=f".{output.name}-") as beside:
        Path(shutil.move(folder, beside)).rename(output)


def _entry(path: Path, root: Path) -> FileEntry:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    name = path.relative_to(root).as_posix()
    return FileEntry(path=name, size_bytes=path.stat().st_size, sha256=digest)
