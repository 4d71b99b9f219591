"""What a caller asks for. A request that validates is also normalised: equal jobs compare equal."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from workers.contract.errors import ErrorCode, KilnError
from workers.contract.gates import Gates
from workers.contract.graphs import PASS_NAMES, PassName, Provider
from workers.contract.model_id import is_local, parse_model_id, parse_revision
from workers.contract.task_names import canonical_task
from workers.contract.urls import parse_http_url

# Above real use; they keep a slip of the hand from occupying a worker until the time-out.
MAX_WORKLOADS = 32
MAX_BATCH_SIZE = 1024
MAX_LENGTH = 131_072
MAX_WORKLOAD_TOKENS = 1_048_576

Length = Annotated[int, Field(strict=True, ge=1, le=MAX_LENGTH)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class PassSelection(_Strict):
    """Which graph passes run: all of them, unless one of these fields is given."""

    skip: list[PassName] | None = Field(None, description="Run every pass but these.")
    only: list[PassName] | None = Field(None, description="Run these passes alone.")

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.skip is not None and self.only is not None:
            raise ValueError("Give the passes to skip or the only passes to run, not both.")
        return self

    def names(self, default: tuple[PassName, ...] = PASS_NAMES) -> tuple[PassName, ...]:
        chosen = default if self.only is None else self.only
        return tuple(n for n in PASS_NAMES if n in chosen and n not in (self.skip or ()))


class Workload(_Strict):
    """One input shape to benchmark."""

    name: str = Field(min_length=1, max_length=64, description="Its label in the report.")
    lengths: list[Length] | None = Field(
        None,
        min_length=1,
        max_length=MAX_BATCH_SIZE,
        description="For text: the tokens in each row. Shorter rows are padded.",
    )
    batch_size: int | None = Field(
        None,
        strict=True,
        ge=1,
        le=MAX_BATCH_SIZE,
        description="For images and audio, in place of `lengths`.",
    )
    cache_length: int = Field(
        0,
        strict=True,
        ge=0,
        le=MAX_LENGTH,
        description="For generation: the tokens already in the KV cache.",
    )

    @field_validator("name")
    @classmethod
    def _readable(cls, name: str) -> str:
        if not name.strip() or not name.isprintable():
            raise ValueError("Give a name of visible characters, on one line.")
        return name.strip()

    @model_validator(mode="after")
    def _one_shape(self) -> Self:
        if (self.lengths is None) == (self.batch_size is None):
            raise ValueError("Give either lengths (text) or batch_size (images and audio).")
        rows = self.batch_size or len(self.lengths or ())
        tokens = rows * (max(self.lengths or [1]) + self.cache_length)
        if tokens > MAX_WORKLOAD_TOKENS:
            raise ValueError(
                f"With padding and cache it holds {tokens:,} tokens, and the limit is "
                f"{MAX_WORKLOAD_TOKENS:,}. Use fewer or shorter rows."
            )
        return self


class OptimizeRequest(_Strict):
    """A model to export, optimize, check and benchmark."""

    model_id: str = Field(
        description="A Hub id, a Hub URL, or the absolute path of a folder on the server "
        "under `ONNXKILN_MODEL_ROOTS`.",
        examples=["facebook/bart-base"],
    )
    revision: str | None = Field(
        None, description="A branch, tag or commit. Default: the URL's, else the main branch."
    )
    task: str | None = Field(
        None,
        description="Any of the Hub's or Optimum's names for the task. Default: inferred.",
        examples=["text2text-generation"],
    )
    precision: Literal["fp32"] = Field("fp32", description="The type of the artifact's weights.")
    provider: Provider = Field("cpu", description="Where the artifact will run, and is measured.")
    logits: Literal["all", "last"] = Field(
        "all", description="For text generation, `last` computes the last token's logits alone."
    )
    passes: PassSelection = PassSelection()
    workloads: list[Workload] | None = Field(
        None,
        min_length=1,
        max_length=MAX_WORKLOADS,
        description="The shapes to benchmark. Default: some that suit the task.",
    )
    gates: Gates | None = Field(None, description="Limits that decide the job's `verdict`.")
    callback_url: str | None = Field(
        None, description="Receives the job when it has ended, signed as Standard Webhooks."
    )

    @model_validator(mode="before")
    @classmethod
    def _take_revision_from_url(cls, data: Any) -> Any:
        if not isinstance(data, dict) or not isinstance(data.get("model_id"), str):
            return data
        with suppress(KilnError):  # The field's own validator reports it.
            named = parse_model_id(data["model_id"]).revision
            given = data.get("revision")
            if named and given is None:
                return {**data, "revision": named}
            if named and isinstance(given, str) and given.strip() != named:
                raise ValueError(
                    f"The URL names the revision {named!r}, but the revision is given as "
                    f"{given[:80]!r}. Leave one of them out."
                )
        return data

    @field_validator("model_id")
    @classmethod
    def _clean_model_id(cls, text: str) -> str:
        with _as_field_error():
            return parse_model_id(text).model_id

    @field_validator("revision")
    @classmethod
    def _clean_revision(cls, text: str | None, info: ValidationInfo) -> str | None:
        if text is None:
            return None
        if is_local(info.data.get("model_id", "")):
            raise ValueError("A local folder has no revisions. Leave the revision out.")
        with _as_field_error():
            return parse_revision(text)

    @field_validator("task")
    @classmethod
    def _clean_task(cls, name: str | None) -> str | None:
        with _as_field_error():
            return None if name is None else canonical_task(name)

    @field_validator("logits")
    @classmethod
    def _suits_the_task(cls, logits: str, info: ValidationInfo) -> str:
        with _as_field_error():
            check_logits(logits, info.data.get("task"))
        return logits

    @field_validator("workloads")
    @classmethod
    def _distinct_names(cls, workloads: list[Workload] | None) -> list[Workload] | None:
        names = [workload.name for workload in workloads or ()]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"Two are named {twice[0]!r}. Give each a name of its own.")
        return workloads

    @field_validator("gates")
    @classmethod
    def _known_workload(cls, gates: Gates | None, info: ValidationInfo) -> Gates | None:
        # The default workloads depend on the model; a gate that names none of them fails later.
        names = [workload.name for workload in info.data.get("workloads") or ()]
        if gates and gates.workload and names and gates.workload not in names:
            raise ValueError(
                f"There is no workload {gates.workload!r}. The workloads are: {', '.join(names)}."
            )
        return gates

    @field_validator("callback_url")
    @classmethod
    def _clean_callback_url(cls, text: str | None) -> str | None:
        return None if text is None else str(parse_http_url(text))


def check_logits(logits: str, task: str | None) -> None:
    if logits == "last" and task not in (None, "text-generation"):
        raise KilnError(
            ErrorCode.INVALID_VALUE,
            f"Last-token logits are for text-generation, and the task is {task}. Leave logits out.",
        )


@contextmanager
def _as_field_error() -> Iterator[None]:
    """Pydantic collects only ValueErrors; the cause keeps the code."""
    try:
        yield
    except KilnError as error:
        raise ValueError(error.message) from error
