"""Files sent with the submit form.

A browser never fills a file field again. So the files are stored even if the rest of the form is
wrong, and the form that comes back names their upload.
"""

from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request

from onnxkiln.api.uploads import read_multipart
from onnxkiln.dashboard import form
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.job import Upload
from onnxkiln_workers.jobs.submit.job_store import JobStore


@dataclass(frozen=True)
class Sent:
    values: form.Values
    files: list[tuple[str, bytes]] = field(default_factory=list)


async def posted(request: Request) -> Sent:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return Sent(await form.posted(request))
    fields, files = await read_multipart(request)
    # A file field in which nothing was chosen is sent as a file without a name.
    return Sent(form.filled(fields), [(name, data) for name, data in files if name or data])


Posted = Annotated[Sent, Depends(posted)]


def store(sent: Sent, jobs: JobStore) -> tuple[form.Values, str | None]:
    """The form's values, in which new files replace an earlier upload; or why they were refused."""
    if not sent.files:
        return sent.values, None
    try:
        return {**sent.values, "upload": jobs.uploads.add(sent.files).id}, None
    except KilnError as error:
        return sent.values, error.message


def kept(values: form.Values, jobs: JobStore) -> tuple[Upload | None, str | None]:
    """The upload that the form names, or why it cannot be used."""
    try:
        return jobs.uploads.get(values["upload"]) if "upload" in values else None, None
    except KilnError as error:
        if error.code != ErrorCode.SAMPLES_NOT_FOUND:
            raise
        return None, "The earlier samples are no longer stored. Upload them again."
