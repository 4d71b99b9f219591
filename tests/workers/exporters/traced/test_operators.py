"""Each spelling, exported at one size and run at another, against PyTorch's own function."""

import io

import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn import functional

from onnxkiln_workers.exporters.traced.operators import Respelled


def rotated(x):
    turn = torch.polar(torch.ones_like(x[..., :2]), x[..., 2:]) * 1.5
    return torch.view_as_real(torch.view_as_complex(x.reshape(*x.shape[:-1], 2, 2)) * turn)


def resized(mode):
    return lambda x: functional.interpolate(
        x[None], (x.shape[1] // 2, 7), mode=mode, antialias=True
    )


def marked(x):
    return torch.zeros_like(x, dtype=torch.bool).scatter_(2, x.argmax(2, keepdim=True), True)


FUNCTIONS = {
    "permute": lambda x: x.permute(0, -1, -2),
    "repeat_interleave": lambda x: x.repeat_interleave(3, dim=-2),
    "tensor_split": lambda x: torch.tensor_split(x, [1, 3], dim=1)[2],
    "rms_norm": lambda x: functional.rms_norm(x, [4], eps=1e-3),
    "expm1": lambda x: torch.expm1(x / 1e4) * 1e4,
    "diff": lambda x: torch.diff(x, dim=1, prepend=x[:, :1]),
    "cumsum": lambda x: (x > 0).cumsum(1),
    "unfold": lambda x: x.unfold(1, 3, 2),
    "scatter_": marked,
    "complex": rotated,
    "bicubic": resized("bicubic"),
    "bilinear": resized("bilinear"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_gives_pytorchs_result_at_another_size(name):
    class Model(torch.nn.Module):
        def forward(self, x):
            return FUNCTIONS[name](x)

    torch.manual_seed(0)
    traced, other, file = torch.randn(2, 6, 4), torch.randn(3, 11, 4), io.BytesIO()
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "rows", 1: "length"}}}
    with Respelled():
        torch.onnx.export(Model(), traced, file, opset_version=18, dynamo=False, **options)
    (found,) = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": other.numpy()})
    np.testing.assert_allclose(found, Model()(other).numpy(), atol=1e-5)
