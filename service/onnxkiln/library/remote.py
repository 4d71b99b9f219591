"""The steps of a job on a service: check it, send it, see how it ended, fetch its artifact."""

import math
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from pydantic import ValidationError

from onnxkiln.library.connection import Connection, RemoteJob, Service
from onnxkiln.library.failures import checking_usage, missed_gates
from onnxkiln.library.fields import AnyPath, model_text, read_request
from onnxkiln.library.output_folder import move_into_place
from onnxkiln.library.tolerance import parse
from onnxkiln.library.unpacking import unpack
from onnxkiln.library.uploads import model_files, upload_or_id
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.model_id import beside_link, is_graph, is_local, real_path
from onnxkiln_workers.contract.progress import Log
from onnxkiln_workers.contract.report import Report
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.urls import parse_base_url
from onnxkiln_workers.reporting.publication import describe
from onnxkiln_workers.samples.value import NamedFile

_RELATIVE_PATH = re.compile(r"\.\.?[/\\]|~|\.$")


@dataclass(frozen=True)
class Submission:
    """A request in which no mistake was found, and what must be uploaded for it."""

    request: OptimizeRequest
    files: dict[str, Path]
    samples: NamedFile | str | None


def service_at(url: str, key: str | None, reconnect_seconds: float) -> Service:
    """Without a key, ONNXKILN_API_KEY's."""
    named = "ONNXKILN_API_KEY" if key is None else "api_key"
    key = (os.environ.get(named, "") if key is None else key).strip()
    with checking_usage():
        try:
            url = parse_base_url(url)
        except ValueError as error:
            raise KilnError(ErrorCode.INVALID_VALUE, f"The service's URL: {error}") from None
        if not re.fullmatch(r"[!-~]*", key):
            message = f"{named} is wrong: it should be one key, of ASCII without spaces."
            raise KilnError(ErrorCode.INVALID_SETTING, message)
        check_seconds(reconnect_seconds, "--reconnect-seconds (reconnect_seconds in Python)")
    return Service(url, key, reconnect_seconds)


def check_seconds(seconds: float, name: str) -> None:
    if not (isinstance(seconds, int | float) and seconds >= 0):
        raise KilnError(ErrorCode.INVALID_VALUE, f"Give {name} a number, from 0.")


def plan(model: AnyPath, fields: Mapping[str, Any]) -> Submission:
    with checking_usage():
        text = model_text(model)
        path = _path_in(text)
        request, samples = read_request(_model_id_of(path) if path else text, fields)
        files = model_files(path, request) if path else {}
        if path and path.drive and not files:
            raise KilnError(
                ErrorCode.MODEL_NOT_FOUND,
                f"There is no ONNX model to upload at {path}. Give a checkpoint by its Hub id, or "
                "by its path on the server.",
            )
        return Submission(request, files, None if samples is None else upload_or_id(samples))


def upload_model(connection: Connection, submission: Submission) -> str:
    """If there are files to upload. Returns the id by which the service knows the model."""
    files = submission.files
    return connection.upload_model(files) if files else submission.request.model_id


def send(
    connection: Connection, service: Service, submission: Submission, model_id: str
) -> RemoteJob:
    # Without the defaults, of which an older service may not know every one.
    body = submission.request.model_dump(mode="json", exclude_defaults=True)
    if samples := submission.samples:
        column = submission.request.text_column
        body["samples"] = (
            samples if isinstance(samples, str) else connection.upload(*samples, column)
        )
    job = connection.submit(body | {"model_id": model_id})
    place = f", at place {job.queue_position} in the queue" if job.queue_position else ""
    connection.emit(Log(message=f"Job {job.id}{place}: {service.page(job.id)}"))
    return job


def await_push(connection: Connection, job: RemoteJob) -> RemoteJob:
    """It follows the job's end. An upload may take any time, but one that fails is given as long
    as a service that is away."""
    failing_since, said = math.inf, None
    while (push := job.publication) and push.status == "pending":
        if (line := describe(push)) != said:
            connection.emit(Log(level="warning" if push.error else "info", message=line))
            said = line
        if push.error:
            failing_since = min(failing_since, time.monotonic())
        if time.monotonic() - failing_since >= connection.reconnect_seconds:
            return job
        connection.pause(f"Job {job.id} is still being published.")
        job = connection.job(job.id)
    if push and push.status in ("published", "superseded"):
        for note in push.notes:
            connection.emit(Log(level="warning", message=note))
        is_there = push.status == "published"
        connection.emit(Log(level="info" if is_there else "warning", message=describe(push)))
    return job


def run_failure(job: RemoteJob) -> KilnError | None:
    """Why a job that has ended has no artifact."""
    if job.error:
        return job.error.as_error()
    if job.status != "succeeded":
        return KilnError(ErrorCode.JOB_CANCELLED, f"The job was {job.status}. Submit it again.")
    return None


def failure(job: RemoteJob) -> KilnError | None:
    if error := run_failure(job):
        return error
    if job.verdict != "passed":
        return missed_gates(job.gates)
    if job.publication and job.publication.status in ("failed", "pending"):
        return KilnError(ErrorCode.PUBLISH_FAILED, describe(job.publication))
    return None


def readable(report: bytes) -> Report | None:
    """None for one of another `schema_version`."""
    try:
        return parse(Report, report)
    except ValidationError:
        return None


def download(
    connection: Connection, job: RemoteJob, report: bytes, output: Path, staging: Path
) -> None:
    connection.download(job.id, staging / "artifact.zip")
    unpack(staging / "artifact.zip", report, staging / "out")
    move_into_place(staging / "out", output, job.request["model_id"], staging)


def _path_in(model: str) -> Path | None:
    """Only an .onnx file, or what is written as a path, is one: `gpt2` is always the Hub's."""
    if is_graph(model) and os.path.isfile(real_path(model)):  # noqa: PTH113
        return beside_link(model)
    if _RELATIVE_PATH.match(model) or Path(model).drive:
        return real_path(model)
    return Path(model.strip()) if is_local(model.strip()) else None


def _model_id_of(path: PurePath) -> str:
    """A request takes only a POSIX path. One with a drive stands in until its upload has an id."""
    return f"/{path.as_posix()}" if path.drive else path.as_posix()
