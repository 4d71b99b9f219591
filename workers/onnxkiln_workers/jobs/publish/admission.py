"""Where an artifact may be published, as far as the request and the settings tell."""

import logging
import os
from fnmatch import fnmatchcase

from huggingface_hub import get_token

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.settings import Settings, variable
from onnxkiln_workers.contract.targets import TargetName
from onnxkiln_workers.jobs.worker.environment import child_environment

TOKEN, REPOSITORIES = variable("publish_token"), variable("publish_repositories")
# Where Optimum and sentence-transformers look for the graphs of a checkpoint.
_BESIDE_ITS_SOURCE = "onnx"

log = logging.getLogger(__name__)


def folder_for(repository: str, model_id: str, target: TargetName, is_onnx: bool) -> str:
    """The artifact's place in the repository: "" for the top."""
    if repository.lower() != model_id.lower():
        return ""
    if is_onnx:
        why = "whose next job could take the artifact's graphs for its own"
    elif target == "transformers.js":
        why = "and transformers.js needs the artifact's config.json in place of the source's"
    else:
        return _BESIDE_ITS_SOURCE
    message = f"publish names the source itself, {why}. Name another repository."
    raise KilnError(ErrorCode.PUBLISH_NOT_ALLOWED, message)


def expected_folder(request: OptimizeRequest, repository: str) -> str:
    """Before the run, an ONNX source shows only if the request names its graph."""
    return folder_for(repository, request.model_id, request.target, bool(request.onnx_file))


def is_listed(repository: str, settings: Settings) -> bool:
    return any(fnmatchcase(repository.lower(), one) for one in settings.publish_repositories)


def token_for(repository: str, settings: Settings) -> str:
    """The service's write token, if it may be used there."""
    if settings.publish_token is None:
        why = f"is off in this service. Its operator must set {TOKEN} and {REPOSITORIES}"
    elif not is_listed(repository, settings):
        why = f"may not go to {repository}. The operator must add it to {REPOSITORIES}"
    else:
        return settings.publish_token.get_secret_value()
    raise KilnError(ErrorCode.PUBLISH_NOT_ALLOWED, f"publish {why}.")


def check_publishing(settings: Settings) -> None:
    """When the service starts."""
    token = settings.publish_token and settings.publish_token.get_secret_value()
    if bool(token) != bool(settings.publish_repositories):
        log.warning("Nothing is published until both %s and %s are set.", TOKEN, REPOSITORIES)
    if token and token in (get_token(), *map(str.strip, child_environment(os.environ).values())):
        raise KilnError(
            ErrorCode.INVALID_SETTING,
            f"{TOKEN} is wrong: it is also HF_TOKEN or the saved token, which the pipeline's "
            "process reads. Give that one a token that only reads.",
        )
