"""The `/samples` and `/models` routes: users' files, which a request then names by an id."""

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.formparsers import MultiPartException, MultiPartParser

from onnxkiln.api.bodies import read_body, stream_body
from onnxkiln.api.problems import documented
from onnxkiln.api.state import Jobs
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.job import Upload
from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.jobs.storage.uploads import naming_a_full_disk

# A folder that is sent whole brings hidden files along, which are no samples.
_FILES_PER_SAMPLE = 2
_FILE = {"type": "string", "format": "binary"}
_FILES = {"type": "array", "items": _FILE, "minItems": 1}
_BODY = {
    "required": True,
    "content": {
        "multipart/form-data": {
            "schema": {"type": "object", "properties": {"files": _FILES}, "required": ["files"]}
        },
        "application/octet-stream": {"schema": _FILE},
    },
}

router = APIRouter(prefix="/samples", tags=["samples"])


@router.post(
    "",
    summary="Upload samples",
    status_code=201,
    response_description="What was understood. `id` is for a request's `samples`.",
    responses=documented(
        ErrorCode.MALFORMED_REQUEST,
        ErrorCode.REQUEST_TOO_LARGE,
        ErrorCode.INVALID_SAMPLES,
        ErrorCode.DISK_FULL,
    ),
    openapi_extra={"requestBody": _BODY},
)
async def upload_samples(request: Request, response: Response, jobs: Jobs) -> Upload:
    """One file of texts (lines, JSON Lines, CSV or TSV), several images or clips, or a zip."""
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        fields, files = await read_multipart(request)
        if fields:
            raise KilnError(
                ErrorCode.INVALID_SAMPLES,
                f"The form's field {fields[0][0][:80]!r} is no file. Send only files; with curl, "
                "as -F files=@samples.txt.",
            )
    else:
        files = [("", await read_body(request, "max_samples_bytes"))]
    upload = await run_in_threadpool(jobs.uploads.add, files)
    response.headers["Location"] = f"/samples/{upload.id}"
    return upload


@router.get(
    "/{id}", summary="Describe an upload", responses=documented(ErrorCode.SAMPLES_NOT_FOUND)
)
def read_upload(id: str, jobs: Jobs) -> Upload:
    return jobs.uploads.get(id)


class _WholeForm(MultiPartParser):
    """Starlette's parser, which alone would drop a last part that was cut, and say nothing."""

    complete = False

    def on_end(self) -> None:
        self.complete = True


async def read_multipart(request: Request) -> tuple[list[tuple[str, str]], list[tuple[str, bytes]]]:
    """The form's fields with their values, and its files' names with their contents."""
    settings: Settings = request.app.state.deployment.settings
    parser = _WholeForm(
        request.headers,
        stream_body(request, "max_samples_bytes"),  # type: ignore[arg-type]
        max_files=_FILES_PER_SAMPLE * settings.max_samples,
        max_part_size=settings.max_request_bytes,
    )
    try:
        with naming_a_full_disk():  # Large files wait in temporary ones.
            form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        if str(error).startswith("Too many files"):
            raise KilnError(
                ErrorCode.INVALID_SAMPLES,
                f"There are more files than the limit of {settings.max_samples:,} samples. "
                "Send fewer, or raise ONNXKILN_MAX_SAMPLES.",
            ) from None
        raise _malformed(str(error).rstrip(".")) from None
    try:
        if not parser.complete:
            raise _malformed("it ends before its last boundary")
        fields, files = [], []
        for name, part in form.multi_items():
            if isinstance(part, str):
                fields.append((name, part))
            else:
                files.append((part.filename or "", await part.read()))
        return fields, files
    finally:
        await form.close()


def _malformed(cause: str) -> KilnError:
    return KilnError(
        ErrorCode.MALFORMED_REQUEST,
        f"The body is not a valid multipart form ({cause[:200]}). Send it again; with curl, "
        "as -F files=@samples.txt.",
    )
