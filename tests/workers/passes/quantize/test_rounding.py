import numpy as np
import pytest

from onnxkiln_workers.passes.quantize.rounding import Activations, packed, round_matrix, smoothquant
from tests.workers.passes.graphs import normal


def correlated(tokens, seed):
    return normal(tokens, 16, seed=seed) @ normal(16, 128) + 0.3 * normal(tokens, 128, seed=seed)


def dequantized(rounded):
    blocks = rounded.codes_IO.reshape(len(rounded.scales_BO), -1, rounded.codes_IO.shape[1])
    exact = (blocks - rounded.zeros_BO[:, None]) * rounded.scales_BO[:, None]
    return exact.reshape(rounded.codes_IO.shape)


def seen(rows):
    activations = Activations()
    for part in np.array_split(rows, 7):
        activations.add(part)
    return activations


@pytest.mark.parametrize("bits", [4, 7, 8])
@pytest.mark.parametrize("centred", [True, False])
def test_plain_rounding_is_within_a_few_steps_and_uses_every_bit(bits, centred):
    matrix = normal(96, 40)
    rounded = round_matrix(matrix, bits, 32, centred, None)

    assert rounded.codes_IO.min() == 0
    assert 0.9 * 2**bits < rounded.codes_IO.max() < 2**bits
    steps = np.abs(np.repeat(rounded.scales_BO, 32, 0))
    assert np.median(np.abs(dequantized(rounded) - matrix) / steps) < 0.3


def test_compensation_halves_the_error_on_tokens_that_it_never_saw():
    matrix, fresh = normal(128, 48), correlated(500, seed=2)
    gram = seen(correlated(3000, seed=1)).take_gram()

    plain, compensated = (
        np.linalg.norm(fresh @ (dequantized(round_matrix(matrix, 4, 32, False, each)) - matrix))
        for each in (None, gram)
    )

    assert compensated < plain / 2


def test_one_token_with_huge_values_gets_the_most_exact_weights():
    matrix, rows = normal(128, 48), correlated(3000, seed=1)
    rows[0, [3, 70]] = 30_000, -20_000

    plain, compensated = (
        np.linalg.norm(rows[0] @ (dequantized(round_matrix(matrix, 4, 32, False, each)) - matrix))
        for each in (None, seen(rows).take_gram())
    )

    assert compensated < plain / 1.5


def test_zeros_padding_and_silent_inputs_stay_finite():
    matrix, rows = normal(40, 20), normal(5, 40)
    matrix[:, 3], rows[:, 7], rows[2] = 0, 0, 0

    restored = dequantized(round_matrix(matrix, 4, 16, False, seen(rows).take_gram()))

    assert restored.shape == (48, 20)
    assert not restored[:, 3].any()
    assert np.abs(restored[:40] - matrix).max() < 1


def test_smoothing_divides_the_loud_channel_most():
    rows = normal(400, 32)
    rows[:, 5] *= 100

    divisors = smoothquant(seen(rows), [normal(32, 64)])

    assert divisors.argmax() == 5
    assert smoothquant(Activations(), [normal(32, 64)]) is None


def test_smoothing_needs_no_gram_matrix_and_batches_add_up():
    rows, light = correlated(3000, seed=1), Activations(with_gram=False)
    light.add(rows)
    light.add(np.full((2, 128), np.nan, np.float32))

    assert light.take_gram() is None
    np.testing.assert_allclose(seen(rows).take_gram(), rows.T @ rows, rtol=1e-3, atol=0.1)
    divisors = (smoothquant(each, [normal(128, 8)]) for each in (light, seen(rows)))
    np.testing.assert_allclose(*divisors, rtol=1e-4)


def test_the_first_of_two_codes_takes_the_low_half():
    assert packed(np.array([[1, 2, 15]]), 4).tolist() == [[0x21, 0x0F]]
