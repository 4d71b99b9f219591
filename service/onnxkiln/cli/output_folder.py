"""Where results go: the file of `--markdown`, and the folder of `-o`, which is new, empty, or holds
an earlier artifact of the model.

The work is done in a hidden folder on its disk, so that the output appears whole or not at all.
"""

import hashlib
import json
import os
import signal
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from onnxkiln.cli.failures import WrongUsage
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.model_id import model_name, real_path, upload_hash, upload_name
from onnxkiln_workers.jobs.storage.scratch import claimed_folder, sweep

_REPORT = "report.json"
_PREFIX = ".onnxkiln-staging-"
_INTERRUPTIONS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def check_output(
    output: Path, model_id: str | None, sources: Iterable[Path], staging: Path | None = None
) -> None:
    """Before the work. `sources` are the model's files or its folder, if they lie here.

    Without a `model_id`, the artifact of any model passes.
    """
    if any(place.is_relative_to(output) for file in sources for place in (file, real_path(file))):
        raise KilnError(
            ErrorCode.OUTPUT_NOT_EMPTY,
            f"{output} is or holds the model itself. Give -o another folder.",
        )
    with writing_to(output):
        _sweep_staging(output)
        _replaceable_entries(output, model_id, staging)


def _sweep_staging(folder: Path) -> None:
    """Remove what a run left there when the power failed."""
    sweep(folder, _PREFIX + "*")


@contextmanager
def writing_to(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WrongUsage(
            ErrorCode.NOT_WRITABLE,
            f"Cannot write to {output} ({error.strerror}). Choose another place with -o.",
        ) from error


@contextmanager
def staging_folder(folder: Path) -> Iterator[Path]:
    """A folder inside `folder` or, while that does not exist, inside its nearest ancestor."""
    for number in _INTERRUPTIONS:
        if signal.getsignal(number) is not signal.SIG_IGN:  # As `nohup` leaves SIGHUP.
            signal.signal(number, _interrupt)
    with ExitStack() as stack:
        with writing_to(folder):
            nearest = next(path for path in (folder, *folder.parents) if path.exists())
            _sweep_staging(nearest)
            staging = stack.enter_context(claimed_folder(nearest / (_PREFIX + uuid.uuid4().hex)))
        yield staging


def ignore_interruptions() -> None:
    """From here to the exit it is only renaming and tidying, which must not be cut short."""
    for number in _INTERRUPTIONS:
        signal.signal(number, signal.SIG_IGN)


def _interrupt(number: int, frame: object) -> None:
    ignore_interruptions()
    raise SystemExit(128 + number)


def _replaceable_entries(output: Path, model_id: str | None, staging: Path | None) -> list[Path]:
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
    earlier = _replaceable_entries(output, model_id, staging)  # Again: the run took a while.
    replaced = staging / "replaced"
    replaced.mkdir()
    for entry in earlier:
        entry.rename(replaced / entry.name)
    for entry in sorted(artifact.iterdir(), key=lambda entry: entry.name == _REPORT):
        entry.rename(output / entry.name)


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
