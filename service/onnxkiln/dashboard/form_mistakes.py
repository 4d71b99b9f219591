"""The API's refusals in the form's terms: beside which field, by its label, counting from one."""

import re
from collections.abc import Mapping

from onnxkiln.dashboard.form_fields import LABELS
from onnxkiln.dashboard.form_text import numbered_lines
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.validation import InvalidInput

_FIELD_OF = {
    ErrorCode.INVALID_SAMPLES: "samples",
    ErrorCode.SAMPLES_NOT_FOUND: "files",
    ErrorCode.PROVIDER_UNAVAILABLE: "provider",
}
_PATH_OF = {path.rpartition(".")[2]: path for path in LABELS}
_ENTRY = re.compile(r"(?P<field>\w+)\[(?P<index>\d+)\](?:\.(?P<part>\w+)(?:\[(?P<row>\d+)\])?)?")
_PARTS = {"batch_size": "batch", "cache_length": "cache"}
# What stands in quotes is the user's, and stays.
_QUOTED_OR_NAME = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*")|(?<![\w/-])[a-z]+(?:_[a-z]+)+\b""")
_FLAG = re.compile(r"(?P<without>leave out )?--[\w-]+ \((?P<name>\w+) in [^)]*\)")


def mistakes_in(error: KilnError, values: Mapping[str, str]) -> dict[str, str]:
    """Each message under the name of the form's field that it belongs beside."""
    if not isinstance(error, InvalidInput):
        path = _PATH_OF.get(error.message.partition(" ")[0])
        message = re.sub(r"^publish\b", "Publishing", error.message)
        return {path or _FIELD_OF.get(error.code, "model_id"): with_labels(message)}
    found: dict[str, str] = {}
    for mistake in error.mistakes:
        path, message = mistake.field, mistake.message
        if path == "gates":
            message = message.removeprefix("gates: ")
            path = _gate_meant(message)
        elif path and message.startswith((f"{path} ", f"{path}:")):
            message = _place(path, values) + message.removeprefix(path)
        name = path if path in LABELS else re.split(r"[.\[]", path)[0]
        found.setdefault(name or "model_id", with_labels(message))
    return found


def _gate_meant(message: str) -> str:
    """For a mistake that lies between a gate and another field."""
    others = (f"gates.{name}" for name in ("workload", "fail_undecided") if name in message)
    return _PATH_OF.get(message.partition(" ")[0]) or next(others, "gates")


def _place(path: str, values: Mapping[str, str]) -> str:
    """`workloads[1].lengths[0]` is "Row 1 in line 2", or a later line if blank ones come first."""
    if not (entry := _ENTRY.match(path)):
        return LABELS.get(path, path)
    line = list(numbered_lines(values[entry["field"]]))[int(entry["index"])]
    if entry["row"]:
        return f"Row {int(entry['row']) + 1} in line {line}"
    part = _PARTS.get(entry["part"], entry["part"])
    return f"The {part} in line {line}" if part else f"Line {line}"


def with_labels(message: str) -> str:
    message = _FLAG.sub(
        lambda flag: ("untick " if flag["without"] else "") + _label(flag["name"]), message
    )
    return _QUOTED_OR_NAME.sub(lambda found: _label(found[0]), message)


def _label(name: str) -> str:
    return f"“{LABELS[_PATH_OF[name]]}”" if name in _PATH_OF else name
