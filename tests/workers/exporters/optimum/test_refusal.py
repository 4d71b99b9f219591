import pytest
import torch

from onnxkiln_workers.exporters.optimum import calls
from onnxkiln_workers.exporters.pytorch.refusal import if_pytorch_takes
from tests.bundles import Bundled
from tests.zoo import build_model


def test_the_models_own_refusal_leaves_a_note():
    notes = []
    with if_pytorch_takes("case", notes):
        build_model("vit")(torch.zeros(1, 3, 48, 48))
    assert "does not take it (Input image size" in notes[0]


def test_a_call_that_we_made_wrongly_is_not_blamed_on_the_model():
    with pytest.raises(TypeError), if_pytorch_takes("case", []):
        build_model("resnet")(pixels=torch.zeros(1, 3, 32, 32))


def test_a_fault_in_our_own_code_drops_no_case(plain_export, monkeypatch):
    monkeypatch.setattr(calls, "CACHE_NAMES", {})
    with pytest.raises(KeyError):
        Bundled(*plain_export("gpt2"))
