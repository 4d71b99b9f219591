"""Builds in fp16, for a target whose passes must be judged on the kernels that it has for that."""

from collections.abc import Callable, Sequence
from pathlib import Path

from onnxkiln_workers.contract.errors import ErrorCode
from onnxkiln_workers.contract.measurements import Benchmark, Interval
from onnxkiln_workers.pipeline.build import Build


class HalfForms:
    """The fp16 form of any fp32 build. Only the last one that it made stays on disk."""

    def __init__(
        self, halve: Callable[[Build], Build], base: Build, candidates: Sequence[Build]
    ) -> None:
        self._halve = halve
        given = next((each for each in candidates if each.precision == "fp16"), None)
        self._given = {base.folder: given} if given else {}
        self._made: dict[Path, Build] = {}

    def of(self, build: Build) -> Build:
        if build.folder not in self._given | self._made:
            self.close()
            self._made[build.folder] = self._halve(build)
        half = (self._given | self._made)[build.folder]
        if half.error and half.error.code == ErrorCode.OUT_OF_MEMORY:
            raise half.error  # No pass is to blame.
        return half

    def close(self) -> None:
        while self._made:
            self._made.popitem()[1].discard()


def relative_to(reference: Benchmark, benchmark: Benchmark) -> Benchmark:
    """With its speed-ups over another build that was timed against the same baseline."""

    def over(own: Interval, other: Interval) -> dict[str, Interval]:
        return {"speedup": own.over(other)}

    pairs = zip(benchmark.workloads, reference.workloads, strict=True)
    workloads = [own.model_copy(update=over(own.speedup, other.speedup)) for own, other in pairs]
    overall = over(benchmark.speedup, reference.speedup)
    return benchmark.model_copy(update={"workloads": workloads, **overall})
