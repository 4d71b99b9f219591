"""A repository on the Hub, as a push reads and changes it."""

import os
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field

import huggingface_hub as hf
from huggingface_hub import errors
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status
from pydantic import ValidationError
from requests import Response

from onnxkiln_workers.jobs.publish.faults import PushFailed, explaining
from onnxkiln_workers.jobs.publish.ownership import RECORD, Record

ANSWER_SECONDS = 30


@dataclass(frozen=True)
class Head:
    commit: str
    files: dict[str, str]  # Their hashes.
    record: Record | None


@dataclass(frozen=True)
class Destination:
    repository: str
    token: str = field(repr=False)
    token_name: str  # Where the user keeps it.

    @property
    def api(self) -> hf.HfApi:
        return hub_api(self.token)

    def explaining(self) -> AbstractContextManager[None]:
        return explaining(self.token, self.token_name)

    def page(self, commit: str, folder: str) -> str:
        url = f"{self.api.endpoint}/{self.repository}/tree/{commit}/{folder}"
        return re.sub(r"//[^/]*@", "//", url.rstrip("/"), count=1)  # Without a login.

    def head(self) -> Head | None:
        """None if the repository does not exist, or the token may not see it."""
        try:
            info = self.api.model_info(self.repository, timeout=ANSWER_SECONDS)
        except errors.RepositoryNotFoundError:
            return None
        # The Hub redirects an old name, to where an operator may not allow a push.
        if info.id.lower() != self.repository.lower():
            raise PushFailed(f"{self.repository} has moved to {info.id}. Use that name.", "never")
        assert info.sha is not None
        files = self.files(info.sha)
        record = read_record(self.api, self.repository, info.sha) if RECORD in files else None
        return Head(info.sha, files, record)

    def files(self, commit: str) -> dict[str, str]:
        entries = self.api.list_repo_tree(self.repository, recursive=True, revision=commit)
        files = (entry for entry in entries if isinstance(entry, RepoFile))
        return {file.path: file.lfs.sha256 if file.lfs else file.blob_id for file in files}

    def create(self) -> Head:
        self.api.create_repo(self.repository, private=True, exist_ok=True)
        if head := self.head():
            return head
        message = f"{self.repository} exists, and {self.token_name} may not read it."
        raise PushFailed(message, "later")

    def commit(
        self, changes: Sequence[hf.CommitOperation], parent: str, title: str, description: str
    ) -> str:
        """The Hub refuses it if `parent`, on which the changes were planned, is not the head."""
        additions = [one for one in changes if isinstance(one, hf.CommitOperationAdd)]
        # Otherwise, files that the repository's .gitignore names are left out without a word.
        self.api.preupload_lfs_files(
            self.repository, additions, gitignore_content="# nothing\n", free_memory=False
        )
        return self.api.create_commit(
            self.repository,
            changes,
            commit_message=title,
            commit_description=description,
            parent_commit=parent,
        ).oid

    def require_access(self, exists: bool) -> None:
        """Raises if the Hub says, without any change to it, that a push would be refused."""
        if exists:
            answer = _get(self.api, f"api/models/{self.repository}/auth-check/write")
            if answer.status_code != 404:  # An older Hub has no such route.
                return hf_raise_for_status(answer)
        user, owner = self.api.whoami(), self.repository.partition("/")[0]
        token = user.get("auth", {}).get("accessToken", {})
        if token.get("role") == "read":
            raise PushFailed(f"{self.token_name} may only read. Give a token that writes.", "later")
        # A fine-grained token need not be shown its user's organizations.
        scopes = [one["entity"] for one in (token.get("fineGrained") or {}).get("scoped", ())]
        owners = [one.get("name", "") for one in (user, *user.get("orgs", ()), *scopes)]
        if not exists and owner.lower() not in map(str.lower, owners):
            raise PushFailed(
                f"{self.token_name} belongs to {owners[0]}, who cannot create a repository of "
                f"{owner}. Check the name, or give another token.",
                "later",
            )


def hub_api(token: str | None = None) -> hf.HfApi:
    """Without a token, it has the one with which models are read."""
    return hf.HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None, token=token)


def read_record(api: hf.HfApi, repository: str, commit: str) -> Record | None:
    """Past the cache of models, which a service's API may not have."""
    answer = _get(api, f"{repository}/resolve/{commit}/{RECORD}")
    with suppress(errors.EntryNotFoundError, ValidationError):
        hf_raise_for_status(answer)
        return Record.model_validate_json(answer.content)
    return None


def _get(api: hf.HfApi, path: str) -> Response:
    headers = build_hf_headers(token=api.token)
    return get_session().get(f"{api.endpoint}/{path}", headers=headers, timeout=ANSWER_SECONDS)
