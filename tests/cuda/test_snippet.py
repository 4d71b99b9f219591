"""Optimum's snippet for CUDA, run as written but for the provider's name.

On CUDA its classes bind by default, and take each input's address for one on the GPU. They can
bind on the CPU too, where a tensor's class stands for the device that it is on.
"""

from contextlib import chdir
from dataclasses import replace

import pytest
import torch
from optimum.onnxruntime.base import ORTSessionMixin

from onnxkiln_workers.exporters.optimum.snippet import TO_THE_GPU, usage_snippet
from onnxkiln_workers.targets import CUDA
from tests.bundles import Bundled

UNBOUND = ", use_io_binding=False"


class OnGpu(torch.Tensor):
    def numpy(self, *, force=False):
        assert force, "can't convert a tensor on the GPU to numpy"
        return self.as_subclass(torch.Tensor).numpy(force=True)


@pytest.fixture
def run_as_on_a_gpu(monkeypatch):
    to, bind, names = torch.Tensor.to, ORTSessionMixin._prepare_io_binding, {}

    def moved(tensor, *args, **options):
        is_moved = args[:1] == ("cuda",)
        return tensor.as_subclass(OnGpu) if is_moved else to(tensor, *args, **options)

    def checked(model, *args, **options):
        on_the_host = [n for n, value in names["inputs"].items() if not isinstance(value, OnGpu)]
        assert not on_the_host, "host memory would be bound as the GPU's"
        names["bound"] = True
        return bind(model, *args, **options)

    def run(snippet, folder):
        binding = "" if UNBOUND in snippet else ", use_io_binding=True"
        names.clear()
        names["print"] = lambda *_: None
        with chdir(folder):
            exec(
                snippet.replace('"CUDAExecutionProvider"', f'"CPUExecutionProvider"{binding}'),
                names,
            )
        return names

    monkeypatch.setattr(torch.Tensor, "to", moved)
    monkeypatch.setattr(ORTSessionMixin, "_prepare_io_binding", checked)
    return run


def wide(*values):
    return pytest.param(*values, marks=pytest.mark.wide)


@pytest.mark.parametrize(
    ("name", "task", "last_logits", "how"),
    [
        ("bert", None, False, "bound"),
        ("distilbert", None, False, "bound"),
        ("vit", None, False, "bound"),
        ("wav2vec2", None, False, "unbound"),
        ("wav2vec2", "audio-classification", False, "bound"),
        ("llama", None, True, "bound"),
        ("flan-t5", None, False, "cannot be bound"),
        wide("roberta", None, False, "bound"),
        wide("electra", None, False, "bound"),
        wide("albert", None, False, "bound"),
        wide("vit", "feature-extraction", False, "unbound"),
        wide("wav2vec2", "feature-extraction", False, "cannot be bound"),
        wide("hubert", None, False, "through the session"),
        wide("bart", None, False, "bound"),
        wide("qwen3", None, False, "cannot be bound"),
    ],
)
def test_inputs_are_where_they_are_read_and_binding_is_off_where_it_fails(
    plain_export, run_as_on_a_gpu, tmp_path, name, task, last_logits, how
):
    source, folder = plain_export(name, task)
    source = replace(source, last_logits=last_logits)
    if source.model.can_generate():
        Bundled(source, folder).optimize(folder := tmp_path / "artifact", [], CUDA)
    snippet = usage_snippet(source, "cuda")
    names = run_as_on_a_gpu(snippet, folder)
    assert "outputs" in names or "tokens" in names
    assert ("bound" in names, "feed" in names) == (how == "bound", how == "through the session")
    if how == "cannot be bound":
        with pytest.raises(RuntimeError, match=r"(?i)invalid dimensions for output|shape"):
            run_as_on_a_gpu(snippet.replace(UNBOUND, ""), folder)


def test_the_stand_in_notices_inputs_that_stay_on_the_host(plain_export, run_as_on_a_gpu):
    source, folder = plain_export("bert")
    with pytest.raises(AssertionError, match="host memory"):
        run_as_on_a_gpu(usage_snippet(source, "cuda").replace(TO_THE_GPU, ""), folder)
