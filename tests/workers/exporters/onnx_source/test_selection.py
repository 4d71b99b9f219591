import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.checkpoint.hub import open_repository
from onnxkiln_workers.exporters.onnx_source.selection import select_graphs
from onnxkiln_workers.exporters.resolve import choose_producer
from tests.mock_hub import Repo, serve_hub


def folder_of(tmp_path, files):
    for file in files.split():
        (tmp_path / "repo" / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "repo" / file).write_text("{}")
    return tmp_path / "repo"


def selected(model, emit=lambda event: None, **fields):
    request = OptimizeRequest(model_id=str(model), **fields)
    repository = open_repository(request, emit)
    assert choose_producer(repository, request) == "onnx_source"
    return select_graphs(repository, request)


def paths(selection):
    return {name: selection.folder.prefix + file for name, file in selection.graphs.items()}


ENCODER = "config.json onnx/model.onnx onnx/model_fp16.onnx onnx/model_q4.onnx"
SEQ2SEQ = "config.json " + " ".join(
    f"onnx/{part}{variant}.onnx"
    for part in (
        "encoder_model",
        "decoder_model",
        "decoder_with_past_model",
        "decoder_model_merged",
    )
    for variant in ("", "_fp16")
)
VOICES = "en/amy/low/amy.onnx en/amy/low/amy.onnx.json de/eva/low/eva.onnx"


def pair(folder="", variant=""):
    parts = ("encoder_model", "decoder_model_merged")
    return {f"{part}.onnx": f"{folder}{part}{variant}.onnx" for part in parts}


@pytest.mark.parametrize(
    ("files", "fields", "graphs", "companions"),
    [
        ("config.json model.onnx", {}, {"model.onnx": "model.onnx"}, ""),
        ("yolo.onnx", {}, {"model.onnx": "yolo.onnx"}, ""),
        (ENCODER, {}, {"model.onnx": "onnx/model.onnx"}, ""),
        (ENCODER, {"subfolder": "onnx/"}, {"model.onnx": "onnx/model.onnx"}, ""),
        (ENCODER + " onnx/config.json", {}, {"model.onnx": "onnx/model.onnx"}, "onnx/"),
        (ENCODER, {"onnx_file": "model_q4.onnx"}, {"model.onnx": "onnx/model_q4.onnx"}, ""),
        (
            ENCODER + " model.safetensors",
            {"onnx_file": "onnx/model.onnx"},
            {"model.onnx": "onnx/model.onnx"},
            "",
        ),
        (SEQ2SEQ, {}, pair("onnx/"), ""),
        (SEQ2SEQ, {"onnx_file": "onnx/decoder_model_merged_fp16.onnx"}, pair("onnx/", "_fp16"), ""),
        ("encoder_model_q4.onnx decoder_model_merged_q4.onnx", {}, pair(variant="_q4"), ""),
        (VOICES, {"subfolder": "de/eva"}, {"model.onnx": "de/eva/low/eva.onnx"}, "de/eva/low/"),
        (
            VOICES,
            {"onnx_file": "en/amy/low/amy.onnx"},
            {"model.onnx": "en/amy/low/amy.onnx"},
            "en/amy/low/",
        ),
    ],
)
def test_the_graphs_and_their_config_are_found(tmp_path, files, fields, graphs, companions):
    selection = selected(folder_of(tmp_path, files), **fields)
    assert (paths(selection), selection.companions.prefix) == (graphs, companions)


@pytest.mark.parametrize(
    ("files", "file", "belongs"),
    [
        ("config.json bert.onnx", "bert.onnx", True),
        ("config.json model_fp16.onnx model.onnx", "model_fp16.onnx", True),
        ("config.json bert.onnx yolo.onnx", "yolo.onnx", False),
    ],
)
def test_a_lone_file_takes_only_a_config_that_is_its_own(tmp_path, files, file, belongs):
    selection = selected(folder_of(tmp_path, files) / file)
    assert (selection.folder.name, paths(selection)) == (file, {"model.onnx": file})
    assert (selection.companions is not None) == belongs


@pytest.mark.parametrize(
    ("fields", "code", "named"),
    [
        ({}, ErrorCode.INVALID_VALUE, "v06.onnx, v07.onnx and 4 more. Choose one with --onnx-file"),
        ({"onnx_file": "v99.onnx"}, ErrorCode.MODEL_NOT_FOUND, "Its graphs are v00.onnx"),
        ({"onnx_file": "../outside.onnx"}, ErrorCode.INVALID_VALUE, "leads out of repo"),
        ({"onnx_file": "/outside.onnx"}, ErrorCode.INVALID_VALUE, "leads out of repo"),
        ({"subfolder": ".."}, ErrorCode.INVALID_VALUE, "leads out of repo"),
    ],
)
def test_an_open_or_wrong_choice_is_explained(tmp_path, fields, code, named):
    folder = folder_of(tmp_path, " ".join(f"v{n:02}.onnx" for n in range(12)))
    (tmp_path / "outside.onnx").touch()
    # Unvalidated: the repository confines a path, whatever the request's own checks do.
    request = OptimizeRequest(model_id=str(folder)).model_copy(update=fields)
    with pytest.raises(KilnError) as caught:
        choose_producer(open_repository(request, print), request)
    assert caught.value.code == code
    assert named in caught.value.message


@pytest.fixture
def published(tmp_path, monkeypatch):
    """A graph whose data has an unusual name, beside a variant that is not wanted."""
    folder = folder_of(tmp_path, "config.json onnx/model_q4.onnx onnx/parts/other.bin")
    weight = numpy_helper.from_array(np.ones(25_000, np.float32), "w")
    output = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [25_000])
    graph = helper.make_graph([helper.make_node("Neg", ["w"], ["y"])], "g", [], [output], [weight])
    path = folder / "onnx/model.onnx"
    onnx.save(helper.make_model(graph), path, save_as_external_data=True, location="parts/w.bin")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    with serve_hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.repos["acme/graph"] = Repo(folder)
        yield hub


def test_only_the_chosen_graph_and_the_data_that_it_names_are_downloaded(published):
    events = []
    selection = selected("acme/graph", events.append)
    assert published.downloaded() == set()
    path = selection.fetch()["model.onnx"]
    assert published.downloaded() == {"onnx/model.onnx", "onnx/parts/w.bin"}
    assert (path.parent / "parts/w.bin").stat().st_size == events[-1].done_bytes == 100_000


def test_external_data_counts_against_the_size_limit(published, monkeypatch):
    monkeypatch.setenv("ONNXKILN_MAX_MODEL_BYTES", "50000")
    with pytest.raises(KilnError) as caught:
        selected("acme/graph").fetch()
    assert caught.value.code == ErrorCode.MODEL_TOO_LARGE
    assert published.downloaded() == {"onnx/model.onnx"}
