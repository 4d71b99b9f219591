"""The figures in a report: parity with PyTorch, and speed against the plain export."""

from collections.abc import Iterable

from pydantic import BaseModel, Field

from onnxkiln_workers.contract.digits import digits_between, scientific
from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.contract.request import Workload


class ParityCase(BaseModel):
    name: str
    output: str
    error: float | None = Field(
        description="Relative to the output's scale. Null where no number applies; see `detail`."
    )
    bound: float
    passed: bool
    detail: str | None = None

    @property
    def figures(self) -> tuple[str, str]:
        """The error and the bound as text, in as many digits as tell them apart."""
        if self.error is None:
            return "\N{EN DASH}", scientific(self.bound)
        digits = digits_between(self.error, self.bound)
        return scientific(self.error, digits), scientific(self.bound, digits)


class Parity(BaseModel):
    passed: bool
    cases: list[ParityCase]

    @classmethod
    def of(cls, cases: Iterable[ParityCase]) -> "Parity":
        """A check that compared nothing has not passed."""
        cases = list(cases)
        return cls(passed=bool(cases) and all(case.passed for case in cases), cases=cases)

    @classmethod
    def join(cls, *parts: "Parity") -> "Parity":
        cases = [case for part in parts for case in part.cases]
        return cls(passed=bool(parts) and all(part.passed for part in parts), cases=cases)

    @property
    def failure(self) -> str | None:
        """The first failed case, in a sentence."""
        for case in self.cases:
            if not case.passed:
                off = "off by {} of its scale, where {} is allowed".format(*case.figures)
                cause = case.detail if case.error is None else off
                return f"In the case '{case.name}', {case.output}: {cause}."
        return None if self.passed else "No case could be run."


class Interval(BaseModel):
    value: float
    low: float
    high: float

    def over(self, other: "Interval") -> "Interval":
        """The ratio. It excludes 1 only if the two do not overlap."""
        return Interval(
            value=self.value / other.value, low=self.low / other.high, high=self.high / other.low
        )


class Timing(BaseModel):
    runs: int
    p50_ms: Interval
    p90_ms: float | None = Field(description="Null where too few runs stand behind it.")
    p99_ms: float | None = Field(description="Null where too few runs stand behind it.")
    throughput: float = Field(description="In the workload's `throughput_unit`.")


class WorkloadResult(BaseModel):
    workload: Workload
    throughput_unit: str
    baseline: Timing
    optimized: Timing
    speedup: Interval


class Footprint(BaseModel):
    size_bytes: int = Field(description="The graphs with their external data, and no other file.")
    load_ms: float = Field(description="To create their sessions: the faster of two loads.")
    nodes: int


class GenerationTiming(BaseModel):
    """Each figure is the median of the runs."""

    runs: int
    first_token_ms: Interval = Field(description="From the prepared inputs, with any encoder.")
    tokens_per_second: Interval = Field(description="Of the tokens after the first.")
    total_ms: Interval


class Generation(BaseModel):
    """A greedy search on one row. Both sides run in one loader, so the gain is the graphs'."""

    loader: str = Field(description="That of the model card's snippet.")
    prompt_tokens: int | None = Field(description="Null for a model that reads no text.")
    new_tokens: int
    baseline: GenerationTiming
    optimized: GenerationTiming
    speedup: Interval = Field(description="Of the whole generation.")


class Benchmark(BaseModel):
    provider: Provider
    threads: int
    confidence: float
    workloads: list[WorkloadResult]
    speedup: Interval = Field(description="The geometric mean over the workloads.")
    baseline: Footprint
    optimized: Footprint
    generation: Generation | None = Field(None, description="For a model that generates.")
