"""Work in a hidden folder on the output's disk, so that the output appears whole or not at all."""

import os
import signal
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from onnxkiln.cli.failures import WrongUsage
from onnxkiln_workers.contract.errors import ErrorCode
from onnxkiln_workers.jobs.storage.scratch import claimed_folder, sweep

_PREFIX = ".onnxkiln-staging-"
_INTERRUPTIONS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def real_path(path: Path | str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111  (never raises)


def sweep_staging(folder: Path) -> None:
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
            sweep_staging(nearest)
            staging = stack.enter_context(claimed_folder(nearest / (_PREFIX + uuid.uuid4().hex)))
        yield staging


def ignore_interruptions() -> None:
    """From here to the exit it is only renaming and tidying, which must not be cut short."""
    for number in _INTERRUPTIONS:
        signal.signal(number, signal.SIG_IGN)


def _interrupt(number: int, frame: object) -> None:
    ignore_interruptions()
    raise SystemExit(128 + number)
