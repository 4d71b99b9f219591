"""The `/samples` and `/models` routes: users' files, which a request then names by an id."""

import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser

from onnxkiln.api.bodies import BodyLimit, stream_body
from onnxkiln.api.problems import documented
from onnxkiln.api.state import Jobs
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.job import ModelUpload, Upload
from onnxkiln_workers.contract.samples import MAX_COLUMN, TEXT_COLUMN
from onnxkiln_workers.contract.settings import Settings, variable
from onnxkiln_workers.jobs.storage.model_archive import OpenFile
from onnxkiln_workers.jobs.storage.uploads import naming_a_full_disk

# A folder that is sent whole brings hidden files along, which are no samples.
_FILES_PER_SAMPLE = 2
_FILE = {"type": "string", "format": "binary"}
_FILES = {"type": "array", "items": _FILE, "minItems": 1}


def _body(**fields: Any) -> dict[str, Any]:
    form = {"type": "object", "properties": {"files": _FILES, **fields}, "required": ["files"]}
    content = {
        "multipart/form-data": {"schema": form},
        "application/octet-stream": {"schema": _FILE},
    }
    return {"required": True, "content": content}


@dataclass(frozen=True)
class _Limits:
    size: BodyLimit
    count: str
    invalid: ErrorCode
    example: str
    fields: tuple[str, ...] = ()  # of its form, beside the files


_SAMPLES = _Limits(
    "max_samples_bytes", "max_samples", ErrorCode.INVALID_SAMPLES, "samples.txt", ("text_column",)
)
_MODEL = _Limits("max_upload_bytes", "max_upload_files", ErrorCode.INVALID_UPLOAD, "model.onnx")

router = APIRouter()


@router.post(
    "/samples",
    tags=["samples"],
    summary="Upload samples",
    status_code=201,
    response_description="What was understood. `id` is for a request's `samples`.",
    responses=documented(
        ErrorCode.MALFORMED_REQUEST,
        ErrorCode.REQUEST_TOO_LARGE,
        ErrorCode.INVALID_SAMPLES,
        ErrorCode.DISK_FULL,
    ),
    openapi_extra={
        "requestBody": _body(text_column={"type": "string", "description": TEXT_COLUMN})
    },
)
async def upload_samples(
    request: Request,
    response: Response,
    jobs: Jobs,
    text_column: Annotated[
        str | None,
        Query(max_length=MAX_COLUMN, description=f"{TEXT_COLUMN} May also be a field of the form."),
    ] = None,
) -> Upload:
    """One file of texts (lines, JSON Lines, CSV or TSV), several images or clips, or a zip."""
    async with _read_files(request, _SAMPLES, raw_name="") as (sent, fields):
        files = await run_in_threadpool(lambda: [(name, file.read()) for name, file in sent])
    upload = await run_in_threadpool(
        jobs.uploads.add, files, fields.get("text_column") or text_column
    )
    response.headers["Location"] = f"/samples/{upload.id}"
    return upload


@router.get(
    "/samples/{id}",
    tags=["samples"],
    summary="Describe an upload",
    responses=documented(ErrorCode.SAMPLES_NOT_FOUND),
)
def read_upload(id: str, jobs: Jobs) -> Upload:
    return jobs.uploads.get(id)


@router.post(
    "/models",
    tags=["models"],
    summary="Upload an ONNX model",
    status_code=201,
    response_description="`id` is for a request's `model_id`.",
    responses=documented(
        ErrorCode.MALFORMED_REQUEST,
        ErrorCode.REQUEST_TOO_LARGE,
        ErrorCode.INVALID_UPLOAD,
        ErrorCode.LIMIT_EXCEEDED,
        ErrorCode.DISK_FULL,
    ),
    openapi_extra={"requestBody": _body()},
)
async def upload_model(request: Request, response: Response, jobs: Jobs) -> ModelUpload:
    """An `.onnx` file with its external data, and perhaps a config and a tokenizer, each under its
    relative path; or one zip of their folder."""
    async with _read_files(request, _MODEL, raw_name="model.zip") as (files, _):
        upload = await run_in_threadpool(jobs.uploads.add_model, files)
    response.headers["Location"] = f"/models/{quote(upload.id, safe='/:')}"
    return upload


