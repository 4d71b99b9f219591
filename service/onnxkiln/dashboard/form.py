"""The submit form: its text into a request, a request into its text, and mistakes by field."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any
from urllib.parse import parse_qsl

from fastapi import Depends, Request

from onnxkiln.api.bodies import read_body
from onnxkiln_workers.contract.accuracy import BOUND_NAMES, highest_bound
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.graphs import PASS_NAMES
from onnxkiln_workers.contract.request import OptimizeRequest, Workload
from onnxkiln_workers.contract.validation import InvalidInput, validate
from onnxkiln_workers.reporting.captions import plural
from onnxkiln_workers.targets import target_for

Values = Mapping[str, str]

# Ours have under 50. The sign-in form is read before anyone has shown a key.
_MAX_FIELDS = 1000
_TEXT_FIELDS = (
    *("model_id", "revision", "subfolder", "onnx_file", "task", "min_onnxruntime"),
    *("callback_url", "publish"),
)
_CHOICES = {
    "precision": "fp32",
    "provider": "cpu",
    "target": "onnxruntime",
    "logits": "all",
    "exporter": "",
}  # with their defaults
_OUTPUTS = ("attentions", "hidden_states")
_WORKLOAD = re.compile(
    r"(?P<name>.+):\s*(?:batch\s+(?P<batch>[0-9]{1,9})|(?P<lengths>[0-9]{1,9}(?:[ ,]+[0-9]{1,9})*))"
    r"(?:[ ,]+cache\s+(?P<cache>[0-9]{1,9}))?"
)


@dataclass(frozen=True)
class GateField:
    name: str
    label: str
    unit: str
    example: str
    to_request: Callable[[float], float] = lambda typed: typed
    to_form: Callable[[float], float] = lambda limit: limit


def _percent_field(name: str, label: str, example: str) -> GateField:
    return GateField(name, label, "%", example, lambda x: round(x / 100, 9), lambda x: x * 100)


GATE_FIELDS = (
    GateField("min_speedup", "Minimum speed-up", "\N{MULTIPLICATION SIGN}", "1.2"),
    GateField("max_latency_ms", "Maximum latency", "ms", "50"),
    GateField(
        "max_size_bytes", "Maximum size", "MB", "500", lambda x: round(x * 1e6), lambda x: x / 1e6
    ),
    _percent_field("min_fused_share", "Minimum blocks fused", "100"),
    _percent_field("max_regression", "Maximum regression", "5"),
    GateField("max_first_token_ms", "Maximum time to the first token", "ms", "200"),
    GateField("min_tokens_per_second", "Minimum rate of generation", "tokens/s", "30"),
)
BLANK: Values = _CHOICES | {f"pass.{name}": "on" for name in PASS_NAMES}
_NESTED_FIELDS = {
    *(f"gates.{gate.name}" for gate in GATE_FIELDS),
    *(f"accuracy.{metric}" for metric in BOUND_NAMES),
    "gates.workload",
}
_FIELD_OF = {
    ErrorCode.INVALID_SAMPLES: "samples",
    ErrorCode.SAMPLES_NOT_FOUND: "files",
    ErrorCode.PROVIDER_UNAVAILABLE: "provider",
}


@dataclass(frozen=True)
class Submission:
    body: dict[str, Any]
    request: OptimizeRequest | None = None
    mistakes: dict[str, str] = field(default_factory=dict)


async def posted(request: Request) -> Values:
    text = (await read_body(request)).decode(errors="replace")
    try:
        return filled(parse_qsl(text, max_num_fields=_MAX_FIELDS))
    except ValueError:
        message = f"The form has more than {_MAX_FIELDS:,} fields. Send it from the dashboard."
        raise KilnError(ErrorCode.MALFORMED_REQUEST, message) from None


def filled(fields: Iterable[tuple[str, str]]) -> Values:
    return {name: value.strip() for name, value in fields if value.strip()}


Posted = Annotated[Values, Depends(posted)]


def read_form(values: Values) -> Submission:
    """The body holds only what differs from the defaults, as a person would write it."""
    mistakes: dict[str, str] = {}
    body: dict[str, Any] = {name: values[name] for name in _TEXT_FIELDS if name in values}
    body |= {
        name: values[name] for name, usual in _CHOICES.items() if values.get(name, usual) != usual
    }
    if skipped := [name for name in PASS_NAMES if f"pass.{name}" not in values]:
        body["passes"] = {"skip": skipped}
    if workloads := _read_workloads(values.get("workloads", ""), mistakes):
        body["workloads"] = workloads
    if samples := _read_samples(values, mistakes):
        body["samples"] = samples
    if bounds := _read_bounds(values, mistakes):
        body["accuracy"] = bounds
    if gates := _read_gates(values, mistakes):
        body["gates"] = gates
    if "no_benchmark" in values:
        body["benchmark"] = False
    if outputs := [name for name in _OUTPUTS if f"outputs.{name}" in values]:
        body["outputs"] = outputs
    if "trust_remote_code" in values:
        body["trust_remote_code"] = True
    if "force" in values:
        body["force"] = True
    if "model_id" not in body:
        mistakes["model_id"] = "Enter a model id, such as facebook/bart-base, or upload a model."
    try:
        request = validate(OptimizeRequest, body)
    except InvalidInput as error:
        return Submission(body, mistakes=mistakes_in(error) | mistakes)
    try:
        target_for(request)
    except KilnError as error:
        mistakes["target" if "target" in body else "min_onnxruntime"] = error.message
    return Submission(body, None if mistakes else request, mistakes)


def mistakes_in(error: KilnError) -> dict[str, str]:
    """Each message under the name of the form's field that it belongs beside."""
    if not isinstance(error, InvalidInput):
        return {_FIELD_OF.get(error.code) or _field_meant(error.message): error.message}
    found: dict[str, str] = {}
    for mistake in error.mistakes:
        name = mistake.field if mistake.field in _NESTED_FIELDS else _root(mistake.field)
        found.setdefault(name or _field_meant(mistake.message), mistake.message)
    return found


