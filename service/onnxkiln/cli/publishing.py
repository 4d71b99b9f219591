"""`onnxkiln publish`: push an artifact that is already in a folder."""

from pathlib import Path

import typer

from onnxkiln.library.failures import WrongUsage
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.model_id import parse_repository, real_path
from onnxkiln_workers.contract.progress import Log, Progress
from onnxkiln_workers.jobs.publish.local import publish_folder
from onnxkiln_workers.reporting.captions import printable


def run_publish(folder: Path, repository: str) -> None:
    try:
        repository = parse_repository(repository)
    except ValueError as error:
        raise WrongUsage(ErrorCode.INVALID_VALUE, str(error)) from None
    try:
        publication = publish_folder(real_path(folder), repository, _show)
    except KilnError as error:
        if error.code == ErrorCode.PUBLISH_FAILED:
            raise
        raise WrongUsage(error.code, error.message) from None
    typer.echo(publication.url)


def _show(progress: Progress) -> None:
    if isinstance(progress, Log):
        kind = "warning: " if progress.level == "warning" else ""
        typer.echo(f"  {kind}{printable(progress.message)}", err=True)
