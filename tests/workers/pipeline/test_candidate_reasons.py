"""Why `auto` passed over a candidate, in words that agree with its figures."""

from dataclasses import replace
from pathlib import Path

import pytest

from onnxkiln_workers.contract.measurements import Interval
from onnxkiln_workers.pipeline.build import Build
from onnxkiln_workers.pipeline.package.report import _candidate
from onnxkiln_workers.pipeline.search import choose
from onnxkiln_workers.reporting.markdown import candidate_table
from tests.service.dashboard.staged import a_report

FULL = Build(Path("none"), (), [], precision="fp32", benchmark=a_report(1.58).benchmark)


@pytest.mark.parametrize(
    ("low", "value", "high", "reason"),
    [
        (
            1.41,
            1.85,
            2.2,
            "Its gain over fp32 is within the noise",
        ),
        (1.45, 1.55, 1.65, "It is as fast as fp32, within the noise."),
        (1.15, 1.2, 1.25, "fp32 is faster."),
        (0.7, 0.8, 0.9, "It is slower: the workloads ran at 0.80x"),
        (1.75, 1.85, 1.95, "int8 is faster."),
    ],
)
def test_the_reason_agrees_with_the_speedups(low, value, high, reason):
    speedup = Interval(low=low, value=value, high=high)
    benchmark = FULL.benchmark.model_copy(update={"speedup": speedup})
    builds = [FULL, replace(FULL, precision="int8", benchmark=benchmark)]
    candidates = [_candidate(build, choose(builds)) for build in builds]
    (loser,) = (one for one in candidates if not one.delivered)
    assert loser.reason.startswith(reason)
    assert reason in candidate_table(candidates)
