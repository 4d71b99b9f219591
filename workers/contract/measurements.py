"""The figures in a report: parity with PyTorch, and speed against the plain export."""

from pydantic import BaseModel, Field

from workers.contract.graphs import Provider
from workers.contract.request import Workload


class ParityCase(BaseModel):
    name: str
    output: str
    error: float | None = Field(description="Null where no number applies; see `detail`.")
    bound: float
    passed: bool
    detail: str | None = None


class Parity(BaseModel):
    passed: bool
    cases: list[ParityCase]


class Interval(BaseModel):
    value: float
    low: float
    high: float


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
    size_bytes: int
    load_ms: float
    nodes: int


class Benchmark(BaseModel):
    provider: Provider
    threads: int
    confidence: float
    workloads: list[WorkloadResult]
    speedup: Interval = Field(description="The geometric mean over the workloads.")
    baseline: Footprint
    optimized: Footprint
