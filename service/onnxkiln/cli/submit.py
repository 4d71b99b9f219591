"""`onnxkiln submit`: start a job on a service and, if asked, see it through."""

import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import typer

from onnxkiln.cli.markdown_file import check_destination, write_markdown
from onnxkiln.cli.signals import exit_on_signals
from onnxkiln.library import remote
from onnxkiln.library.connection import RemoteJob
from onnxkiln.library.failures import checking_usage
from onnxkiln.library.output_folder import check_output, staging_folder
from onnxkiln.library.progress import showing_progress
from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.contract.model_id import is_local, real_path
from onnxkiln_workers.contract.progress import Log
from onnxkiln_workers.contract.report import Report
from onnxkiln_workers.reporting.markdown import render
from onnxkiln_workers.reporting.summary import summarize


def run_submit(
    model: str,
    fields: dict[str, Any],
    url: str,
    *,
    wait: bool,
    output: Path | None,
    markdown: Path | None,
    reconnect_seconds: float,
    as_json: bool,
) -> None:
    output = output and real_path(output)
    service = remote.service_at(url, None, reconnect_seconds)
    submission = remote.plan(model, fields)
    model_id, sources = submission.request.model_id, submission.files.values()
    with checking_usage():
        check_destination(markdown, output, sources)
        if output:  # An upload's name is not known yet.
            check_output(output, None if sources else model_id, sources)

    waits = bool(wait or output or markdown)
    # How far it got, which is shown however it ends.
    job, report_text, files, failure = None, b"", None, None
    exit_on_signals()
    with ExitStack() as stack:
        staging = output and stack.enter_context(staging_folder(output))
        emit = stack.enter_context(showing_progress())
        connection = stack.enter_context(service.connect(emit))
        if not is_local(model_id) and os.path.isdir(model) and real_path(model) != output:  # noqa: PTH112
            hint = f"{model} is taken as a Hub id. For the folder here, write ./{model}."
            emit(Log(level="warning", message=hint))
        try:
            model_id = remote.upload_model(connection, submission)
            if sources and output:
                with checking_usage():
                    check_output(output, model_id, (), staging)
            job = remote.send(connection, service, submission, model_id)
            if waits:
                job = connection.wait(job.id)
                report_text = connection.report(job.id) if job.links.get("report") else b""
            if output and staging and job.status == "succeeded":
                remote.download(connection, job, report_text, output, staging)
                files = output
            if waits:
                job = remote.await_push(connection, job)
                failure = remote.failure(job)
        except KilnError as error:
            failure = error

    report = remote.readable(report_text)
    if report_text and not report:  # The verdict stands.
        typer.echo("The report is of a newer onnxkiln; upgrade to see its summary.", err=True)
    if job:
        _print(job, report, files, as_json, waits)
    if markdown:
        gates, page = (job.gates, service.page(job.id)) if job else ([], None)
        reused_from = job.reused_from if job else None
        write_markdown(markdown, render(model_id, report, gates, failure, page, reused_from))
    if failure:
        raise failure


def _print(
    job: RemoteJob, report: Report | None, files: Path | None, as_json: bool, waited: bool
) -> None:
    if report or (job.gates and waited):
        typer.echo(summarize(report, files, job.gates, job.reused_from), err=as_json)
    if as_json:
        typer.echo(json.dumps(json.loads(job.text), indent=2))
    elif not waited or job.finished_at is None:  # A reused job has ended when it is made.
        typer.echo(job.id)
