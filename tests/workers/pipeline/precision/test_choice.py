from pathlib import Path
from types import SimpleNamespace

import pytest

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.measurements import Interval
from onnxkiln_workers.pipeline.benchmark.choice import choose, time_builds
from onnxkiln_workers.pipeline.package.account import speed_notes
from onnxkiln_workers.pipeline.quantize.builds import Build


def build(precision, speedup, worst=None, passes=True):
    def around(value):
        return Interval(value=value, low=value - 0.05, high=value + 0.05)

    result = SimpleNamespace(workload=SimpleNamespace(name="w"), speedup=around(worst or speedup))
    error = None if passes else KilnError(ErrorCode.ACCURACY_FAILED, "It missed.")
    benchmark = SimpleNamespace(speedup=around(speedup), workloads=[result])
    return Build(precision, Path(), benchmark=benchmark, error=error)


@pytest.mark.parametrize(
    ("others", "chosen"),
    [
        ([build("int8", 2), build("int4", 3)], "int4"),
        ([build("int8", 2), build("int4", 3, passes=False)], "int8"),
        ([build("int8", 2), build("int4", 2.03)], "int8"),
        ([build("int8", 2, worst=0.7)], "fp32"),
    ],
    ids=["the fastest", "of those that pass", "beyond the noise", "and never slower"],
)
def test_auto_chooses(others, chosen):
    assert choose([build("fp32", 1.2), *others]).precision == chosen


def test_a_candidate_that_missed_its_bounds_cannot_fail_the_job_in_the_benchmark():
    missed = Build(
        "int4", Path(), SimpleNamespace(passed=False), error=build("int4", 1, 1, False).error
    )

    def measure(_):
        raise RuntimeError("it does not run at this shape")

    time_builds([missed], None, measure)
    assert missed.benchmark is None
    with pytest.raises(RuntimeError):
        time_builds([Build("int8", Path())], None, measure)


def test_the_report_says_when_a_named_precision_is_slower_or_no_faster():
    assert "named int4, so it stays" in speed_notes(build("int4", 0.6), [])[0]
    assert "within the noise" in speed_notes(build("int8", 1.02), [])[0]
    assert not speed_notes(build("int8", 2), ["about the fp32 graphs"])
