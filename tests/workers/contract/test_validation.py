import pytest

from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.validation import InvalidInput, validate


@pytest.mark.parametrize(
    ("fields", "field", "start"),
    [
        ({"accuracy": {"cosine": 0.9}}, "accuracy", "A name in accuracy should be 'mean_cosine'"),
        ({"accuracy": {"min_cosine": -1}}, "accuracy.min_cosine", "accuracy.min_cosine should be"),
        ({"[key]": 1}, "[key]", "There is no field"),
    ],
)
def test_a_wrong_name_is_told_from_a_wrong_value(fields, field, start):
    with pytest.raises(InvalidInput) as caught:
        validate(OptimizeRequest, {"model_id": "a/b", **fields})
    assert caught.value.mistakes[0].field == field
    assert caught.value.message.startswith(start)
