"""Turn pydantic's findings into our codes and sentences, the same for REST and the CLI."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, Field, ValidationError

from onnxkiln_workers.contract.errors import ErrorCode, ErrorInfo, KilnError

MAX_MISTAKES = 20
_SHOWN_CHARACTERS = 80

Model = TypeVar("Model", bound=BaseModel)


class FieldError(ErrorInfo):
    field: str = Field(description="Such as `workloads[0].lengths`; empty for the whole request.")


class InvalidInput(KilnError):
    """One or more mistakes in a request. The first gives the code."""

    def __init__(self, mistakes: Sequence[FieldError]) -> None:
        self.mistakes = list(mistakes)
        super().__init__(mistakes[0].code, " ".join(mistake.message for mistake in mistakes))


def validate(model: type[Model], data: object) -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise invalid_input(error.errors(), model) from None


def invalid_input(
    findings: Sequence[Mapping[str, Any]], model: type[BaseModel] | None = None
) -> InvalidInput:
    # A misspelt name also makes the right one missing; the misspelling is the cause.
    ordered = sorted(findings, key=lambda finding: finding["type"] != "extra_forbidden")
    return InvalidInput([_describe(finding, model) for finding in ordered[:MAX_MISTAKES]])


def _describe(finding: Mapping[str, Any], model: type[BaseModel] | None) -> FieldError:
    kind, location = finding["type"], finding["loc"]
    # Pydantic places a wrong key of a mapping at (..., the key, "[key]").
    is_name = kind != "extra_forbidden" and tuple(location[-1:]) == ("[key]",)
    location = location[:-2] if is_name else location
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    field = path.removeprefix(".")[:_SHOWN_CHARACTERS]
    error = finding.get("ctx", {}).get("error")
    code = ErrorCode.INVALID_VALUE

    if kind == "extra_forbidden":
        code = ErrorCode.UNKNOWN_FIELD
        known = _field_names(model, location[:-1])
        close = get_close_matches(str(location[-1])[:_SHOWN_CHARACTERS].lower(), known, n=1)
        others = f"The fields are: {', '.join(known)}." if known else "/docs lists the fields."
        advice = f"Did you mean {close[0]!r}?" if close else others
        message = f"There is no field {field!r}. {advice}"
    elif kind == "missing":
        message = f"{field} is required."
    elif isinstance(error, ValueError) and isinstance(error.__cause__, KilnError):
        code, message = error.__cause__.code, error.__cause__.message
    elif isinstance(error, ValueError):
        message = f"{field}: {error}" if field else str(error)
    elif kind == "model_type":
        message = f"{field or 'The request'} should be a JSON object, not {_shown(finding)}."
    elif finding["msg"].startswith("Input "):
        subject = f"A name in {field}" if is_name else field
        message = f"{subject} {finding['msg'].removeprefix('Input ')}, not {_shown(finding)}."
    else:
        message = f"{field}: {finding['msg'].replace(' after validation', '')}."
    return FieldError(field=field, code=code, message=message)


def _shown(finding: Mapping[str, Any]) -> str:
    text = repr(finding["input"])
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."


def _field_names(model: type[BaseModel] | None, location: Sequence[str | int]) -> list[str]:
    for part in location:
        if model is not None and isinstance(part, str):
            model = _model_within(model.model_fields[part].annotation)
    return list(model.model_fields) if model else []


def _model_within(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_within, get_args(annotation))), None)


class Problem(BaseModel):
    # The body of every HTTP error: RFC 9457 problem details with a stable code.
    type: str = Field("about:blank", description="Always `about:blank`; read `code`.")
    title: str = Field(description="The HTTP status, in words.")
    status: int
    code: ErrorCode
    detail: str = Field(description="The cause and what to do about it.")
    errors: list[FieldError] = Field([], description="Each mistake in the request, by field.")
