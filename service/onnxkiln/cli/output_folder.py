"""The folder that `optimize` fills: new, empty, or holding an earlier artifact of the model."""

import hashlib
import json
from pathlib import Path

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.model_id import is_local

_REPORT = "report.json"


def replaceable_entries(output: Path, model_id: str, staging: Path | None = None) -> list[Path]:
    """What the folder holds, if all of it may go; else an error that names what is in the way."""
    if not output.exists():
        return []
    if not output.is_dir():
        raise KilnError(
            ErrorCode.OUTPUT_NOT_EMPTY, f"{output} is a file. Give -o a new or empty folder."
        )
    entries = sorted(entry for entry in output.iterdir() if entry != staging)
    ours = _earlier_artifact(output, model_id) if entries else {}
    for entry in entries:
        if foreign := _first_foreign(entry, ours):
            raise KilnError(
                ErrorCode.OUTPUT_NOT_EMPTY,
                f"{output} holds other files, such as {str(foreign.relative_to(output))!r}. "
                "Give -o a new or empty folder; only an unchanged artifact of the same model "
                "is replaced.",
            )
    return entries


def publish(artifact: Path, output: Path, model_id: str, staging: Path) -> None:
    if not output.exists():
        output.parent.mkdir(parents=True, exist_ok=True)
        artifact.rename(output)
        return
    # The folder itself stays: it may be a mount point, or a shell's working directory.
    earlier = replaceable_entries(output, model_id, staging)  # Again: the run took a while.
    replaced = staging / "replaced"
    replaced.mkdir()
    for entry in earlier:
        entry.rename(replaced / entry.name)
    for entry in sorted(artifact.iterdir(), key=lambda entry: entry.name == _REPORT):
        entry.rename(output / entry.name)


def _earlier_artifact(output: Path, model_id: str) -> dict[Path, str | None]:
    """The files that the folder's report lists, with their hashes."""
    name = Path(model_id).name if is_local(model_id) else model_id
    try:
        report = json.loads((output / _REPORT).read_bytes())
        if report["source"]["model_id"] != name:
            return {}
        listed = {output / file["path"]: file["sha256"] for file in report["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    return {**listed, output / _REPORT: None}


def _first_foreign(entry: Path, ours: dict[Path, str | None]) -> Path | None:
    if entry.is_symlink():
        return entry
    if entry.is_dir():
        if not any(file.is_relative_to(entry) for file in ours) and (
            not ours or any(entry.iterdir())
        ):
            return entry
        return next(filter(None, (_first_foreign(inner, ours) for inner in entry.iterdir())), None)
    if entry not in ours:
        return entry
    with entry.open("rb") as file:
        unchanged = ours[entry] in (None, hashlib.file_digest(file, "sha256").hexdigest())
    return None if unchanged else entry
