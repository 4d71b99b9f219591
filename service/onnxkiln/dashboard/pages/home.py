"""The first page: the submit form above the list of jobs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, get_args

from fastapi import Depends, Request, Response

from onnxkiln.api.state import Deployed
from onnxkiln.api.uploads import read_multipart
from onnxkiln.dashboard import form
from onnxkiln.dashboard.commands import submit_command
from onnxkiln.dashboard.rendering import go_to, page_router, render
from onnxkiln_workers.contract.accuracy import BOUND_NAMES, DISTANCES, RequestedPrecision
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.graphs import PASS_NAMES
from onnxkiln_workers.contract.job import Upload
from onnxkiln_workers.contract.task_names import TASKS
from onnxkiln_workers.jobs.db.listing import JobFilter
from onnxkiln_workers.jobs.deployment import Deployment
from onnxkiln_workers.jobs.queue.heartbeats import living_workers
from onnxkiln_workers.jobs.submit.job_store import JobStore

PAGE_SIZE = 25
EXAMPLES = {
    "sentence-transformers/all-MiniLM-L6-v2": "Sentence embeddings",
    "distilbert/distilgpt2": "Text generation",
    "google-t5/t5-small": "Translation and summaries",
    "openai/whisper-tiny": "Speech recognition",
}
# By their value in the address: the label, the statuses and the verdict.
FILTERS: dict[str, tuple[str, Any, Any]] = {
    "": ("All", (), None),
    "active": ("Active", ("queued", "running"), None),
    "succeeded": ("Succeeded", ("succeeded",), None),
    "missed": ("Missed a gate", ("succeeded",), "failed"),
    "failed": ("Failed", ("failed",), None),
    "cancelled": ("Cancelled", ("cancelled",), None),
}

_Sent = tuple[form.Values, list[tuple[str, bytes]]]

router = page_router()


async def _posted(request: Request) -> _Sent:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return await form.posted(request), []
    fields, files = await read_multipart(request)
    # A file field in which nothing was chosen is sent as a file without a name.
    return form.filled(fields), [(name, data) for name, data in files if name or data]


@router.get("/")
def show_home(request: Request, deployment: Deployed, edit: str = "", model: str = "") -> Response:
    values = {**form.BLANK, "model_id": model} if model else form.BLANK
    if edit:
        values = form.fill_form(deployment.jobs.get(edit).request)
    return _page(request, deployment, values, replace(form.read_form(values), mistakes={}))


@router.post("/")
def submit(
    request: Request, deployment: Deployed, sent: Annotated[_Sent, Depends(_posted)]
) -> Response:
    """A browser never fills a file field again. So files are stored even if the rest of the form
    is wrong, and the form that comes back names their upload."""
    (values, files), refusal = sent, None
    try:
        values = {**values, "upload": deployment.jobs.uploads.add(files).id} if files else values
    except KilnError as error:
        refusal = error.message
    submission = form.read_form(values)
    if refusal:
        submission = replace(submission, mistakes=submission.mistakes | {"files": refusal})
    elif submission.request:
        try:
            return go_to(f"/ui/jobs/{deployment.jobs.submit(submission.request).id}")
        except KilnError as error:
            submission = replace(submission, mistakes=form.mistakes_in(error))
    return _page(request, deployment, values, submission)


@router.post("/ui/command")
def command(request: Request, values: form.Posted) -> dict[str, str]:
    """The form as it is now, as `curl`."""
    files = values["files"].split("/") if "files" in values else []  # No name holds a slash.
    return {"command": _command(request, form.read_form(values), files)}


def _command(request: Request, submission: form.Submission, files: Sequence[str] = ()) -> str:
    return submit_command(request, {"model_id": "ORG/MODEL", **submission.body}, files)


def _kept_upload(values: form.Values, jobs: JobStore) -> tuple[Upload | None, str | None]:
    """The upload that the form names, or why it cannot be used."""
    try:
        return jobs.uploads.get(values["upload"]) if "upload" in values else None, None
    except KilnError as error:
        if error.code != ErrorCode.SAMPLES_NOT_FOUND:
            raise
        return None, "The earlier samples are no longer stored. Upload them again."


def _page(
    request: Request, deployment: Deployment, values: form.Values, submission: form.Submission
) -> Response:
    query = request.query_params
    search, cursor = query.get("q", "").strip()[:200], query.get("cursor") or None
    shown = query.get("show", "") if query.get("show") in FILTERS else ""
    _, statuses, verdict = FILTERS[shown]
    wanted = JobFilter(status=statuses, verdict=verdict, q=search, cursor=cursor, limit=PAGE_SIZE)
    upload, gone = _kept_upload(values, deployment.jobs)
    mistakes = {"files": gone, **submission.mistakes} if gone else submission.mistakes
    return render(
        request,
        "home.html",
        values=values,
        mistakes=mistakes,
        upload=upload,
        settings=deployment.settings,
        unfolded=bool({*submission.body, *mistakes} - {"model_id"}),
        command=_command(request, submission),
        tasks=TASKS,
        precisions=get_args(RequestedPrecision),
        metrics=BOUND_NAMES,
        distances={*DISTANCES, "max_score_drop"},
        passes=PASS_NAMES,
        gate_fields=form.GATE_FIELDS,
        examples=EXAMPLES,
        filters=FILTERS,
        search=search,
        shown=shown,
        cursor=cursor,
        page=deployment.jobs.page(wanted),
        workers=len(living_workers(deployment.engine)),
    )
