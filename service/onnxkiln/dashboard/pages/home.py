"""The first page: the submit form above the list of jobs."""

import secrets
from collections.abc import Sequence
from typing import Annotated, Any, get_args

from fastapi import Depends, Request, Response

from onnxkiln.api.state import Deployed
from onnxkiln.api.uploads import read_multipart
from onnxkiln.dashboard import form
from onnxkiln.dashboard.commands import submit_command
from onnxkiln.dashboard.form_fields import GATE_FIELDS, LABELS
from onnxkiln.dashboard.form_mistakes import mistakes_in, with_labels
from onnxkiln.dashboard.rendering import page_router, render
from onnxkiln.dashboard.starting import check, kept_upload, preview, start_once
from onnxkiln_workers.contract.accuracy import BOUND_NAMES, DISTANCES, RequestedPrecision
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.graphs import PASS_NAMES
from onnxkiln_workers.contract.task_names import TASKS
from onnxkiln_workers.jobs.db.listing import JobFilter
from onnxkiln_workers.jobs.deployment import Deployment
from onnxkiln_workers.jobs.queue.heartbeats import living_workers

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
    values, notice = {**form.BLANK, "model_id": model} if model else form.BLANK, None
    if "refresh" in request.query_params:  # Only the list is taken from it.
        values = form.BLANK
    elif edit:
        try:
            values = form.fill_form(deployment.jobs.get(edit).request)
        except KilnError as error:
            if error.code != ErrorCode.JOB_NOT_FOUND:
                raise
            notice = "The job to edit is not there. It may have been deleted."
    return _page(request, deployment, values, preview(values, deployment), notice)


@router.post("/")
def submit(
    request: Request, deployment: Deployed, sent: Annotated[_Sent, Depends(_posted)]
) -> Response:
    """A browser never fills a file field again. So files are stored even if the rest of the form
    is wrong, and the form that comes back names their upload."""
    values, files = sent
    if "example" in values:
        values = {**values, "model_id": values["example"]}
    if files:
        try:
            upload = deployment.jobs.uploads.add(files, values.get("text_column"))
        except KilnError as error:
            submission = preview(values, deployment, with_files=True)
            refused = submission.with_mistakes({"files": with_labels(error.message)})
            return _page(request, deployment, values, refused)
        values = {**values, "upload": upload.id}
    submission = check(values, deployment)
    if submission.request:
        try:
            return start_once(deployment.jobs, submission.request, values)
        except KilnError as error:
            submission = submission.with_mistakes(mistakes_in(error, values))
    return _page(request, deployment, values, submission)


@router.post("/ui/command")
def command(request: Request, deployment: Deployed, values: form.Posted) -> dict[str, Any]:
    """The form as it is now: as `curl`, or its mistakes."""
    files = values["files"].split("/") if "files" in values else []  # No name holds a slash.
    submission = preview(values, deployment, with_files=bool(files))
    return {
        "command": _command(request, submission, files),
        "mistakes": submission.mistakes,
        "workloads": submission.workload_names,
    }


def _command(request: Request, submission: form.Submission, files: Sequence[str] = ()) -> str:
    """Empty with a mistake, since it would quietly lack that field."""
    return "" if submission.mistakes else submit_command(request, submission.body, files)


def _page(
    request: Request,
    deployment: Deployment,
    values: form.Values,
    submission: form.Submission,
    notice: str | None = None,
) -> Response:
    query = request.query_params
    search, cursor = query.get("q", "").strip()[:200], query.get("cursor") or None
    shown = query.get("show", "") if query.get("show") in FILTERS else ""
    _, statuses, verdict = FILTERS[shown]
    wanted = JobFilter(status=statuses, verdict=verdict, q=search, cursor=cursor, limit=PAGE_SIZE)
    return render(
        request,
        "home.html",
        values=values,
        mistakes=submission.mistakes,
        notice=notice,
        returned=request.method == "POST",
        once=values.get("once") or secrets.token_hex(16),
        labels=LABELS,
        workload_names=submission.workload_names,
        upload=kept_upload(values, deployment.jobs),
        settings=deployment.settings,
        unfolded=bool({*submission.body, *submission.mistakes} - {"model_id"}),
        command=_command(request, submission),
        tasks=TASKS,
        precisions=get_args(RequestedPrecision),
        metrics=BOUND_NAMES,
        distances={*DISTANCES, "max_score_drop"},
        passes=PASS_NAMES,
        gate_fields=GATE_FIELDS,
        examples=EXAMPLES,
        filters=FILTERS,
        search=search,
        shown=shown,
        cursor=cursor,
        page=deployment.jobs.page(wanted),
        workers=len(living_workers(deployment.engine)),
    )
