"""The output folder, which is new, empty, or holds an earlier artifact of the model.

The work is done in a hidden folder on its disk, so that the output appears whole or not at all.
"""

import hashlib
import json
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from onnxkiln.library.failures import WrongUsage, is_posix
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.model_id import model_name, real_path, upload_hash, upload_name

_REPORT = "report.json"
_PREFIX = ".onnxkiln-staging-"


def check_output(
    output: Path, model_id: str | None, sources: Iterable[Path], staging: Path | None = None
) -> None:
    """Before the work. `sources` are the model's files or its folder, if they lie here.

    Without a `model_id`, the artifact of any model passes.
    """
    if any(place.is_relative_to(output) for file in sources for place in (file, real_path(file))):
        raise KilnError(
            ErrorCode.OUTPUT_NOT_EMPTY,
            f"{output} is or holds the model itself. Choose another output folder.",
        )
    with writing_to(output):
        _sweep_staging(output)
        _replaceable_entries(output, model_id, staging)


def _sweep_staging(folder: Path) -> None:
    """Remove what a run left there when the power failed."""
    if is_posix():
        from onnxkiln_workers.jobs.storage.scratch import sweep

        sweep(folder, _PREFIX + "*")


@contextmanager
def writing_to(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WrongUsage(
            ErrorCode.NOT_WRITABLE,
            f"Cannot write to {output} ({error.strerror}). Choose another place for the output.",
        ) from error


@contextmanager
def staging_folder(folder: Path) -> Iterator[Path]:
    """A folder inside `folder` or, while that does not exist, inside its nearest ancestor."""
    with ExitStack() as stack:
        with writing_to(folder):
            nearest = next((path for path in (folder, *folder.parents) if path.exists()), folder)
            _sweep_staging(nearest)
            staging = nearest / (_PREFIX + uuid.uuid4().hex)
            # Also for a Ctrl-C that cuts the claim's own removal short.
            stack.callback(shutil.rmtree, staging, ignore_errors=True)
            if is_posix():
                from onnxkiln_workers.jobs.storage.scratch import claimed_folder

                stack.enter_context(claimed_folder(staging))
            else:
                staging.mkdir()
        yield staging


def _replaceable_entries(output: Path, model_id: str | None, staging: Path | None) -> list[Path]:
    """What the folder holds, if all of it may go; else an error that names what is in the way."""
    if not output.exists():
        return []
    if not output.is_dir():
        raise KilnError(
            ErrorCode.OUTPUT_NOT_EMPTY, f"{output} is a file. Choose a new or empty folder."
        )
    entries = sorted(entry for entry in output.iterdir() if entry != staging)
    ours = _earlier_artifact(output, model_id) if entries else {}
    for entry in entries:
        if foreign := _first_foreign(entry, ours):
            raise KilnError(
                ErrorCode.OUTPUT_NOT_EMPTY,
                f"{output} holds other files, such as {str(foreign.relative_to(output))!r}. "
                "Choose a new or empty folder; only an unchanged artifact of the same model "
                "is replaced.",
            )
    return entries


def move_into_place(artifact: Path, output: Path, model_id: str, staging: Path) -> None:
    if not output.exists():
        output.parent.mkdir(parents=True, exist_ok=True)
        artifact.rename(output)
        return
    # The folder itself stays: it may be a mount point, or a shell's working directory.
    earlier = _replaceable_entries(output, model_id, staging)  # Again: the run took a while.
    replaced = staging / "replaced"
    replaced.mkdir()
    new = sorted(artifact.iterdir(), key=lambda entry: entry.name == _REPORT)
    moves = [(entry, replaced / entry.name) for entry in earlier]
    moves += [(entry, output / entry.name) for entry in new]
    try:
        for entry, place in moves:
            entry.rename(place)
    except (KeyboardInterrupt, SystemExit):  # Stopping now would leave half of each artifact.
        for entry, place in moves:
            if entry.exists() and not place.exists():
                entry.rename(place)
        raise


def _earlier_artifact(output: Path, model_id: str | None) -> dict[Path, str | None]:
    """The files that the folder's report lists, with their hashes."""
    try:
        report = json.loads((output / _REPORT).read_bytes())
        name = report["source"]["model_id"]
        if model_id and model_name(model_id) != (
            upload_name(name) if upload_hash(model_id) else name
        ):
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
