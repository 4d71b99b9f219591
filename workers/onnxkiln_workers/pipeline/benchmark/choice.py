"""Time the builds, and choose the one to deliver."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from onnxkiln_workers.contract.measurements import Benchmark
from onnxkiln_workers.pipeline.benchmark.slowdown import slowdown
from onnxkiln_workers.pipeline.quantize.builds import Build


def time_builds(builds: list[Build], fp32: Benchmark, measure: Callable[[Path], Benchmark]) -> None:
    """Those that missed their bounds too, for the plot. One that seems slower is timed again."""
    for build in builds:
        if build.precision == "fp32":
            build.benchmark = fp32
        elif not build.error:
            build.benchmark = measure(build.folder)
            if slowdown(build.benchmark):
                build.benchmark = measure(build.folder)
        elif build.accuracy is not None and not build.accuracy.passed:
            # It has not run the parity cases. A point on the plot is not worth the job.
            with suppress(Exception):
                build.benchmark = measure(build.folder)


def choose(builds: Sequence[Build]) -> Build:
    """The fastest that passes, or else the first. A lower precision has to win beyond the noise."""
    best, *others = [build for build in builds if not build.error] or builds[:1]
    for other in others:
        if best.benchmark is None or other.benchmark is None or slowdown(other.benchmark):
            continue
        if other.benchmark.speedup.low > best.benchmark.speedup.value:
            best = other
    return best
