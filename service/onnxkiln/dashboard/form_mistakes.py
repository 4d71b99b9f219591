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
_FLAG = re.compile(r"leave out --[\w-]+ \((\w+) in a request\)")


def mistakes_in(error: KilnError, values: Mapping[str, str]) -> dict[str, str]:
    """Each message under the name of the form's field that it belongs beside."""
    if not isinstance(error, InvalidInput):
        path = _PATH_OF.get(error.message.partition(" ")[0], "model_id")
        message = re.sub(r"^publish\b", "Publishing", error.message)
        return {_FIELD_OF.get(error.code, path): _with_labels(message)}
    found: dict[str, str] = {}
    for mistake in error.mistakes:
        path, message = mistake.field, mistake.message
        if path == "gates":  # It lies between fields, and its message tells which.
            message = message.removeprefix("gates: ")
            judged = "gates.workload" in values and "workload" in message
            path = _PATH_OF.get(message.partition(" ")[0], "gates.workload" if judged else path)
        elif path and message.startswith((f"{path} ", f"{path}:")):
            message = _place(path, values) + message.removeprefix(path)
        name = path if path in LABELS else re.split(r"[.\[]", path)[0]
        found.setdefault(name or "model_id", _with_labels(message))
    return found


def _place(path: str, values: Mapping[str, str]) -> str:
    """`workloads[1].lengths[0]` is "Row 1 in line 2", or a later line if blank ones come first."""
    if not (entry := _ENTRY.match(path)):
        return LABELS.get(path, path)
    line = list(numbered_lines(values[entry["field"]]))[int(entry["index"])]
    if entry["row"]:
        return f"Row {int(entry['row']) + 1} in line {line}"
    part = _PARTS.get(entry["part"], entry["part"])
    return f"The {part} in line {line}" if part else f"Line {line}"


def _with_labels(message: str) -> str:
    message = _FLAG.sub(lambda flag: f"untick {_label(flag[1])}", message)
    return _QUOTED_OR_NAME.sub(lambda found: _label(found[0]), message)


def _label(name: str) -> str:
    return f"“{LABELS[_PATH_OF[name]]}”" if name in _PATH_OF else name
