import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.pipeline.rewrite import rewrite_file
from tests.workers.pipeline.foreign import run, save_graph, tensor

WEIGHT = np.arange(1600, dtype=np.float32).reshape(40, 40)


def save_with_data(path, location="weights.bin"):
    """An initializer and a Constant's tensor, both external."""
    path.parent.mkdir(exist_ok=True)
    nodes = [
        helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(WEIGHT.T.copy())),
        helper.make_node("MatMul", ["x", "w"], ["h"]),
        helper.make_node("MatMul", ["h", "c"], ["y"]),
    ]
    save_graph(path, nodes, [tensor("x", ["n", 40])], [tensor("y", ["n", 40])], {"w": WEIGHT})
    external = {"location": "weights.bin", "convert_attribute": True}
    onnx.save(onnx.load(path), path, save_as_external_data=True, **external)
    model = onnx.load(path, load_external_data=False)
    for item in (model.graph.initializer[0], model.graph.node[0].attribute[0].t):
        next(entry for entry in item.external_data if entry.key == "location").value = location
    path.write_bytes(model.SerializeToString())
    return path


def refusal(source, target):
    with pytest.raises(KilnError) as caught:
        rewrite_file(source, target, emit=print)
    return caught.value


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b'{"model_type": "bert"}', "another format"),
        (b"\n\x00", "another format"),
        (b"PK\x03\x04 and so on", "PyTorch checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (None, "cannot be read"),
    ],
)
def test_a_file_that_is_not_onnx_is_named_for_what_it_is(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "in.onnx").write_bytes(content)
    error = refusal(tmp_path / "in.onnx", tmp_path / "out" / "out.onnx")
    assert error.code == ErrorCode.NOT_ONNX
    assert cause in error.message
    assert not (tmp_path / "out").exists()


def test_a_file_cut_off_at_any_byte_is_truncated(tmp_path):
    whole = save_with_data(tmp_path / "in.onnx").read_bytes()
    for length in range(1, len(whole)):
        (tmp_path / "cut.onnx").write_bytes(whole[:length])
        assert "truncated" in refusal(tmp_path / "cut.onnx", tmp_path / "out.onnx").message


def test_the_output_keeps_working_without_the_input_and_in_another_folder(tmp_path):
    source = save_with_data(tmp_path / "in" / "model.onnx")
    feed = {"x": np.ones((2, 40), np.float32)}
    expected = run(source, feed)
    rewrite_file(source, tmp_path / "out" / "model.onnx", emit=print)
    shutil.rmtree(source.parent)
    moved = (tmp_path / "out").rename(tmp_path / "moved") / "model.onnx"
    np.testing.assert_allclose(run(moved, feed), expected, rtol=1e-5)
    assert str(tmp_path).encode() not in moved.read_bytes()


def test_a_model_and_its_data_may_be_links_as_in_the_hubs_cache(tmp_path):
    snapshot, blobs = tmp_path / "snapshot", tmp_path / "blobs"
    save_with_data(snapshot / "model.onnx")
    blobs.mkdir()
    for index, path in enumerate(list(snapshot.iterdir())):
        path.symlink_to(path.rename(blobs / str(index)))
    assert rewrite_file(snapshot / "model.onnx", tmp_path / "out.onnx", emit=print).parity.passed


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("gone.bin", "is missing"),
        ("short.bin", "is truncated"),
        ("../weights.bin", "outside"),
        ("link.bin", "outside"),
        ("{tmp_path}/weights.bin", "outside"),
    ],
)
def test_external_data_must_be_whole_and_beside_the_model(tmp_path, location, cause):
    source = save_with_data(tmp_path / "in" / "model.onnx", location.format(tmp_path=tmp_path))
    data = (source.parent / "weights.bin").rename(tmp_path / "weights.bin")
    (source.parent / "link.bin").symlink_to(data)
    (source.parent / "short.bin").write_bytes(data.read_bytes()[:-1])
    error = refusal(source, tmp_path / "out.onnx")
    assert error.code == ErrorCode.BAD_EXTERNAL_DATA
    assert cause in error.message


@pytest.mark.parametrize("name", ["model.onnx", "weights.bin", "link.onnx", "."])
def test_the_input_and_its_data_are_never_replaced(tmp_path, name):
    source = save_with_data(tmp_path / "model.onnx")
    (tmp_path / "link.onnx").symlink_to(source)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "Name another output file" in refusal(source, tmp_path / name).message
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.wide
def test_a_model_past_2_gb_gets_a_data_file_that_moves_with_it(tmp_path):
    rows, width = 2**17 + 64, 2**12
    with (tmp_path / "table.bin").open("wb") as file:
        file.seek((rows - 1) * width * 4)
        file.write(np.ones(width, np.float32).tobytes())
    nodes = [helper.make_node("Gather", ["table", "ids"], ["y"])]
    source = save_graph(
        tmp_path / "in.onnx", nodes, [tensor("ids", ["n"], np.int64)], [tensor("y", ["n", width])]
    )
    model = onnx.load(source)
    table = model.graph.initializer.add(name="table", dims=[rows, width])
    table.data_type, table.data_location = table.FLOAT, table.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    source.write_bytes(model.SerializeToString())
    try:
        report = rewrite_file(source, tmp_path / "out" / "big.onnx", emit=print)
        assert [entry.path for entry in report.files] == ["big.onnx", "big.onnx_data"]
        (tmp_path / "table.bin").unlink()
        moved = (tmp_path / "out").rename(tmp_path / "moved") / "big.onnx"
        assert run(moved, {"ids": np.array([0, rows - 1])})[0].sum(1).tolist() == [0, width]
    finally:
        shutil.rmtree(tmp_path)
