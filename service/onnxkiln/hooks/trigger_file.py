"""The trigger file: its rules, the jobs that they make of a push, and its mistakes by line."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from string import Template
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from onnxkiln.hooks.senders import Ignored, Push, Update
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.job import Trigger
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.contract.validation import InvalidInput, invalid_input, validate
from onnxkiln_workers.jobs.notify.outbox import CommitStatus
from onnxkiln_workers.jobs.submit.submission import Submission, admit_request

PushSender = Literal["huggingface", "github", "gitlab"]
Patterns = Annotated[list[Annotated[str, Field(min_length=1)]] | None, Field(min_length=1)]
PLACEHOLDERS = {"revision": ("commit", "ref_name"), "publish": ("owner", "name")}
_MAX_CONTEXT = 200  # GitHub refuses one of more than 255 characters.
Location = tuple[str | int, ...]
Mistake = tuple[Location, str]

# A rule's request is checked on a push such as any.
_SOME_PUSH = ("owner/name", Update("refs/heads/main", "1" * 40))

log = logging.getLogger(__name__)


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
        parts = repository.split("/")
        values = {"commit": update.commit, "ref_name": update.name}
        values |= {"owner": parts[0], "name": parts[-1]}
        filled = {
            field: template.safe_substitute({name: values[name] for name in PLACEHOLDERS[field]})
            for field, template in self.templates().items()
        }
        if self.sender == "huggingface":
            filled |= {"model_id": repository, "revision": update.commit}
        return self.request | filled

    def templates(self) -> dict[str, Template]:
        texts = {field: self.request.get(field) for field in PLACEHOLDERS}
        return {field: Template(text) for field, text in texts.items() if isinstance(text, str)}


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


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    triggers: list[Any]


def load_rules(settings: Settings) -> list[Rule]:
    file = settings.triggers_file
    if file is None:
        return []
    root, data, repeated = _parse(file)
    mistakes = _mistakes(_File, data, ())
    entries = data.get("triggers") if isinstance(data, dict) else None
    entries = entries if isinstance(entries, list) else []
    for index, entry in enumerate(entries):
        mistakes += _rule_mistakes(entry, ("triggers", index), settings)
    if found := repeated + [(_line(root, place), message) for place, message in mistakes]:
        raise _invalid(file, found)
    return [Rule.model_validate(entry) for entry in entries]


def warn_of_idle_parts(rules: Sequence[Rule], settings: Settings) -> None:
    for sender in ("huggingface", "github", "gitlab"):
        name = f"ONNXKILN_WEBHOOK_SECRET_{sender.upper()}"
        on = getattr(settings, f"webhook_secret_{sender}") is not None
        has_rules = any(rule.sender == sender for rule in rules)
        if has_rules and not on:
            log.warning("The triggers for %s start nothing until %s is set.", sender, name)
        if on and not has_rules and sender != "huggingface":
            log.warning("%s is set, but ONNXKILN_TRIGGERS_FILE has no rule for %s.", name, sender)


def _parse(file: Path) -> tuple[yaml.Node | None, Any, list[tuple[int, str]]]:
    try:
        content = file.expanduser().read_bytes()
    except (OSError, RuntimeError) as error:
        raise KilnError(
            ErrorCode.INVALID_TRIGGERS,
            f"{file} cannot be read ({getattr(error, 'strerror', error)}). "
            "Correct ONNXKILN_TRIGGERS_FILE, or unset it.",
        ) from None
    try:
        root = yaml.compose(content, yaml.SafeLoader)
        return root, yaml.safe_load(content), list(_repeated_keys(root, set()))
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line, cause = (mark.line + 1 if mark else 1), error.problem
        if error.context and error.context_mark:
            cause = f"{cause}, {error.context} from line {error.context_mark.line + 1}"
    except yaml.reader.ReaderError as error:
        line, cause = content.count(b"\n", 0, error.position) + 1, "it is not UTF-8 text"
    except (ValueError, RecursionError) as error:  # Such as a date that does not exist.
        line, cause = 1, str(error)
    raise _invalid(file, [(line, f"This is not valid YAML: {cause}.")])


def _repeated_keys(node: yaml.Node | None, seen: set[int]) -> Iterator[tuple[int, str]]:
    """YAML keeps the last of two equal keys and says nothing, which could drop a gate."""
    if not isinstance(node, yaml.CollectionNode) or id(node) in seen:
        return
    seen.add(id(node))
    children = node.value
    if isinstance(node, yaml.MappingNode):
        names, children = [key.value for key, _ in node.value], [value for _, value in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                yield key.start_mark.line + 1, f"{key.value!r} is given twice. Keep one."
    for child in children:
        yield from _repeated_keys(child, seen)


def _rule_mistakes(entry: Any, place: Location, settings: Settings) -> list[Mistake]:
    found = _mistakes(Rule, entry, place)
    try:  # The request is judged even when another part of its rule is wrong.
        rule = Rule(sender=entry["sender"], repository="*", request=entry.get("request", {}))
    except (ValidationError, KeyError, TypeError):
        return found
    return found + list(_request_mistakes(rule, (*place, "request"), settings))


def _request_mistakes(rule: Rule, place: Location, settings: Settings) -> Iterator[Mistake]:
    if rule.sender == "huggingface":
        for name in rule.request.keys() & {"model_id", "revision"}:
            yield (*place, name), f"A push to the Hub names its own {name}. Leave it out."
    for field, template in rule.templates().items():
        known = PLACEHOLDERS[field]
        for name in set(template.get_identifiers()) - set(known):
            yield (*place, field), f"There is no ${name}. Use ${known[0]} or ${known[1]}."
    fields = rule.fields(*_SOME_PUSH)
    if wrong := _mistakes(OptimizeRequest, fields, place):
        yield from wrong
        return
    if fields.get("publish") != rule.request.get("publish") and settings.publish_repositories:
        # Only a push tells which repository it is.
        settings = settings.model_copy(update={"publish_repositories": ("*",)})
    try:
        admit_request(OptimizeRequest.model_validate(fields), settings)
    except KilnError as error:
        field = "publish" if error.code == ErrorCode.PUBLISH_NOT_ALLOWED else "model_id"
        field = error.mistakes[0].field if isinstance(error, InvalidInput) else field
        yield (*place, field), error.message


def _mistakes(model: type[BaseModel], data: Any, place: Location) -> list[Mistake]:
    if not isinstance(data, dict):
        return [(place, f"A mapping is needed here, with: {', '.join(model.model_fields)}.")]
    try:
        model.model_validate(data)
    except ValidationError as error:
        return [((*place, *f["loc"]), invalid_input([f], model).message) for f in error.errors()]
    return []


def _line(node: yaml.Node | None, place: Location) -> int:
    """The line of the deepest part of the location that the file holds."""
    line = node.start_mark.line if node else 0
    for part in place:
        if isinstance(node, yaml.SequenceNode) and isinstance(part, int):
            start = node = node.value[part]
        elif isinstance(node, yaml.MappingNode) and (
            pairs := [pair for pair in node.value if pair[0].value == str(part)]
        ):
            start, node = pairs[-1]
        else:
            break
        line = start.start_mark.line
    return line + 1


def _invalid(file: Path, mistakes: Sequence[tuple[int, str]]) -> KilnError:
    lines = (f"{file}:{line}: {message}" for line, message in sorted(mistakes))
    return KilnError(
        ErrorCode.INVALID_TRIGGERS, "\n".join(["Correct the trigger file, by line:", *lines])
    )
