"""On a simulated clock: nothing here depends on this machine's speed."""

import numpy as np
import pytest

from onnxkiln_workers.pipeline.benchmark.timing import MIN_ROUNDS, interleave, speedup_of, timing_of


class Machine:
    def __init__(self, seed=0, noise=0.0, drift=lambda now: 1.0):
        self.now, self.order = 0.0, []
        self.random, self.noise, self.drift = np.random.default_rng(seed), noise, drift

    def work(self, name, seconds):
        def run():
            self.order.append(name)
            self.now += seconds * self.drift(self.now) * self.random.lognormal(0, self.noise)

        return run

    def race(self, baseline, optimized, seconds, earlier=None, first=None):
        sides = self.work("A", baseline), self.work("B", optimized)
        return interleave(*sides, seconds, earlier, first, clock=lambda: self.now)


def test_sides_take_turns_after_a_warm_up_that_is_not_counted():
    machine = Machine(drift=lambda now: 3.0 if now == 0 else 1.0)
    rounds = machine.race(0.1, 0.1, seconds=2)
    assert "".join(machine.order).startswith("ABABAB" + "ABBAABBA")
    assert rounds.baseline.max() == pytest.approx(0.1)


def test_a_machine_that_slows_down_halfway_does_not_look_like_a_speed_up():
    machine = Machine(noise=0.02, drift=lambda now: 1 + now / 5)
    speedup = speedup_of([machine.race(0.02, 0.02, seconds=10)])
    assert speedup.low <= 1 <= speedup.high
    assert speedup.value == pytest.approx(1, abs=0.03)


def test_the_interval_covers_the_true_speed_up_about_as_often_as_it_claims():
    found = [speedup_of([Machine(seed, 0.2).race(0.06, 0.04, seconds=3)]) for seed in range(100)]
    assert sum(speedup.low <= 1.5 <= speedup.high for speedup in found) >= 88
    assert all(speedup.low > 1 for speedup in found)


def test_the_overall_speed_up_is_the_geometric_mean():
    workloads = [Machine().race(0.04, 0.01, 1), Machine().race(0.5, 0.5, 1)]
    assert speedup_of(workloads).value == pytest.approx(2)


@pytest.mark.parametrize(("cost", "longest"), [(1e-4, 0.1), (0.03, 5.2), (0.3, 5.7)])
def test_a_sitting_ends_on_time_or_sooner(cost, longest):
    machine = Machine()
    machine.race(cost, cost, seconds=5)
    assert machine.now < longest


@pytest.mark.parametrize(("cost", "more_runs"), [(60, MIN_ROUNDS - 1), (0.9, MIN_ROUNDS + 1)])
def test_a_slow_model_gets_the_fewest_rounds_and_a_very_slow_one_no_warm_up(cost, more_runs):
    machine = Machine()
    assert machine.race(cost, cost, 2, first=(cost, cost)).baseline.shape == (MIN_ROUNDS, 1)
    assert machine.order.count("A") == more_runs


def test_a_slow_first_run_of_a_quick_model_is_not_counted():
    assert Machine().race(0.01, 0.01, 1, first=(5, 5)).baseline.max() == pytest.approx(0.01)


def test_a_second_sitting_adds_to_the_first():
    first = Machine().race(1e-4, 1e-4, seconds=5)
    both = Machine().race(0.03, 0.03, seconds=5, earlier=first)
    assert len(both.baseline) == len(both.optimized) > len(first.baseline)


@pytest.mark.parametrize(
    ("runs", "has_p90", "has_p99"), [(49, False, False), (50, True, False), (500, True, True)]
)
def test_a_percentile_is_null_until_enough_runs_stand_behind_it(runs, has_p90, has_p99):
    timing = timing_of(np.full((runs, 1), 0.002), items=128)
    assert (timing.runs, timing.p50_ms.value) == (runs, 2)
    assert (timing.p90_ms is not None, timing.p99_ms is not None) == (has_p90, has_p99)
    assert timing.throughput == pytest.approx(64_000)
