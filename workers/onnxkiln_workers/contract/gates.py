"""Gates: the limits that a request sets on its result, and what became of each."""

from collections.abc import Sequence
from operator import not_
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

Verdict = Literal["passed", "failed"]


def _readable(name: str) -> str:
    if not name.strip() or not name.isprintable():
        raise ValueError("Give a name of visible characters, on one line.")
    return name.strip()


WorkloadName = Annotated[str, Field(min_length=1, max_length=64), AfterValidator(_readable)]


def _is_unset(limit: float | None) -> bool:
    """An older client or service refuses a gate that it does not know, even as null."""
    return limit is None


class Gates(BaseModel):
    """A missed gate leaves the artifact in place, and makes the job's verdict `failed`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    min_speedup: float | None = Field(
        None, strict=True, gt=0, description="Over the plain export, such as 1.1."
    )
    max_latency_ms: float | None = Field(
        None, strict=True, gt=0, description="The median of a run."
    )
    max_size_bytes: int | None = Field(
        None, strict=True, ge=1, le=2**53, description="The artifact's files together."
    )
    min_fused_share: float | None = Field(
        None, strict=True, ge=0, le=1, description="Of the attention blocks: 1 is all."
    )
    max_regression: float | None = Field(
        None,
        strict=True,
        ge=0,
        description="How much the median latency may exceed the baseline job's: 0.05 is 5%.",
    )
    max_first_token_ms: float | None = Field(
        None,
        strict=True,
        gt=0,
        exclude_if=_is_unset,
        description="The median time to a generation's first token.",
    )
    min_tokens_per_second: float | None = Field(
        None,
        strict=True,
        gt=0,
        exclude_if=_is_unset,
        description="The median rate of a generation, after its first token.",
    )
    workload: WorkloadName | None = Field(
        None, description="The one workload that the speed gates judge. Default: every workload."
    )
    fail_undecided: bool = Field(
        False,
        strict=True,
        exclude_if=not_,
        description="Fail a speed gate whose limit still lies inside the interval after a longer "
        "measurement. By default it passes, and its result says `undecided`.",
    )

    @property
    def limits(self) -> dict[str, float]:
        """The gates that are set."""
        return self.model_dump(exclude_none=True, exclude={"workload", "fail_undecided"})

    @property
    def speed_gates(self) -> list[str]:
        """Those that are set."""
        names = ("min_speedup", "max_latency_ms", "max_regression")
        return [name for name in names if getattr(self, name) is not None]

    @property
    def generation_gates(self) -> list[str]:
        """Those that are set."""
        names = ("max_first_token_ms", "min_tokens_per_second")
        return [name for name in names if getattr(self, name) is not None]

    @model_validator(mode="after")
    def _workload_is_judged(self) -> Self:
        if self.workload is not None and not self.speed_gates:
            raise ValueError(
                "A workload is named, but no gate judges one. Add min_speedup, max_latency_ms "
                "or max_regression, or leave the workload out."
            )
        return self

    @model_validator(mode="after")
    def _can_be_undecided(self) -> Self:
        if self.fail_undecided and not (self.speed_gates or self.generation_gates):
            raise ValueError(
                "Undecided gates are to fail, but no gate judges speed. Add one, such as "
                "min_speedup, or leave out --fail-undecided (fail_undecided in a request)."
            )
        return self


def no_such_workload(name: str | None, names: Sequence[str]) -> str:
    return f"There is no workload {name!r}. The workloads are: {', '.join(names)}."


def is_beyond(gate: str, limit: float, figure: float) -> bool:
    return figure < limit if gate.startswith("min_") else figure > limit


def _limit_is_inside(result: dict[str, Any]) -> bool:
    """Derived from the interval, so that a result of an earlier release has it too."""
    gate, limit, low, high = map(result.get, ("gate", "limit", "low", "high"))
    if gate is None or limit is None or low is None or high is None:
        return False
    return is_beyond(gate, limit, low) != is_beyond(gate, limit, high)


class GateResult(BaseModel):
    gate: str = Field(description="Its name in the request, such as `min_speedup`.")
    verdict: Literal["passed", "failed", "skipped"]
    limit: int | float
    measured: int | float | None = Field(None, description="Null where nothing could be measured.")
    low: float | None = Field(None, description="With `high`, the interval of a speed gate.")
    high: float | None = None
    undecided: bool = Field(
        default_factory=_limit_is_inside,
        description="The limit lies inside the interval, so noise hides whether it was met. The "
        "verdict is then `passed`, or `failed` under `fail_undecided`.",
    )
    workload: str | None = Field(None, description="For a speed gate: the one that fared worst.")
    baseline_job_id: str | None = Field(None, description="What `max_regression` compared with.")
    message: str


def verdict_of(results: Sequence[GateResult]) -> Verdict:
    return "failed" if any(result.verdict == "failed" for result in results) else "passed"
