"""Read the trigger file, and name each mistake in it with its line."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from string import Template
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from onnxkiln.hooks.rules import PLACEHOLDERS, Rule
from onnxkiln.hooks.senders import Update
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.contract.validation import InvalidInput, invalid_input
from onnxkiln_workers.jobs.submit.submission import admit_request

Location = tuple[str | int, ...]
Mistake = tuple[Location, str]

# A rule's request is checked on a push such as any.
_SOME_PUSH = ("owner/name", Update("refs/heads/main", "1" * 40))

log = logging.getLogger(__name__)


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
    elif isinstance(revision := rule.request.get("revision"), str):
        for name in set(Template(revision).get_identifiers()) - set(PLACEHOLDERS):
            yield (*place, "revision"), f"There is no ${name}. Use $commit or $ref_name."
    fields = rule.fields(*_SOME_PUSH)
    if wrong := _mistakes(OptimizeRequest, fields, place):
        yield from wrong
        return
    try:
        admit_request(OptimizeRequest.model_validate(fields), settings)
    except KilnError as error:
        field = error.mistakes[0].field if isinstance(error, InvalidInput) else "model_id"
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
