"""`onnxkiln submit`: start a job on a service and, if asked, see it through."""

import json
import math
import os
import re
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer
from pydantic import ValidationError

from onnxkiln.cli.client import Client, RemoteJob, connect, tolerant
from onnxkiln.cli.failures import checking_usage, missed_gates
from onnxkiln.cli.output_folder import (
    check_destination,
    check_output,
    ignore_interruptions,
    publish,
    staging_folder,
    write_markdown,
)
from onnxkiln.cli.progress import showing_progress
from onnxkiln.cli.unpacking import unpack
from onnxkiln.cli.uploads import model_files, upload_or_id
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.model_id import beside_link, is_graph, is_local, real_path
from onnxkiln_workers.contract.progress import Log
from onnxkiln_workers.contract.report import Report
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.urls import parse_base_url
from onnxkiln_workers.contract.validation import validate
from onnxkiln_workers.reporting.markdown import render
from onnxkiln_workers.reporting.summary import summarize


@dataclass
class _Progress:
    """How far it got, which is shown however it ends."""

    job: RemoteJob | None = None
    report: bytes | None = None
    files: Path | None = None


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
    with checking_usage():
        request = validate(OptimizeRequest, {**fields, "model_id": _locate(model), "samples": None})
        url, key = _base_url(url), _api_key()
        if math.isnan(reconnect_seconds):
            raise KilnError(ErrorCode.INVALID_VALUE, "Give --reconnect-seconds a number.")
        files = model_files(request)
        check_destination(markdown, output, files.values())
        if output:  # An upload's name is not known yet.
            check_output(output, None if files else request.model_id, files.values())
        samples = None if fields["samples"] is None else upload_or_id(fields["samples"])

    got, waits = _Progress(), bool(wait or output or markdown)
    with ExitStack() as stack:
        staging = output and stack.enter_context(staging_folder(output))
        emit = stack.enter_context(showing_progress())
        client = stack.enter_context(connect(url, key, reconnect_seconds, emit))
        if not is_local(request.model_id) and os.path.isdir(model) and real_path(model) != output:  # noqa: PTH112
            hint = f"{model} is taken as a Hub id. For the folder here, write ./{model}."
            emit(Log(level="warning", message=hint))
        try:
            if files:
                request = request.model_copy(update={"model_id": client.upload_model(files)})
            if files and output:
                with checking_usage():
                    check_output(output, request.model_id, (), staging)
            # Without the defaults, of which an older service may not know every one.
            body = request.model_dump(mode="json", exclude_defaults=True)
            if samples:
                body["samples"] = samples if isinstance(samples, str) else client.upload(*samples)
            job = got.job = client.submit(body)
            place = f", at place {job.queue_position} in the queue" if job.queue_position else ""
            emit(Log(message=f"Job {job.id}{place}: {_page(url, job)}"))
            failure = None
            if waits:
                failure = _see_through(client, job.id, got)
            if output and staging and got.job.status == "succeeded":
                client.download(job.id, staging / "artifact.zip")
                unpack(staging / "artifact.zip", got.report or b"", staging / "out")
                ignore_interruptions()
                publish(staging / "out", output, request.model_id, staging)
                got.files = output
        except KilnError as error:
            failure = error

    report = _readable(got.report)
    if got.job:
        _print(got.job, report, got.files, as_json, waits)
    if markdown:
        gates, page = (got.job.gates, _page(url, got.job)) if got.job else ([], None)
        reused_from = got.job.reused_from if got.job else None
        content = render(request.model_id, report, gates, failure, page, reused_from)
        write_markdown(markdown, content)
    if failure:
        raise failure


def _see_through(client: Client, job_id: str, got: _Progress) -> KilnError | None:
    job = got.job = client.wait(job_id)
    if job.links.get("report"):
        got.report = client.report(job_id)
    if job.error:
        return job.error.as_error()
    if job.status != "succeeded":
        return KilnError(ErrorCode.JOB_CANCELLED, f"The job was {job.status}. Submit it again.")
    return None if job.verdict == "passed" else missed_gates(job.gates)


def _print(
    job: RemoteJob, report: Report | None, files: Path | None, as_json: bool, waited: bool
) -> None:
    if report or (job.gates and waited):
        typer.echo(summarize(report, files, job.gates, job.reused_from), err=as_json)
    if as_json:
        typer.echo(json.dumps(json.loads(job.text), indent=2))
    elif not waited or job.finished_at is None:  # A reused job has ended when it is made.
        typer.echo(job.id)


def _readable(report: bytes | None) -> Report | None:
    """A report of another `schema_version` cannot be shown. The verdict stands."""
    with suppress(ValidationError):
        return tolerant(Report).model_validate_json(report) if report else None
    typer.echo("The report is of a newer onnxkiln; upgrade to see its summary.", err=True)
    return None


def _page(url: str, job: RemoteJob) -> str:
    return f"{url}/ui/jobs/{job.id}"


def _locate(model: str) -> str:
    """Only an .onnx file, or what is written as a path, is one: `gpt2` is always the Hub's."""
    if is_graph(model) and os.path.isfile(real_path(model)):  # noqa: PTH113
        return str(beside_link(model))
    return str(real_path(model)) if model.startswith(("./", "../", "~")) or model == "." else model


def _base_url(text: str) -> str:
    try:
        return parse_base_url(text)
    except ValueError as error:
        raise KilnError(ErrorCode.INVALID_VALUE, f"--url: {error}") from None


def _api_key() -> str:
    key = os.environ.get("ONNXKILN_API_KEY", "").strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise KilnError(
            ErrorCode.INVALID_SETTING,
            "ONNXKILN_API_KEY is wrong: it should be one key, of ASCII without spaces.",
        )
    return key
