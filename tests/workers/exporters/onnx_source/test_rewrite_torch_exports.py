"""Files straight from `torch.onnx.export`, with no help from Optimum."""

import numpy as np
import pytest
import torch

from tests.bundles import rewrite
from tests.workers.pipeline.foreign import run

pytestmark = pytest.mark.filterwarnings("ignore")
wide = pytest.mark.wide


class Block(torch.nn.Module):
    def __init__(self, sdpa):
        super().__init__()
        self.sdpa = sdpa
        self.qkv, self.out = torch.nn.Linear(32, 96), torch.nn.Linear(32, 32)
        self.norm = torch.nn.LayerNorm(32)

    def forward(self, x, keep):
        batch, length, _ = x.shape
        q, k, v = (t.reshape(batch, length, 4, 8).transpose(1, 2) for t in self.qkv(x).chunk(3, -1))
        keep = keep[:, None, None, :].bool()
        if self.sdpa == "full mask":  # onnxruntime's Attention cannot broadcast over queries
            keep = keep.expand(batch, 1, length, length)
        if self.sdpa:
            mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, keep)
        else:
            mixed = (q @ k.transpose(-1, -2) / 2).masked_fill(~keep, -1e4).softmax(-1) @ v
        return self.norm(x + self.out(mixed.transpose(1, 2).reshape(batch, length, 32)))


class Encoder(torch.nn.Module):
    """Its inputs' names say nothing, and its tables are short."""

    def __init__(self, sdpa):
        super().__init__()
        self.words, self.places = torch.nn.Embedding(23, 32), torch.nn.Embedding(40, 32)
        self.blocks = torch.nn.ModuleList([Block(sdpa), Block(sdpa)])

    def forward(self, a, b):
        x = self.words(a) + self.places(torch.arange(a.shape[1]))
        for block in self.blocks:
            x = block(x, b)
        return x


def export(path, *, dynamo, opset, dynamic=True, sdpa=True, **options):
    torch.manual_seed(0)
    model = Encoder(sdpa).eval()
    ids = torch.randint(23, (2, 16))
    axes = {0: "rows", 1: "columns"}
    if dynamic:
        options["dynamic_shapes" if dynamo else "dynamic_axes"] = {"a": axes, "b": axes}
    arguments = (ids, torch.ones_like(ids))
    torch.onnx.export(
        model,
        arguments,
        path,
        input_names=["a", "b"],
        opset_version=opset,
        dynamo=dynamo,
        **options,
    )
    return model


@pytest.mark.parametrize(
    "options",
    [
        {"dynamo": False, "opset": 14},
        {"dynamo": False, "opset": 17, "dynamic": False},
        {"dynamo": False, "opset": 20, "sdpa": False},
        {"dynamo": False, "opset": 17, "export_modules_as_functions": {Block, torch.nn.Embedding}},
        {"dynamo": True, "opset": 18, "external_data": True},
        pytest.param({"dynamo": True, "opset": 18, "optimize": False}, marks=wide),
        pytest.param({"dynamo": True, "opset": 21, "dynamic": False, "sdpa": False}, marks=wide),
        pytest.param({"dynamo": True, "opset": 23, "sdpa": False}, marks=wide),
        pytest.param({"dynamo": True, "opset": 23, "sdpa": "full mask"}, marks=wide),
    ],
    ids=lambda options: " ".join(f"{k}={v}" for k, v in options.items())[:55],
)
def test_it_is_fused_agrees_with_pytorch_and_is_then_left_alone(tmp_path, options):
    model = export(tmp_path / "in.onnx", **options)
    report = rewrite(tmp_path / "in.onnx", tmp_path / "once.onnx")
    assert report.dropped_passes == []
    assert "Softmax" not in report.graphs[0].operators_after
    names = " ".join(case.name for case in report.parity.cases)
    assert all(kind in names for kind in ("right padding", "left padding", "holes"))

    ids = torch.randint(23, (5, 31) if options.get("dynamic", True) else (2, 16))
    mask = torch.ones_like(ids)
    mask[1, :6] = 0
    (actual,) = run(tmp_path / "once.onnx", {"a": ids.numpy(), "b": mask.numpy()})
    np.testing.assert_allclose(actual, model(ids, mask).detach().numpy(), atol=1e-4)

    rewrite(tmp_path / "once.onnx", tmp_path / "twice.onnx")
    assert (tmp_path / "twice.onnx").read_bytes() == (tmp_path / "once.onnx").read_bytes()


def test_a_half_precision_graph_gets_a_bound_to_match(tmp_path):
    ids = torch.randint(23, (2, 16))
    model = Encoder(sdpa=False).eval().half()
    torch.onnx.export(model, (ids, torch.ones_like(ids)), tmp_path / "in.onnx", dynamo=False)
    report = rewrite(tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert report.dropped_passes == []
    assert "16 bits" in report.notes[-1]


def test_a_sequence_first_layer_whose_mask_marks_the_padding_is_checked(tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.TransformerEncoderLayer(32, 4, 48)

        def forward(self, x, mask):
            return self.layer(x, src_key_padding_mask=mask)

    arguments = (torch.randn(12, 3, 32), torch.zeros(3, 12, dtype=torch.bool))
    names = ["x", "key_padding_mask"]
    torch.onnx.export(Model().eval(), arguments, tmp_path / "in", input_names=names, dynamo=False)
    report = rewrite(tmp_path / "in", tmp_path / "out.onnx")
    assert report.dropped_passes == []
    assert [block.fused for block in report.graphs[0].attention] == [True]
    assert "12 x 3 x 32, left padding" in {case.name for case in report.parity.cases}
