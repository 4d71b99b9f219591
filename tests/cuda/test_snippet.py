"""Optimum binds outputs by default on CUDA. It can on the CPU too, which shows when that fails."""

from dataclasses import replace

import pytest

from onnxkiln_workers.exporters.optimum.snippet import usage_snippet
from onnxkiln_workers.targets import CUDA
from tests.bundles import Bundled


def run_on_the_cpu(snippet):
    names = {"print": lambda *_: None}
    exec(snippet.replace("CUDAExecution", "CPUExecution").replace('"cuda"', '"cpu"'), names)
    return names


@pytest.mark.parametrize(
    ("name", "last_logits", "binds"),
    [
        ("bert", False, True),
        ("llama", True, True),
        ("flan-t5", False, False),
        pytest.param("bart", False, True, marks=pytest.mark.wide),
        pytest.param("qwen3", False, False, marks=pytest.mark.wide),
    ],
)
def test_the_snippet_turns_binding_off_only_where_it_fails(
    plain_export, tmp_path, monkeypatch, name, last_logits, binds
):
    source, plain = plain_export(name)
    source = replace(source, last_logits=last_logits)
    Bundled(source, plain).optimize(tmp_path / "artifact", [], CUDA)
    monkeypatch.chdir(tmp_path / "artifact")
    snippet = usage_snippet(source, "cuda")
    assert ("use_io_binding=False" not in snippet) == binds

    bound = snippet.replace(", use_io_binding=False", "").replace(
        'Provider")', 'Provider", use_io_binding=True)'
    )
    if binds:
        assert run_on_the_cpu(bound)["model"].use_io_binding
    else:
        assert "tokens" in run_on_the_cpu(snippet)
        with pytest.raises(RuntimeError, match="invalid dimensions for output"):
            run_on_the_cpu(bound)