def fill_form(request: OptimizeRequest) -> Values:
    values = {name: getattr(request, name) or "" for name in (*_TEXT_FIELDS, *_CHOICES)}
    values |= {f"pass.{name}": "on" for name in request.passes.names()}
    values["workloads"] = "\n".join(map(_workload_line, request.workloads or ()))
    values["no_benchmark"] = "" if request.benchmark else "on"
    values |= {f"outputs.{name}": "on" for name in request.outputs}
    values["trust_remote_code"] = "on" if request.trust_remote_code else ""
    values["force"] = "on" if request.force else ""
    if isinstance(request.samples, str):  # A stored request names its samples by their upload.
        values["upload"] = request.samples
    for metric, bound in (request.accuracy or {}).items():
        values[f"accuracy.{metric}"] = repr(bound)
    if request.gates:
        values["gates.workload"] = request.gates.workload or ""
        for gate in GATE_FIELDS:
            if (limit := getattr(request.gates, gate.name)) is not None:
                values[f"gates.{gate.name}"] = f"{gate.to_form(limit):.12g}"
    return {name: value for name, value in values.items() if value}


def _root(path: str) -> str:
    return re.split(r"[.\[]", path)[0]


def _field_meant(message: str) -> str:
    """For a mistake that lies between fields, or that only the server's settings make one."""
    return next(
        (one for one in ("callback_url", "gates", "publish") if message.startswith(one)), "model_id"
    )


def _read_workloads(text: str, mistakes: dict[str, str]) -> list[dict[str, Any]]:
    workloads = []
    for position, line in enumerate(text.splitlines(), 1):
        if parts := _WORKLOAD.fullmatch(line.strip()):
            workload: dict[str, Any] = {"name": parts["name"].strip()}
            if parts["batch"]:
                workload["batch_size"] = int(parts["batch"])
            else:
                workload["lengths"] = [int(n) for n in re.findall("[0-9]+", parts["lengths"])]
            if parts["cache"]:
                workload["cache_length"] = int(parts["cache"])
            workloads.append(workload)
        elif line.strip():
            advice = "Write a name, a colon and the lengths, such as 'padded: 128, 64'."
            mistakes.setdefault("workloads", f"Line {position} is not a workload. {advice}")
    return workloads


def _workload_line(workload: Workload) -> str:
    rows = ", ".join(map(str, workload.lengths or ())) or f"batch {workload.batch_size}"
    cache = f" cache {workload.cache_length}" if workload.cache_length else ""
    return f"{workload.name}: {rows}{cache}"


def _read_samples(values: Values, mistakes: dict[str, str]) -> str | list[Any] | None:
    if "samples" not in values:
        return values.get("upload")
    if "upload" in values:
        mistakes["samples"] = "Give texts or files, not both: clear these, or untick the upload."
    # Not `splitlines`, which also breaks at characters that a text may hold.
    lines = enumerate(re.split(r"\r\n?|\n", values["samples"]), 1)
    rows = {position: line.strip().split("\t") for position, line in lines if line.strip()}
    width = min(len(rows[1]), 2)
    for position, texts in rows.items():
        if len(texts) != width:
            found = f"Line {position} has {plural(len(texts) - 1, 'tab')}."
            advice = "Write every line as one text, or every line as two with a tab between them."
            mistakes.setdefault("samples", f"{found} {advice}")
            return None
    return [texts if width == 2 else texts[0] for texts in rows.values()]


def _read_bounds(values: Values, mistakes: dict[str, str]) -> dict[str, float]:
    bounds: dict[str, float] = {}
    for metric in BOUND_NAMES:
        most = highest_bound(metric)
        span = "from 0 up, such as 0.05" if most > 1 else "from 0 to 1; 95% is 0.95"
        if (typed := _number(values, f"accuracy.{metric}", most, span, mistakes)) is not None:
            bounds[metric] = typed
    return bounds


def _number(
    values: Values, name: str, most: float, span: str, mistakes: dict[str, str]
) -> float | None:
    if name in values:
        with suppress(ValueError):
            if 0 <= (typed := float(values[name])) <= most and math.isfinite(typed):
                return typed
        mistakes[name] = f"Enter a number {span}."
    return None


def _read_gates(values: Values, mistakes: dict[str, str]) -> dict[str, Any]:
    gates: dict[str, Any] = {}
    for gate in GATE_FIELDS:
        # The request's own limits are in its units, which would mislead beside this field.
        most = 100 if gate.name == "min_fused_share" else 1e12
        span = "from 0 to 100" if most == 100 else f"such as {gate.example}"
        if (typed := _number(values, f"gates.{gate.name}", most, span, mistakes)) is not None:
            gates[gate.name] = gate.to_request(typed)
    if "gates.workload" in values:
        gates["workload"] = values["gates.workload"]
    return gates
