"""The rules of the trigger file, and the jobs that they make of a push."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from string import Template
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from onnxkiln.hooks.senders import Ignored, Push, Update
from onnxkiln_workers.contract.job import Trigger
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.contract.validation import validate
from onnxkiln_workers.jobs.notify.outbox import CommitStatus
from onnxkiln_workers.jobs.submit.submission import Submission

PushSender = Literal["huggingface", "github", "gitlab"]
Patterns = Annotated[list[Annotated[str, Field(min_length=1)]] | None, Field(min_length=1)]
PLACEHOLDERS = ("commit", "ref_name")
_MAX_CONTEXT = 200  # GitHub refuses one of more than 255 characters.


class Rule(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    sender: PushSender
    repository: str
    branches: Patterns = None
    tags: Patterns = None
    name: str | None = Field(None, min_length=1, max_length=100)
    request: dict[str, Any] = {}

    @field_validator("repository")
    @classmethod
    def _a_path(cls, pattern: str) -> str:
        if not pattern or ":" in pattern or " " in pattern or pattern != pattern.strip("/"):
            raise ValueError("Give the repository as owner/name, or a pattern such as owner/*.")
        return pattern

    @field_validator("branches", "tags", mode="before")
    @classmethod
    def _short_names(cls, value: Any) -> Any:
        patterns = value if isinstance(value, list) or value is None else [value]
        for pattern in patterns or ():
            if not isinstance(pattern, str):
                raise ValueError(f"YAML reads {str(pattern)[:40]} as no text. Put it in quotes.")
            if pattern.startswith(("refs/", "!")):
                raise ValueError("Give names or patterns such as main and v*, without refs/ or !.")
        return patterns

    def matches(self, repository: str, update: Update) -> bool:
        if not fnmatchcase(repository.lower(), self.repository.lower()):
            return False
        if self.branches is None and self.tags is None:
            return True
        patterns = self.tags if update.is_tag else self.branches
        return any(fnmatchcase(update.name, pattern) for pattern in patterns or ())

    def fields(self, repository: str, update: Update) -> dict[str, Any]:
        """The body of the request that this push stands for."""
        if self.sender == "huggingface":
            return self.request | {"model_id": repository, "revision": update.commit}
        if not isinstance(revision := self.request.get("revision"), str):
            return self.request
        filled = Template(revision).safe_substitute(commit=update.commit, ref_name=update.name)
        return self.request | {"revision": filled}


def submissions_for(
    sender: PushSender, push: Push, rules: Sequence[Rule], settings: Settings
) -> list[Submission]:
    own = [rule for rule in rules if rule.sender == sender]
    if sender == "huggingface" and not own:  # The push itself names the model.
        own = [Rule(sender=sender, repository="*")]
    # A branch and a tag that move to one commit together are one job.
    found: dict[tuple[str, str, str | None], Submission] = {}
    contexts: Counter[tuple[str, str]] = Counter()
    for update in push.updates:
        for rule in (rule for rule in own if rule.matches(push.repository, update)):
            request = validate(OptimizeRequest, rule.fields(push.repository, update))
            key = (update.commit, request.model_dump_json(), rule.name)
            if key in found:
                continue
            trigger = Trigger(
                sender=sender, repository=push.repository, ref=update.ref, commit=update.commit
            )
            found[key] = Submission(request, trigger)
            if sender == "github" and settings.github_token:
                # GitHub keeps one status for a context, whatever its letter case.
                context = f"onnxkiln/{rule.name or request.model_id.lstrip('/')}"[:_MAX_CONTEXT]
                contexts[update.commit, context.lower()] += 1
                if (count := contexts[update.commit, context.lower()]) > 1:
                    context += f" ({count})"
                status = CommitStatus(push.repository, update.commit, context, settings.public_url)
                found[key] = replace(found[key], commit_status=status)
    if not found:
        refs = ", ".join(update.ref for update in push.updates)[:200]
        raise Ignored(f"No rule in ONNXKILN_TRIGGERS_FILE matches {refs} of {push.repository}.")
    return list(found.values())
