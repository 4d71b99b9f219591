"""The figures and sentences that pages draw from reports and events."""

import pytest

from onnxkiln_workers.reporting.charts import Axis
from onnxkiln_workers.reporting.comparison import shared_workloads
from onnxkiln_workers.reporting.findings import headline
from tests.service.dashboard.staged import a_report


@pytest.mark.parametrize(
    ("speedup", "size", "speed_words", "size_words"),
    [
        (1.5, 75_000_000, "1.50\N{MULTIPLICATION SIGN} faster", "25.0% smaller"),
        (1.03, 99_900_000, "as fast as", "the same size"),
        (0.8, 110_000_000, "1.25\N{MULTIPLICATION SIGN} slower", "10.0% larger"),
    ],
)
def test_the_sentence_claims_no_more_than_was_measured(speedup, size, speed_words, size_words):
    found = headline(a_report(speedup, size, error=3.14e-6))
    assert (found.speed[1], found.size[1], found.parity[1]) == (speed_words, size_words, "3.1e-6")


def test_workloads_are_compared_by_shape_and_not_by_name():
    first, second = a_report(1), a_report(2)
    result = second.benchmark.workloads[0]
    result.workload = result.workload.model_copy(update={"name": "other"})
    assert [pair.speedup.value for pair in shared_workloads(first, second)] == [2]
    result.workload = result.workload.model_copy(update={"name": "single", "lengths": [7]})
    assert shared_workloads(first, second) == []


@pytest.mark.parametrize("values", [[1, 1], [0, 0], [0.97, 1.61], [0, 3.2e9], [1, 1.0001]])
def test_an_axis_holds_its_values_between_a_few_ticks(values):
    axis = Axis(values, 172, 12)
    assert 2 <= len(axis.ticks) <= 6
    assert all(axis(axis.ticks[-1]) <= axis(value) <= axis(axis.ticks[0]) for value in values)
