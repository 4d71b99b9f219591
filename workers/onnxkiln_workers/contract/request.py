"""What a caller asks for. A request that validates is also normalised: equal jobs compare equal."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from onnxkiln_workers.contract.accuracy import Bounds, RequestedPrecision, highest_bound
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.gates import Gates, WorkloadName, no_such_workload
from onnxkiln_workers.contract.graphs import PASS_NAMES, PassName, Provider
from onnxkiln_workers.contract.model_id import (
    is_graph,
    is_local,
    parse_inner_path,
    parse_model_id,
    parse_repository,
    parse_revision,
    upload_hash,
)
from onnxkiln_workers.contract.samples import MAX_COLUMN, TEXT_COLUMN
from onnxkiln_workers.contract.targets import TargetName, parse_release
from onnxkiln_workers.contract.task_names import canonical_task
from onnxkiln_workers.contract.urls import parse_http_url
from onnxkiln_workers.contract.validation import FieldError, InvalidInput

# Above real use; they keep a slip of the hand from occupying a worker until the time-out.
MAX_WORKLOADS = 32
MAX_BATCH_SIZE = 1024
MAX_LENGTH = 131_072
MAX_WORKLOAD_TOKENS = 1_048_576

Length = Annotated[int, Field(strict=True, ge=1, le=MAX_LENGTH)]
Exporter = Literal["optimum", "traced"]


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

    name: WorkloadName = Field(description="Its label in the report.")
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
        description="A Hub id, a Hub URL, an id from `POST /models`, or the absolute path of a "
        "folder or an `.onnx` file on the server under `ONNXKILN_MODEL_ROOTS`.",
        examples=["facebook/bart-base"],
    )
    revision: str | None = Field(
        None, description="A branch, tag or commit. Default: the URL's, else the main branch."
    )
    subfolder: str | None = Field(
        None, max_length=1024, description="Where in the repository or folder the model lies."
    )
    onnx_file: str | None = Field(
        None,
        max_length=1024,
        description="The graph to take, where the source holds several.",
        examples=["onnx/model_fp16.onnx"],
    )
    task: str | None = Field(
        None,
        description="Any of the Hub's or Optimum's names for the task. Default: inferred.",
        examples=["text2text-generation"],
    )
    precision: RequestedPrecision = Field(
        "fp32",
        description="The type of the artifact's weights. `auto` delivers the fastest that passes "
        "the accuracy check.",
    )
    provider: Provider = Field("cpu", description="Where the artifact will run, and is measured.")
    target: TargetName = Field(
        "onnxruntime",
        description="Who loads the artifact. `onnx` is any runtime that reads standard operators.",
    )
    min_onnxruntime: str | None = Field(
        None,
        description="The oldest release on which the artifact must be right, from 1.20.",
        examples=["1.20"],
    )
    logits: Literal["all", "last"] = Field(
        "all", description="For text generation, `last` computes the last token's logits alone."
    )
    outputs: list[Literal["attentions", "hidden_states"]] = Field(
        [], description="Further outputs, one for each layer: `hidden_states.0` and so on."
    )
    exporter: Exporter | None = Field(
        None, description="Default: Optimum where it can export the model, and else a trace."
    )
    trust_remote_code: bool = Field(
        False,
        strict=True,
        description="Run the repository's own code where transformers has no class for it. A "
        "service does so only for the commits in `ONNXKILN_TRUSTED_CODE`.",
    )
    passes: PassSelection = PassSelection()
    workloads: list[Workload] | None = Field(
        None,
        min_length=1,
        max_length=MAX_WORKLOADS,
        description="The shapes to benchmark. Default: some that suit the task.",
    )
    benchmark: bool = Field(True, strict=True, description="False leaves the timing out.")
    samples: list[str] | list[tuple[str, str]] | str | None = Field(
        None,
        description="For calibration and the accuracy check: texts, pairs of texts, or the id of "
        "an upload. Default: a small built-in set.",
    )
    text_column: str | None = Field(
        None,
        max_length=MAX_COLUMN,
        exclude_if=lambda column: column is None,
        description=f"{TEXT_COLUMN} A file is read when it is uploaded, so give it there too: "
        "the request is refused if its upload was read from another column.",
        examples=["review"],
    )
    accuracy: Bounds | None = Field(
        None,
        description="Bounds by metric, in place of the defaults. A missed bound fails the job. "
        "`max_score_drop` bounds the loss in each score against the samples' labels.",
        examples=[{"top_token_agreement": 0.9}],
    )
    gates: Gates | None = Field(None, description="Limits that decide the job's `verdict`.")
    callback_url: str | None = Field(
        None, description="Receives the job when it has ended, signed as Standard Webhooks."
    )
    publish: str | None = Field(
        None,
        description="A Hub repository, OWNER/NAME, that gets the artifact once the gates pass.",
    )
    force: bool = Field(False, strict=True, description="Run again even if a result can be reused.")

    def options(self) -> dict[str, Any]:
        """What changes how a model is built or measured, however the request spelled it."""
        others = {"model_id", "revision", "gates", "callback_url", "publish", "force"}
        others.add("text_column")  # The samples' id stands for what it chose.
        # Left at their defaults, these change no key that was stored before they existed.
        later = "outputs", "exporter", "trust_remote_code", "target", "min_onnxruntime"
        others |= {n for n in later if getattr(self, n) == type(self).model_fields[n].default}
        return self.model_dump(mode="json", exclude=others) | {"passes": self.passes.names()}

    @model_validator(mode="before")
    @classmethod
    def _take_the_rest_from_url(cls, data: Any) -> Any:
        if not isinstance(data, dict) or not isinstance(data.get("model_id"), str):
            return data
        with suppress(KilnError):  # The field's own validator reports it.
            reference = parse_model_id(data["model_id"])
            for field in ("revision", "subfolder"):
                named, given = getattr(reference, field), data.get(field)
                if named and given is None:
                    data = {**data, field: named}
                elif named and isinstance(given, str) and given.strip().rstrip("/") != named:
                    raise ValueError(
                        f"The URL names the {field} {named!r}, but the {field} is given as "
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
        if is_local(model_id := info.data.get("model_id", "")) or upload_hash(model_id):
            kind = "A local folder" if is_local(model_id) else "An upload"
            raise ValueError(f"{kind} has no revisions. Leave the revision out.")
        with _as_field_error():
            return parse_revision(text)

    @field_validator("subfolder", "onnx_file")
    @classmethod
    def _clean_path(cls, text: str | None, info: ValidationInfo) -> str | None:
        path = None if text is None else parse_inner_path(text)
        if path and info.field_name == "onnx_file" and not is_graph(path):
            raise ValueError("Give the name of an .onnx file, such as onnx/model_fp16.onnx.")
        return path

    @field_validator("benchmark")
    @classmethod
    def _auto_needs_timing(cls, benchmark: bool, info: ValidationInfo) -> bool:
        if not benchmark and info.data.get("precision") == "auto":
            raise ValueError(
                "The precision auto chooses by the benchmark, which is switched off. Name a "
                "precision, or leave out --no-benchmark (benchmark in a request)."
            )
        return benchmark

    @field_validator("task")
    @classmethod
    def _clean_task(cls, name: str | None) -> str | None:
        with _as_field_error():
            return None if name is None else canonical_task(name)

    @field_validator("min_onnxruntime", mode="before")
    @classmethod
    def _clean_release(cls, text: Any) -> str | None:
        return None if text is None else parse_release(text)

    @field_validator("publish")
    @classmethod
    def _clean_repository(cls, text: str | None) -> str | None:
        return None if text is None else parse_repository(text)

    @field_validator("logits")
    @classmethod
    def _suits_the_task(cls, logits: str, info: ValidationInfo) -> str:
        with _as_field_error():
            check_logits(logits, info.data.get("task"))
        return logits

    @field_validator("outputs")
    @classmethod
    def _each_output_once(cls, outputs: list[str]) -> list[str]:
        return sorted(set(outputs))

    @field_validator("exporter")
    @classmethod
    def _gives_the_outputs(cls, exporter: str | None, info: ValidationInfo) -> str | None:
        if exporter == "optimum" and info.data.get("outputs"):
            raise ValueError("Optimum exports no further outputs. Leave out one of the two.")
        return exporter

    @field_validator("workloads")
    @classmethod
    def _distinct_names(cls, workloads: list[Workload] | None) -> list[Workload] | None:
        names = [workload.name for workload in workloads or ()]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"Two are named {twice[0]!r}. Give each a name of its own.")
        return workloads

    @field_validator("samples", mode="before")
    @classmethod
    def _one_kind_of_sample(cls, samples: Any) -> Any:
        return samples if samples is None else check_inline(samples)

    @field_validator("text_column")
    @classmethod
    def _names_a_files_column(cls, column: str | None, info: ValidationInfo) -> str | None:
        if not (column := (column or "").strip()):
            return None
        if not column.isprintable():
            raise ValueError("This is no name of a column. Write it in one line, without tabs.")
        if isinstance(info.data.get("samples"), list):
            raise ValueError("A list of texts has no columns. Give a file, or leave this out.")
        return column

    @field_validator("accuracy")
    @classmethod
    def _possible_bounds(cls, bounds: Bounds | None) -> Bounds | None:
        for metric, bound in (bounds or {}).items():
            if bound > highest_bound(metric):
                raise ValueError(f"{metric} lies between 0 and 1, and its bound is {bound:g}.")
        return dict(sorted(bounds.items())) if bounds else None

    @field_validator("gates")
    @classmethod
    def _can_be_judged(cls, gates: Gates | None, info: ValidationInfo) -> Gates | None:
        timed = [*gates.speed_gates, *gates.generation_gates] if gates else []
        if timed and info.data.get("benchmark") is False:
            raise ValueError(
                f"{timed[0]} judges the benchmark, which is switched off. Drop that "
                "gate, or leave out --no-benchmark (benchmark in a request)."
            )
        if gates and gates.generation_gates and info.data.get("target") == "transformers.js":
            raise ValueError(
                f"{gates.generation_gates[0]} judges a generation, and none is timed in "
                "transformers.js. Drop that gate, or use max_latency_ms."
            )
        # For the default workloads, see `workload_names`.
        names = [workload.name for workload in info.data.get("workloads") or ()]
        if gates and gates.workload and names and gates.workload not in names:
            raise ValueError(no_such_workload(gates.workload, names))
        return gates

    @field_validator("callback_url")
    @classmethod
    def _clean_callback_url(cls, text: str | None) -> str | None:
        return None if text is None else str(parse_http_url(text))


def check_inline(samples: Any) -> Any:
    """One message for a wrong shape, where the union would give one for each of its members."""
    if isinstance(samples, str):
        if not re.fullmatch(r"[\w-]{1,128}", samples, re.ASCII):
            raise ValueError("This is no id of an upload. Give texts as a list, even a single one.")
        return samples
    if not isinstance(samples, list) or not samples:
        raise ValueError("Give a list of texts, a list of pairs of texts, or the id of an upload.")
    paired = isinstance(samples[0], list | tuple)
    for number, sample in enumerate(samples, 1):
        texts = sample if paired and isinstance(sample, list | tuple) else [sample]
        if len(texts) != 1 + paired or not all(isinstance(text, str) for text in texts):
            kind = "pair of texts" if paired else "text"
            raise ValueError(f"Sample {number} is no {kind}. Give only texts, or only pairs.")
        if any(re.search("[\0\ud800-\udfff]", text) for text in texts):
            raise ValueError(f"Sample {number} holds a NUL or half a surrogate pair. Remove it.")
    return samples


def refuse_text_column(request: OptimizeRequest) -> None:
    """For a request that has no samples, and will get none."""
    if request.text_column:
        message = "A text column is named, and there are no samples. Give their file too."
        mistake = FieldError(field="text_column", code=ErrorCode.INVALID_VALUE, message=message)
        raise InvalidInput([mistake])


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
