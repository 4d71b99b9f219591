"""The file of `--markdown`."""

import os
from collections.abc import Iterable
from pathlib import Path

from onnxkiln.library.failures import WrongUsage
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.model_id import real_path


def check_destination(file: Path | None, output: Path | None, sources: Iterable[Path]) -> None:
    """Before the work, so that a slip does not cost the run."""
    if file is None:
        return
    if output and real_path(file).is_relative_to(output):
        raise _not_writable(file, "the artifact's folder holds only the artifact")
    if real_path(file) in map(real_path, sources):
        raise _not_writable(file, "it is part of the model")
    nearest = next(path for path in (file, *file.absolute().parents) if os.path.exists(path))  # noqa: PTH110
    if nearest.is_dir() == (nearest == file) or not os.access(nearest, os.W_OK):
        raise _not_writable(file, "it is not a place for a file, or permission is lacking")


def write_markdown(file: Path, content: str) -> None:
    # The step's summary may already hold what the step has written.
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    append = summary and real_path(summary) == real_path(file)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a" if append else "w", encoding="utf-8") as target:
            target.write(f"\n{content}" if append else content)
    except OSError as error:
        raise KilnError(
            ErrorCode.NOT_WRITABLE, _not_writable(file, error.strerror).message
        ) from None


def _not_writable(file: Path, why: str | None) -> WrongUsage:
    return WrongUsage(
        ErrorCode.NOT_WRITABLE, f"Cannot write to {file} ({why}). Give --markdown another file."
    )
