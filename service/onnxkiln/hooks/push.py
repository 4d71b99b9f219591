"""What every sender's parser gives, and the pieces from which they are made."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, TypeVar

from pydantic import BaseModel, SecretStr, StringConstraints, ValidationError

from onnxkiln.api.auth import is_key
from onnxkiln_workers.contract.errors import ErrorCode, KilnError

Commit = Annotated[str, StringConstraints(pattern=r"^([0-9a-fA-F]{40}|[0-9a-fA-F]{64})$")]
# Git allows no NUL in it, and PostgreSQL cannot search JSON that holds one.
Ref = Annotated[str, StringConstraints(max_length=1024, pattern=r"^[^\x00]+$")]
# It becomes part of a URL's path, so no part of it is only dots.
Repository = Annotated[
    str, StringConstraints(max_length=512, pattern=r"^(\.*[\w+-][\w.+-]*/)*\.*[\w+-][\w.+-]*$")
]
Payload = TypeVar("Payload", bound=BaseModel)


class Ignored(Exception):
    """A genuine event that starts nothing. Its text is the reason."""


@dataclass(frozen=True)
class Update:
    """A branch or a tag that now points at a commit."""

    ref: str
    commit: str

    @property
    def is_tag(self) -> bool:
        return self.ref.startswith("refs/tags/")

    @property
    def name(self) -> str:
        return self.ref.split("/", 2)[2]


@dataclass(frozen=True)
class Push:
    repository: str
    updates: list[Update]
    # The same when the sender delivers this push again.
    identity: str


def updates_of(refs: Sequence[tuple[str, str | None]]) -> list[Update]:
    """Senders write a deleted ref's commit as null or as zeros."""
    ours = [(ref, sha) for ref, sha in refs if ref.startswith(("refs/heads/", "refs/tags/"))]
    if not ours:
        raise Ignored("No branch or tag was pushed. A pull request's ref starts nothing.")
    if updates := [Update(ref, sha.lower()) for ref, sha in ours if sha and sha.strip("0")]:
        return updates
    raise Ignored("The branch or tag was deleted.")


def read_payload(model: type[Payload], body: bytes) -> Payload:
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        finding = error.errors()[0]
        where = ".".join(map(str, finding["loc"])) or "The body"
        raise KilnError(
            ErrorCode.MALFORMED_REQUEST,
            f"This is not the JSON that this route's sender posts. {where}: {finding['msg']}. "
            "Check that the webhook's URL ends in the name of its sender.",
        ) from None


def require_secret(header: str, sent: str | None, secret: SecretStr) -> None:
    # HTTP headers arrive as Latin-1, and a secret may be any text.
    if not (sent and is_key(sent.encode("latin-1").decode(errors="replace"), [secret])):
        raise unproven(header, sent)


def unproven(header: str, sent: str | None) -> KilnError:
    return KilnError(
        ErrorCode.UNAUTHORIZED,
        f"The header {header} is {'wrong' if sent else 'missing'}. "
        "Give the webhook the secret that this service has for its sender.",
    )


def fingerprint(change: BaseModel) -> str:
    """Where a delivery has no id, what the push did names it."""
    return hashlib.sha256(change.model_dump_json().encode()).hexdigest()
