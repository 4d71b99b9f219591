"""What a finished run prints on standard output."""

from pathlib import Path
from typing import NoReturn

import typer

from service.cli.summary import summarize
from workers.contract.errors import KilnError
from workers.contract.orders import Failed
from workers.contract.report import Report, RewriteReport


def print_report(report: Report | RewriteReport, output: Path | None, as_json: bool) -> None:
    typer.echo(summarize(report, output), err=as_json)
    if as_json:
        typer.echo(report.model_dump_json(indent=2).encode())  # UTF-8, whatever the locale.


def raise_failure(result: Failed, as_json: bool) -> NoReturn:
    if result.report is not None:
        print_report(result.report, None, as_json)
    raise KilnError(result.error.code, result.error.message)
