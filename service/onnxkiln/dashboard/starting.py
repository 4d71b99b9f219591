"""Between the form and a job: hold it to this service's rules, and start it only once."""

from fastapi import Response

from onnxkiln.dashboard import form
from onnxkiln.dashboard.form_mistakes import mistakes_in
from onnxkiln.dashboard.rendering import go_to
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.job import Upload
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.jobs.deployment import Deployment
from onnxkiln_workers.jobs.queue.heartbeats import require_worker_for
from onnxkiln_workers.jobs.submit.job_store import JobStore
from onnxkiln_workers.jobs.submit.submission import Submission, admit_request
from onnxkiln_workers.samples import require_column, require_labels

_UNSENT = "unsent"  # In place of an upload's id.


def preview(
    values: form.Values, deployment: Deployment, with_files: bool = False
) -> form.Submission:
    """Of a form that is being filled: it may lack its model, and its files are not here yet."""
    unsent = {"upload": _UNSENT} if with_files else {}
    return check({"model_id": "ORG/MODEL", **values, **unsent}, deployment)


def check(values: form.Values, deployment: Deployment) -> form.Submission:
    """The form with every mistake that shows without storing anything or asking the Hub."""
    submission = form.read_form(values)
    mistakes = {}
    upload = kept_upload(values, deployment.jobs)
    if not upload and values.get("upload", _UNSENT) != _UNSENT:
        mistakes["files"] = "The earlier samples are no longer stored. Upload them again."
    if request := submission.request:
        try:
            admit_request(request, deployment.settings)
            require_worker_for(deployment.engine, request.provider)
            if "upload" not in values:
                require_labels(request.accuracy, None)
            elif upload and request.text_column:
                require_column(request.text_column, upload.sample_file)
        except KilnError as error:
            mistakes |= mistakes_in(error, values)
    return submission.with_mistakes(mistakes)


def kept_upload(values: form.Values, jobs: JobStore) -> Upload | None:
    try:
        return jobs.uploads.get(values["upload"]) if "upload" in values else None
    except KilnError as error:
        if error.code != ErrorCode.SAMPLES_NOT_FOUND:
            raise
        return None


def start_once(jobs: JobStore, request: OptimizeRequest, values: form.Values) -> Response:
    """Lead to the job. The same request from the same page leads to the first one again."""
    key = f"form {values['once']} {request.model_dump_json()}" if "once" in values else None
    while not (started := jobs.submit_all([Submission(request)], key).jobs):
        key = f"{key} again"  # That job has been deleted.
    return go_to(f"/ui/jobs/{started[0].id}")
