"""Optimum binds outputs by default on CUDA. It can on the CPU too, which shows when that fails."""

import shutil
from dataclasses import replace

import pytest

from onnxkiln_workers.exporters.optimum.snippet import usage_snippet
from onnxkiln_workers.pipeline.optimize.graphs import optimize_graphs
from onnxkiln_workers.pipeline.runtime.runner import graph_files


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
    plain_export, tmp_path, name, last_logits, binds
):
    subject, plain = plain_export(name)
    subject = replace(subject, last_logits=last_logits)
    shutil.copytree(plain, tmp_path, dirs_exist_ok=True)
    optimize_graphs(graph_files(plain), tmp_path, [], subject.config, "cuda", last_logits)
    snippet = usage_snippet(subject, "cuda", str(tmp_path))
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
