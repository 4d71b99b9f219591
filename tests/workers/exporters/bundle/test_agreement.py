from dataclasses import replace

import numpy as np
import pytest

from onnxkiln_workers.exporters.bundle.agreement import BOUND, Finding, compare, expect, judge

RANDOM = np.random.default_rng(0)
VALUES = RANDOM.normal(size=(2, 9, 500)).astype(np.float32)
NOISE = RANDOM.uniform(-1, 1, VALUES.shape).astype(np.float32)
MASK = np.array([[1] * 9, [0] * 4 + [1] * 5])


def agrees(actual, reference, real=None, **options):
    return judge("case", "output", [compare(actual, expect(reference, real), **options)]).passed


def changed(array, index, value):
    copy = array.copy()
    copy[index] = value
    return copy


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_the_bound_follows_the_outputs_scale(scale):
    reference = VALUES * np.float32(scale)
    assert agrees(reference + NOISE * np.float32(1e-5 * scale), reference)
    assert not agrees(reference + NOISE * np.float32(1e-3 * scale), reference)


def test_rounding_in_large_logits_passes():
    logits = 3 * VALUES - 120
    assert agrees(logits + 1e-4 * NOISE, logits)


@pytest.mark.parametrize(
    "reference",
    [3 * VALUES - 120, changed(VALUES, (0, 0, 7), 3000), changed(VALUES, (..., 7), 3000)],
    ids=["shared offset", "one outlier", "an outlier channel"],
)
def test_an_offset_or_an_outlier_does_not_hide_a_fault_at_one_position(reference):
    wrong = changed(reference, (1, 5), reference[1, 5] + 5e-3 * NOISE[1, 5])
    assert np.abs(wrong - reference).max() < BOUND * np.abs(reference).max()
    assert not agrees(wrong, reference)


def test_one_wrong_value_fails():
    assert not agrees(changed(VALUES, (1, 8, 499), VALUES[1, 8, 499] + 0.01), VALUES)


def test_padded_positions_may_hold_any_number_but_not_nan():
    assert agrees(changed(VALUES, (1, 2), 99), VALUES, MASK)
    assert not agrees(changed(VALUES, (1, 4), 99), VALUES, MASK)
    assert not agrees(changed(VALUES, (1, 2), np.nan), VALUES, MASK)


def test_padding_is_left_out_of_an_output_with_one_value_for_each_position():
    scores = VALUES[..., 0]
    assert agrees(changed(scores, (1, 2), 99), scores, MASK)
    assert not agrees(changed(scores, (1, 4), 99), scores, MASK)


@pytest.mark.parametrize(
    ("actual", "reference", "cause"),
    [
        (changed(VALUES, (0, 0, 0), np.nan), VALUES, "NaN"),
        (VALUES * np.nan, VALUES * np.nan, "NaN"),
        (changed(VALUES, (0, 0, 0), np.inf), VALUES, "infinite"),
        (VALUES, changed(VALUES, (0, 0, 0), -np.inf), "infinite"),
        (VALUES[:1], VALUES, "shape"),
        (VALUES[None], VALUES, "shape"),
        (VALUES.astype(np.float64), VALUES, "type"),
        (np.array([1, 2]), np.array([1, 3]), "1 of 2 values"),
    ],
)
def test_what_has_no_error_figure_fails_with_its_cause(actual, reference, cause):
    finding = compare(actual, expect(reference))
    assert finding.error is None
    assert cause in finding.detail
    assert not judge("case", "output", [Finding(0.0), finding]).passed


@pytest.mark.parametrize("lowest", [-np.inf, np.finfo(np.float32).min])
def test_suppressed_logits_neither_fail_nor_inflate_the_scale(lowest):
    reference = changed(VALUES, (..., 3), lowest)
    assert agrees(reference.copy(), reference)
    assert not agrees(changed(reference, (0, 0, 0), 50), reference)


def test_a_lone_score_near_zero_is_judged_on_the_scale_of_the_other_cases():
    score = np.array([[1e-3]], np.float32)
    assert agrees(score + 2e-6, score, usual_peak=8.0)
    assert not agrees(score + 2e-2, score, usual_peak=8.0)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (0, 4, 1, 16)])
def test_scalars_and_empty_outputs_agree_with_themselves(shape):
    assert agrees(np.ones(shape, np.float32), np.ones(shape, np.float32))


def test_a_large_reference_is_thinned_but_keeps_its_first_and_last_position():
    expected = expect(VALUES, limit=2000)
    assert expected.values.size <= 2000
    for position in [(0, 0), (1, 8)]:
        assert compare(changed(VALUES, position, 0), expected).error > BOUND
    assert compare(changed(VALUES, (0, 1, 0), np.nan), expected).error is None


@pytest.mark.parametrize(
    ("actual", "agrees"),
    [([np.nan, 2], True), ([np.nan, 3], False), ([0, 2], False), ([np.nan, np.nan], False)],
)
def test_a_graphs_own_nan_is_matched_in_place_and_pytorchs_never(actual, agrees):
    expected, actual = expect(np.array([np.nan, 2.0])), np.array(actual, float)
    assert (compare(actual, replace(expected, nan_is_a_value=True)).error == 0) == agrees
    assert compare(actual, expected).error is None
