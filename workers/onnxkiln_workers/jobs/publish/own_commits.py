"""Tell our own pushes from others, when the Hub's webhook reports them.

A webhook names no author, and may come before the push has heard of its own commit. So where the
database does not know a commit, the record in that commit decides.
"""

import sqlalchemy as sa

from onnxkiln_workers.contract.background import in_background
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.jobs.db.tables import pushes
from onnxkiln_workers.jobs.deployment import Deployment
from onnxkiln_workers.jobs.publish.admission import is_listed, token_for
from onnxkiln_workers.jobs.publish.destination import hub_api, read_record
from onnxkiln_workers.jobs.publish.ownership import RECORD
from onnxkiln_workers.jobs.submit.source_ids import LOOKUP_SECONDS

BRANCH = "refs/heads/main"
_OURS = "onnxkiln made this commit, when it published an artifact."


def why_ignored(
    deployment: Deployment, repository: str, before: str | None, commit: str
) -> str | None:
    """For a move of the main branch, the only ref that a push moves. None if it may start jobs."""
    # A claim stays on a push once it has been tried.
    tried = (pushes.c.repository == repository.lower()) & pushes.c.claim.is_not(None)
    with deployment.engine.connect() as connection:

        def any_push(*conditions: sa.ColumnElement[bool]) -> bool:
            return bool(connection.scalar(sa.select(sa.exists().where(tried, *conditions))))

        if any_push(pushes.c.commit == commit) or (before is None and any_push()):
            return _OURS  # The second is the first commit, of a repository that a push created.
        unsettled = any_push(pushes.c.status == "pending")
    settings = deployment.settings
    if settings.publish_token is None:
        return None
    api = hub_api(token_for(repository, settings) if is_listed(repository, settings) else None)
    try:
        record = in_background(read_record, api, repository, commit).result(LOOKUP_SECONDS)
    except (OSError, ValueError):
        if not unsettled:
            return None
        raise KilnError(
            ErrorCode.UNAVAILABLE,
            f"An artifact is being published to {repository}, and the Hub does not say whether "
            "this commit is that one. Deliver the webhook again.",
        ) from None
    if record and record.parent == before:
        return _OURS
    if record and not record.folder:
        return (
            f"{repository} holds an artifact of {record.source}, and is no source itself. To make "
            f"it one, delete its {RECORD}."
        )
    return None
