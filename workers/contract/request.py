"""What a caller asks for."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from workers.contract.graphs import PASS_NAMES, PassName, Provider


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class PassSelection(_Strict):
    skip: list[PassName] | None = None
    only: list[PassName] | None = None

    def names(self) -> tuple[PassName, ...]:
        chosen = PASS_NAMES if self.only is None else self.only
        return tuple(n for n in PASS_NAMES if n in chosen and n not in (self.skip or ()))


class Workload(_Strict):
    name: str
    lengths: list[int] | None = None
    batch_size: int | None = None
    cache_length: int = 0


class OptimizeRequest(_Strict):
    model_id: str
    revision: str | None = None
    task: str | None = None
    precision: Literal["fp32"] = "fp32"
    provider: Provider = "cpu"
    passes: PassSelection = PassSelection()
    workloads: list[Workload] | None = None
