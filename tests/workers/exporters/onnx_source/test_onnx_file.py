import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.exporters.onnx_source.onnx_file import read_model
from tests.bundles import rewrite
from tests.service.processes import onnxkiln
from tests.workers.pipeline.foreign import parsed, run, save_graph, tensor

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
        rewrite(source, target)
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
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize("is_initializer", [False, True])
def test_a_sparse_tensor_is_named_as_the_obstacle(tmp_path, is_initializer):
    path = parsed(tmp_path / "in.onnx", "(float[4] x) => (float[4] y) { y = Add(x, c) }")
    model, tensor_of = onnx.load(path), onnx.numpy_helper.from_array
    sparse = onnx.helper.make_sparse_tensor(
        tensor_of(np.ones(1, np.float32), "c"), tensor_of(np.array([1])), [4]
    )
    if is_initializer:
        model.graph.sparse_initializer.append(sparse)
    else:
        model.graph.node.insert(
            0, onnx.helper.make_node("Constant", [], ["c"], sparse_value=sparse)
        )
    onnx.save(model, path)
    with pytest.raises(KilnError, match="stores sparse tensors"):
        read_model(path)


def test_a_file_cut_off_at_any_byte_is_truncated(tmp_path):
    whole = save_with_data(tmp_path / "in.onnx").read_bytes()
    for length in range(1, len(whole)):
        (tmp_path / "cut.onnx").write_bytes(whole[:length])
        assert "truncated" in refusal(tmp_path / "cut.onnx", tmp_path / "out.onnx").message


def test_the_output_keeps_working_without_the_input_and_in_another_folder(tmp_path):
    source = save_with_data(tmp_path / "in" / "model.onnx")
    feed = {"x": np.ones((2, 40), np.float32)}
    expected = run(source, feed)
    rewrite(source, tmp_path / "out" / "model.onnx")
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
    assert rewrite(snapshot / "model.onnx", tmp_path / "out.onnx").parity.passed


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


def outside(name="secret"):
    item = onnx.TensorProto(name=name, dims=[4], data_type=onnx.TensorProto.FLOAT)
    item.data_location = item.EXTERNAL
    item.external_data.add(key="location", value="../secret.bin")
    return item


def holder(**attributes):
    return helper.make_node("Holder", [], ["held"], **attributes)


def body(*weights, nodes=()):
    return helper.make_graph(nodes, "body", [], [], weights)


PLACES = {
    "a list of tensors": lambda m: m.graph.node.append(holder(values=[outside()])),
    "a branch in a branch": lambda m: m.graph.node.append(
        holder(body=body(nodes=[holder(bodies=[body(outside())])]))
    ),
    "a function": lambda m: m.functions.add(name="f", node=[holder(value=outside())]),
    "a function's default": lambda m: m.functions.add(
        name="f", attribute_proto=[helper.make_attribute("value", outside())]
    ),
    "a sparse tensor": lambda m: m.graph.sparse_initializer.add(values=outside()),
    "the training graph": lambda m: m.training_info.add(algorithm=body(outside())),
}


@pytest.mark.parametrize("place", PLACES)
def test_no_tensor_anywhere_in_the_file_can_name_data_outside(tmp_path, place):
    source = save_with_data(tmp_path / "in" / "model.onnx")
    (tmp_path / "secret.bin").write_bytes(bytes(16))
    model = onnx.load(source, load_external_data=False)
    PLACES[place](model)
    source.write_bytes(model.SerializeToString())
    with pytest.raises(KilnError, match="outside the model's folder"):
        read_model(source)


def test_neither_a_linked_folder_nor_a_second_location_leads_outside(tmp_path):
    (tmp_path / "secret.bin").write_bytes(bytes(2 * WEIGHT.nbytes))
    source = save_with_data(tmp_path / "in" / "model.onnx", "up/secret.bin")
    (source.parent / "up").symlink_to(tmp_path)
    with pytest.raises(KilnError, match="outside the model's folder"):
        read_model(source)

    source = save_with_data(tmp_path / "twice" / "model.onnx", "../secret.bin")
    model = onnx.load(source, load_external_data=False)
    for item in (model.graph.initializer[0], model.graph.node[0].attribute[0].t):
        item.external_data.add(key="location", value="weights.bin")
        item.external_data.add(key="basepath", value=str(tmp_path))
    source.write_bytes(model.SerializeToString())
    read, files = read_model(source)
    assert files == {source.parent / "weights.bin"}
    np.testing.assert_array_equal(read.graph.initializers["w"].const_value.numpy(), WEIGHT)


@pytest.mark.parametrize("name", ["model.onnx", "weights.bin", "link.onnx", "."])
def test_the_input_and_its_data_are_never_replaced(tmp_path, name):
    source = save_with_data(tmp_path / "model.onnx")
    (tmp_path / "link.onnx").symlink_to(source)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert (
        "Give -o the name of a new file"
        in onnxkiln("rewrite", source, "-o", tmp_path / name).stderr
    )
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
        report = rewrite(source, tmp_path / "out" / "big.onnx")
        assert [entry.path for entry in report.files] == ["big.onnx", "big.onnx_data"]
        (tmp_path / "table.bin").unlink()
        moved = (tmp_path / "out").rename(tmp_path / "moved") / "big.onnx"
        assert run(moved, {"ids": np.array([0, rows - 1])})[0].sum(1).tolist() == [0, width]
    finally:
        shutil.rmtree(tmp_path)
