"""Publish a folder on this machine, with its user's token."""

import os
import re
import shlex
import time
from pathlib import Path

from huggingface_hub import get_token
from tenacity import RetryCallState, Retrying, retry_if_exception

from onnxkiln_workers.contract.background import in_background
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.job import Publication
from onnxkiln_workers.contract.progress import Emit, Log
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.checkpoint import hub_faults
from onnxkiln_workers.jobs.publish.admission import TOKEN, expected_folder
from onnxkiln_workers.jobs.publish.destination import ANSWER_SECONDS, Destination, Head
from onnxkiln_workers.jobs.publish.faults import PushFailed
from onnxkiln_workers.jobs.publish.ownership import RECORD, foreign_files, refuse_clashes, within
from onnxkiln_workers.jobs.publish.push import REPORT, push, read_artifact
from onnxkiln_workers.reporting.publication import describe


def check_push(request: OptimizeRequest, emit: Emit) -> None:
    """Before the long work: raise what would keep its result from the Hub. It changes nothing."""
    assert request.publish is not None
    folder, to = expected_folder(request, request.publish), _destination(request.publish)
    graph = "onnx/model.onnx" if request.target == "transformers.js" else "model.onnx"
    try:
        # Once more only: mostly there is no network, and that should be said soon.
        head = _retrying(emit, pauses=1)(_look, to)
        foreign = foreign_files(head.files, head.record) if head else set()
        certain = {RECORD, within(folder, REPORT), within(folder, graph)}
        refuse_clashes(foreign & certain, head.record if head else None)
    except PushFailed as error:
        message = f"Cannot publish to {to.repository}. {error.message}"
        raise KilnError(ErrorCode.PUBLISH_NOT_ALLOWED, message) from None
    if (config := within(folder, "config.json")) in foreign:
        warning = (
            f"{to.repository} has a {config} that onnxkiln did not push. Unless the artifact's is "
            "the same, the push will be refused."
        )
        emit(Log(level="warning", message=warning))


def publish_folder(folder: Path, repository: str, emit: Emit) -> Publication:
    to, artifact = _destination(repository), read_artifact(folder)
    emit(Log(message=describe(Publication(repository=repository, status="pending"))))
    retrying = _retrying(emit, len(hub_faults.PAUSES_SECONDS))
    command = shlex.join(["onnxkiln", "publish", str(folder), repository])
    advice = f"The artifact stays; to try again, run: {command}"
    try:
        pushed = retrying(push, artifact, to)
    except KilnError as error:
        message = f"Not published to {repository}. {error.message} {advice}"
        raise KilnError(ErrorCode.PUBLISH_FAILED, message) from None
    except (KeyboardInterrupt, SystemExit):
        emit(Log(level="warning", message=f"The push was interrupted. {advice}"))
        raise
    publication = Publication(
        repository=repository,
        status="published",
        attempts=retrying.statistics["attempt_number"],
        **pushed.model_dump(exclude={"committed"}),
    )
    for note in publication.notes:
        emit(Log(level="warning", message=note))
    emit(Log(message=describe(publication)))
    return publication


def _destination(repository: str) -> Destination:
    name = next((name for name in (TOKEN, "HF_TOKEN") if os.environ.get(name, "").strip()), None)
    token = os.environ[name].strip() if name else get_token()
    if token and re.fullmatch(r"[!-~]+", token):
        return Destination(repository, token, name or "the saved token")
    raise KilnError(
        ErrorCode.PUBLISH_NOT_ALLOWED,
        f"Publishing needs a Hub token that may write to {repository}, of ASCII without spaces. "
        f"Set {name or 'HF_TOKEN'} to one" + ("." if name else ", or run `hf auth login`."),
    )


def _look(to: Destination) -> Head | None:
    def look() -> Head | None:
        head = to.head()
        to.require_access(exists=head is not None)
        return head

    with to.explaining():  # The Hub's client sets no time limit on most of its calls.
        return in_background(look).result(ANSWER_SECONDS)


def _retrying(emit: Emit, pauses: int) -> Retrying:
    def failure(state: RetryCallState) -> PushFailed:
        error = state.outcome and state.outcome.exception()
        assert isinstance(error, PushFailed)
        return error

    def pause(state: RetryCallState) -> float:
        usual = (*hub_faults.PAUSES_SECONDS, 0)[state.attempt_number - 1]
        return max(usual, failure(state).wait_seconds)

    def stop(state: RetryCallState) -> bool:
        too_long = state.upcoming_sleep > hub_faults.LONGEST_WAIT_SECONDS
        return state.attempt_number > pauses or too_long

    def warn(state: RetryCallState) -> None:
        notice = f"{failure(state).message} Trying again in {state.upcoming_sleep:.0f} s."
        emit(Log(level="warning", message=notice))

    return Retrying(
        retry=retry_if_exception(lambda error: getattr(error, "retry", None) == "soon"),
        wait=pause,
        stop=stop,
        before_sleep=warn,
        sleep=time.sleep,
        reraise=True,
    )
