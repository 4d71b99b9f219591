"""The submit form: its text into a request, and a request into its text."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any
from urllib.parse import parse_qsl

from fastapi import Depends, Request

from onnxkiln.api.bodies import read_body
from onnxkiln.dashboard.form_fields import GATE_FIELDS, GateField
from onnxkiln.dashboard.form_mistakes import mistakes_in
from onnxkiln.dashboard.form_text import read_number, read_texts, read_workloads, workload_line
from onnxkiln_workers.contract.accuracy import BOUND_NAMES, highest_bound
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.graphs import PASS_NAMES
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.validation import InvalidInput, validate
from onnxkiln_workers.contract.workload_names import default_workload_names
from onnxkiln_workers.targets import target_for

Values = Mapping[str, str]

# Ours have under 50. The sign-in form is read before anyone has shown a key.
_MAX_FIELDS = 1000
_TEXT_FIELDS = (
    *("model_id", "revision", "subfolder", "onnx_file", "task", "min_onnxruntime"),
    *("text_column", "callback_url", "publish"),
)
_CHOICES = {
    "precision": "fp32",
    "provider": "cpu",
    "target": "onnxruntime",
    "logits": "all",
    "exporter": "",
}  # with their defaults
_OUTPUTS = ("attentions", "hidden_states")
_LINES = ("workloads", "samples")
BLANK: Values = _CHOICES | {f"pass.{name}": "on" for name in PASS_NAMES}


@dataclass(frozen=True)
class Submission:
    body: dict[str, Any]
    request: OptimizeRequest | None = None
    mistakes: dict[str, str] = field(default_factory=dict)

    def with_mistakes(self, more: dict[str, str]) -> "Submission":
        return Submission(self.body, None, self.mistakes | more) if more else self

    @property
    def workload_names(self) -> list[str]:
        """Those that a gate may judge."""
        own = [workload["name"] for workload in self.body.get("workloads", ())]
        return own or list(default_workload_names())


async def posted(request: Request) -> Values:
    text = (await read_body(request)).decode(errors="replace")
    try:
        return filled(parse_qsl(text, max_num_fields=_MAX_FIELDS))
    except ValueError:
        message = f"The form has more than {_MAX_FIELDS:,} fields. Send it from the dashboard."
        raise KilnError(ErrorCode.MALFORMED_REQUEST, message) from None


def filled(fields: Iterable[tuple[str, str]]) -> Values:
    """Blank lines at the top stay, since messages count them."""
    given = {name: value.rstrip() for name, value in fields if value.strip()}
    return {name: value if name in _LINES else value.lstrip() for name, value in given.items()}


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
    with _noting(mistakes, "workloads"):
        if workloads := read_workloads(values.get("workloads", "")):
            body["workloads"] = workloads
    with _noting(mistakes, "samples"):
        if samples := _read_samples(values):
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
        found = mistakes_in(error, values)
        if any(name.startswith("gates.") for name in mistakes):
            # A limit that could not be read is left out, which makes the other gates look wrong.
            found = {name: found[name] for name in found if not name.startswith("gates")}
        return Submission(body, mistakes=found | mistakes)
    try:
        target_for(request)
    except KilnError as error:
        mistakes["target" if "target" in body else "min_onnxruntime"] = error.message
    return Submission(body, None if mistakes else request, mistakes)


def fill_form(request: OptimizeRequest) -> Values:
    values = {name: getattr(request, name) or "" for name in (*_TEXT_FIELDS, *_CHOICES)}
    values |= {f"pass.{name}": "on" for name in request.passes.names()}
    values["workloads"] = "\n".join(map(workload_line, request.workloads or ()))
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
        values["gates.fail_undecided"] = "on" if request.gates.fail_undecided else ""
        for gate in GATE_FIELDS:
            if (limit := getattr(request.gates, gate.name)) is not None:
                values[f"gates.{gate.name}"] = f"{gate.to_form(limit):.12g}"
    return {name: value for name, value in values.items() if value}


@contextmanager
def _noting(mistakes: dict[str, str], name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        mistakes[name] = str(error)


def _read_samples(values: Values) -> str | list[Any] | None:
    if "samples" not in values:
        return values.get("upload")
    if "upload" in values:
        raise ValueError("Give texts or files, not both: clear these, or leave the files out.")
    return read_texts(values["samples"])


def _read_bounds(values: Values, mistakes: dict[str, str]) -> dict[str, float]:
    bounds: dict[str, float] = {}
    for metric in BOUND_NAMES:
        if (name := f"accuracy.{metric}") in values:
            most = highest_bound(metric)
            span = "from 0 up, such as 0.05" if most > 1 else "from 0 to 1; 95% is 0.95"
            with _noting(mistakes, name):
                bounds[metric] = read_number(values[name], most, span)
    return bounds


def _read_gates(values: Values, mistakes: dict[str, str]) -> dict[str, Any]:
    gates: dict[str, Any] = {}
    for gate in GATE_FIELDS:
        if (name := f"gates.{gate.name}") in values:
            with _noting(mistakes, name):
                gates[gate.name] = _read_limit(gate, values[name])
    if "gates.workload" in values:
        gates["workload"] = values["gates.workload"]
    if "gates.fail_undecided" in values:
        gates["fail_undecided"] = True
    return gates


def _read_limit(gate: GateField, text: str) -> float:
    """The request's own bounds are in its units, which would mislead beside this field."""
    most = 100 if gate.name == "min_fused_share" else 1e9
    span = "from 0 to 100" if most == 100 else f"such as {gate.example}"
    limit = gate.to_request(read_number(text, most, span))
    if not limit and gate.unit != "%":
        raise ValueError(f"Enter a number above 0, {span}.")
    return limit