@router.get(
    "/models/{id:path}",
    tags=["models"],
    summary="Describe an uploaded model",
    responses=documented(ErrorCode.MODEL_NOT_FOUND),
)
def read_uploaded_model(id: str, jobs: Jobs) -> ModelUpload:
    return jobs.uploads.get_model(id)


class _WholeForm(MultiPartParser):
    """Starlette's parser, which alone would drop a last part that was cut, and say nothing."""

    complete = False
    # Of each file, before it goes to disk. A model may have hundreds.
    spool_max_size = 64 << 10

    def on_end(self) -> None:
        self.complete = True


@asynccontextmanager
async def _reading_form(request: Request, limits: _Limits) -> AsyncIterator[FormData]:
    """A multipart form within the limits of what it holds. Its files close with the block."""
    settings: Settings = request.app.state.deployment.settings
    count = getattr(settings, limits.count)
    parser = _WholeForm(
        request.headers,
        stream_body(request, limits.size),  # type: ignore[arg-type]
        max_files=count * (_FILES_PER_SAMPLE if limits is _SAMPLES else 1),
        max_part_size=settings.max_request_bytes,
    )
    try:
        with naming_a_full_disk():
            form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        if str(error).startswith("Too many files"):
            raise KilnError(
                ErrorCode.INVALID_SAMPLES if limits is _SAMPLES else ErrorCode.LIMIT_EXCEEDED,
                f"There are more files than the limit of {count:,}. Send fewer, or raise "
                f"{variable(limits.count)}.",
            ) from None
        raise _malformed(str(error).rstrip("."), limits) from None
    try:
        if not parser.complete:
            raise _malformed("it ends before its last boundary", limits)
        yield form
    finally:
        await form.close()


async def read_multipart(request: Request) -> tuple[list[tuple[str, str]], list[tuple[str, bytes]]]:
    """The form's fields with their values, and its files' names with their contents."""
    async with _reading_form(request, _SAMPLES) as form:
        parts = form.multi_items()
        fields = [(name, part) for name, part in parts if isinstance(part, str)]
        files = [part for _, part in parts if not isinstance(part, str)]
        return fields, [(file.filename or "", await file.read()) for file in files]


@asynccontextmanager
async def _read_files(
    request: Request, limits: _Limits, raw_name: str
) -> AsyncIterator[tuple[list[OpenFile], dict[str, str]]]:
    """Those of a form, with its fields; or the body as one file."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/"):
        with naming_a_full_disk(), tempfile.TemporaryFile() as file:
            async for chunk in stream_body(request, limits.size):
                await run_in_threadpool(file.write, chunk)
            file.seek(0)
            yield [(raw_name, file)], {}
        return
    async with _reading_form(request, limits) as form:
        files: list[OpenFile] = []
        fields: dict[str, str] = {}
        for name, part in form.multi_items():
            if not isinstance(part, str):
                files.append((part.filename or "", part.file))
            elif name in limits.fields:
                fields[name] = part
            else:
                raise KilnError(
                    limits.invalid,
                    f"The form's field {name[:80]!r} is no file. Send only "
                    f"{' and '.join(('files', *limits.fields))}; with curl, "
                    f"as -F files=@{limits.example}.",
                )
        yield files, fields


def _malformed(cause: str, limits: _Limits) -> KilnError:
    return KilnError(
        ErrorCode.MALFORMED_REQUEST,
        f"The body is not a valid multipart form ({cause[:200]}). Send it again; with curl, "
        f"as -F files=@{limits.example}.",
    )
