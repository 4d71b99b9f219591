import pytest
import torch

from tests.workers.passes import blocks as b
from tests.workers.passes.graphs import rewrite

WEIGHT = torch.linspace(0.5, 2, b.WIDTH)


def variance(x, axis=-1):
    return x.pow(2).mean(axis, keepdim=True) + 0.01


@pytest.mark.parametrize("opset", [11, 14, 18])
@pytest.mark.parametrize(
    "norm",
    [
        lambda x: WEIGHT * (x * variance(x).rsqrt()),
        lambda x: x / variance(x).sqrt() * WEIGHT,
        lambda x: variance(x).pow(-0.5) * x * (1 + WEIGHT),
        lambda x: x * ((x * x).mean(2, keepdim=True) + 0.01).sqrt().reciprocal(),
    ],
)
def test_each_spelling_becomes_one_operator(norm, opset):
    _, report = rewrite(b.export(lambda x, mask: norm(x), opset=opset), b.FEEDS)
    assert report.operators_after == {"RMSNormalization": 1}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * variance(x, axis=1).rsqrt(),
        lambda x: x * variance(x).sqrt(),
        lambda x: x * variance(x + 1).rsqrt(),
        lambda x: torch.nn.functional.layer_norm(x, [b.WIDTH], WEIGHT),
    ],
    ids=["another axis", "no inverse", "another tensor's variance", "a layer norm"],
)
def test_other_norms_stay(function):
    _, report = rewrite(b.export(lambda x, mask: function(x), opset=14), b.FEEDS)
    assert "RMSNormalization" not in report.operators_after
    assert report.opsets["ai.onnx"] == 14
