"""`onnxkiln rewrite` around a scripted pipeline: its flags, and the files that it may replace."""

import json

import numpy as np
import onnx
import pytest

from onnxkiln_workers.samples import id_of, read_samples
from tests.service.processes import SCRIPTED, assert_refused, onnxkiln


def weights_in(file):
    tensor = onnx.TensorProto(name="weight", external_data=[{"key": "location", "value": file}])
    return onnx.ModelProto(graph={"initializer": [tensor]}).SerializeToString()


@pytest.fixture
def rewrite(tmp_path):
    for name in ("in.onnx", "segfaults.onnx", "notes.txt"):
        (tmp_path / name).write_bytes(weights_in("one.onnx_data"))
    return lambda *arguments: onnxkiln("rewrite", *arguments, cwd=tmp_path, **SCRIPTED)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_flags_reach_the_pipeline_and_external_data_lands_beside_the_graph(rewrite, tmp_path):
    result = rewrite(
        *("in.onnx", "-o", "new/out.onnx", "--json", "--provider=cuda"),
        *("--passes=expand-removal,attention-fusion", "--num-heads=4", "--hidden-size=32"),
    )
    assert json.loads(json.loads(result.stdout)["notes"][0]) == {
        "passes": ["attention-fusion", "expand-removal"],
        "provider": "cuda",
        "num_heads": 4,
        "hidden_size": 32,
    }
    assert set(contents(tmp_path / "new")) == {"out.onnx", "out.onnx_data"}
    assert rewrite("in.onnx", "-o", "new/out.onnx").returncode == 0


def test_samples_reach_the_pipeline(rewrite, tmp_path):
    np.savez(tmp_path / "inputs.npz", x=np.ones((2, 3), "float32"))
    result = rewrite("in.onnx", "-o", "out.onnx", "--samples", "inputs.npz")
    assert f"samples {id_of(read_samples(tmp_path / 'inputs.npz').packed())}" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "code"),
    [
        ("missing.onnx -o out.onnx", 2, "not_onnx"),
        ("in.onnx -o out.onnx --passes magic", 2, "invalid_value"),
        ("in.onnx -o out.onnx --num-heads 0", 2, "invalid_value"),
        ("in.onnx -o out.onnx --samples missing.npz", 2, "invalid_samples"),
        ("in.onnx -o in.onnx", 2, "output_not_empty"),
        ("in.onnx -o notes.txt", 2, "output_not_empty"),
        ("in.onnx -o .", 2, "output_not_empty"),
        ("segfaults.onnx -o in.onnx", 1, "crashed"),
    ],
)
def test_a_refusal_or_failure_changes_no_file(rewrite, tmp_path, arguments, status, code):
    before = contents(tmp_path)
    assert_refused(rewrite(*arguments.split()), status, code)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("data", "status"), [("out.onnx_data", 1), ("out.onnx", 2)])
def test_the_input_s_external_data_is_never_replaced(rewrite, tmp_path, data, status):
    for name in ("in.onnx", "out.onnx"):
        (tmp_path / name).write_bytes(weights_in(f"./{data}"))
    (tmp_path / data).write_text("the input's weights")
    before = contents(tmp_path)
    assert_refused(rewrite("in.onnx", "-o", "out.onnx"), status, "output_not_empty")
    assert contents(tmp_path) == before
