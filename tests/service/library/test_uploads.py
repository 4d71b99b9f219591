"""Which of the user's files `submit` sends."""

import pytest

from onnxkiln.library.uploads import model_files
from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.contract.request import OptimizeRequest
from tests.service.cli.test_rewrite import weights_in

LONG = "w" * 200  # Its length takes two bytes in the graph.


def make(folder, names):
    """`a.onnx>b` is a graph whose weights are in b."""
    for name, _, data in (word.partition(">") for word in names.split()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(weights_in(data) if data else b"content")
    return folder


def sent(path, **fields):
    files = model_files(path, OptimizeRequest(model_id=str(path), **fields))
    return {name.partition("/")[2] for name in files}


@pytest.mark.parametrize(
    ("present", "given", "fields", "expected"),
    [
        ("a.onnx>d/w d/w d/x config.json keys.json", "a.onnx", {}, "a.onnx d/w config.json"),
        (f"a.onnx>./{LONG} {LONG}", "a.onnx", {}, f"a.onnx {LONG}"),
        ("a.onnx b.onnx config.json", "a.onnx", {}, "a.onnx"),
        ("model_q4.onnx model.onnx vocab.txt", "model_q4.onnx", {}, "model_q4.onnx vocab.txt"),
        ("onnx/model.onnx config.json", "onnx/model.onnx", {}, "model.onnx"),
        (
            "onnx/model.onnx>w onnx/w config.json 1_Pooling/config.json old/a.onnx old/a.model",
            "",
            {},
            "onnx/model.onnx onnx/w config.json 1_Pooling/config.json",
        ),
        ("model.onnx 2_Dense/model.safetensors", "", {}, "model.onnx 2_Dense/model.safetensors"),
        ("a/model.onnx b/model.onnx", "", {"subfolder": "a"}, "a/model.onnx"),
        ("a/x.onnx b/x.onnx", "", {"onnx_file": "b/x.onnx"}, "b/x.onnx"),
        ("model.onnx>w.safetensors w.safetensors", "", {}, "model.onnx w.safetensors"),
        ("onnx/x.onnx model.safetensors", "", {"onnx_file": "x.onnx"}, "onnx/x.onnx"),
        # These are paths on the server.
        ("onnx/model.onnx>gone model.safetensors", "", {}, ""),
        ("onnx/model.onnx model.safetensors config.json", "", {}, ""),
        ("model.onnx pytorch_model.bin", "", {}, ""),
        ("config.json", "", {}, ""),
        ("config.json", "elsewhere.onnx", {}, ""),
    ],
)
def test_graphs_go_with_their_data_and_companions(tmp_path, present, given, fields, expected):
    assert sent(make(tmp_path, present) / given, **fields) == set(expected.split())


@pytest.mark.parametrize(
    ("location", "cause"),
    [("../mine", "outside"), ("{}/mine", "outside"), ("link", "links to"), ("gone", "missing")],
)
def test_no_file_outside_the_folder_is_sent(tmp_path, location, cause):
    make(tmp_path, f"mine model/a.onnx>{location.format(tmp_path)}")
    (tmp_path / "model/link").symlink_to("../mine")
    for given in ("model", "model/a.onnx"):
        with pytest.raises(KilnError, match=cause):
            sent(tmp_path / given)


def test_the_links_of_a_hub_cache_are_followed(tmp_path):
    make(tmp_path, "blobs/1>weights blobs/2")
    (snapshot := tmp_path / "snapshots/abc").mkdir(parents=True)
    for name, blob in (("model.onnx", 1), ("weights", 2)):
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    assert sent(snapshot) == sent(snapshot / "model.onnx") == {"model.onnx", "weights"}
