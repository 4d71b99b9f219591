"""The request's fields as keywords: for type checkers, for `help()`, and on their way in."""

import inspect
import os
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, Literal, TypedDict, TypeVar

from onnxkiln_workers.contract.accuracy import RequestedPrecision
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.contract.request import Exporter, OptimizeRequest, refuse_text_column
from onnxkiln_workers.contract.samples import TEXT_COLUMN
from onnxkiln_workers.contract.targets import TargetName
from onnxkiln_workers.contract.validation import validate

AnyPath = str | os.PathLike[str]
Function = TypeVar("Function", bound=Callable[..., Any])

_FIELDS = OptimizeRequest.model_fields
# Where the field's own description does not fit its keyword.
_DESCRIPTIONS = {
    "samples": "For calibration and the accuracy check: texts, pairs of texts, or the path of a "
    "file or folder. Default: a small built-in set.",
    "text_column": TEXT_COLUMN,
    "passes": '{"only": [names]} or {"skip": [names]}. Default: every pass.',
    "gates": 'Limits on the result, such as {"min_speedup": 1.1}. A missed one raises GateFailed. '
    'With "fail_undecided": True, so does one that noise leaves undecided.',
}


class Fields(TypedDict, total=False):
    revision: str | None
    subfolder: AnyPath | None
    onnx_file: AnyPath | None
    task: str | None
    precision: RequestedPrecision
    provider: Provider
    target: TargetName
    min_onnxruntime: str | None
    logits: Literal["all", "last"]
    outputs: Sequence[Literal["attentions", "hidden_states"]]
    exporter: Exporter | None
    trust_remote_code: bool
    passes: Mapping[str, Sequence[str]]
    workloads: Sequence[Mapping[str, object]] | None
    benchmark: bool
    samples: Iterable[str] | Iterable[Sequence[str]] | AnyPath | None
    text_column: str | None
    accuracy: Mapping[str, float] | None
    gates: Mapping[str, float | str | bool] | None
    publish: str | None


class ServiceFields(Fields, total=False):
    callback_url: str | None
    force: bool


def spelled_out(keywords: type) -> Callable[[Function], Function]:
    """Show each keyword in place of `**fields`, with the request's default and description."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        lines = []
        for name, kind in keywords.__annotations__.items():
            default = {} if name == "passes" else _FIELDS[name].default
            parameters.append(
                inspect.Parameter(
                    name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind
                )
            )
            about = _DESCRIPTIONS.get(name) or _FIELDS[name].description
            lines.append(textwrap.fill(f"{name}: {about}", 88, subsequent_indent="    "))
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), *lines])
        return function

    return decorate


def model_text(model: AnyPath) -> str:
    """A path object is never a Hub id."""
    if isinstance(model, os.PathLike):
        return str(Path(os.path.expanduser(model)).absolute())  # noqa: PTH111  (never raises)
    if not isinstance(model, str):
        raise KilnError(
            ErrorCode.INVALID_MODEL_ID,
            f"The model should be a Hub id or a path, not a {type(model).__name__}. Save a loaded "
            "model and its tokenizer with save_pretrained, and give that folder.",
        )
    return model


def read_request(model_id: str, fields: Mapping[str, Any]) -> tuple[OptimizeRequest, str | None]:
    """The request, and the path of its samples unless it holds them itself."""
    given = {name: _plain(value) for name, value in fields.items()}
    samples, path = given.get("samples"), None
    if isinstance(samples, str):
        samples, path = None, samples
    # A mapping or a table would give its column names. The request refuses them as they are.
    elif isinstance(samples, Iterable) and not (
        isinstance(samples, Mapping) or hasattr(samples, "columns")
    ):
        samples = list(samples)
    request = validate(OptimizeRequest, given | {"model_id": model_id, "samples": samples})
    if path is None:
        refuse_text_column(request)
    return request, path


def _plain(value: Any) -> Any:
    return PurePath(value).as_posix() if isinstance(value, os.PathLike) else value
