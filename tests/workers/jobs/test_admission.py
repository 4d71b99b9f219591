import pytest

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.jobs.submit.admission import admit


@pytest.fixture
def root(tmp_path):
    for folder in ("model", "cached", "leaky", "nested", "common"):
        (tmp_path / "root" / folder).mkdir(parents=True)
    (tmp_path / "root-private").mkdir()
    root = tmp_path / "root"
    (root / "blob").write_text("{}")
    (root / "alias").symlink_to("model")
    (root / "cached" / "config.json").symlink_to("../blob")
    (root / "cached" / "itself").symlink_to(".")
    (root / "exit").symlink_to("../root-private")
    (root / "leaky" / "config.json").symlink_to("../../root-private/config.json")
    (root / "nested" / "module").symlink_to("../common")
    (root / "common" / "weights").symlink_to("../../root-private")
    return root


@pytest.mark.parametrize(
    ("path", "real"), [("model/", "model"), ("alias", "model"), ("model/../cached", "cached")]
)
def test_a_folder_under_a_root_is_admitted_by_its_real_path(root, path, real):
    assert admit(OptimizeRequest(model_id=f"{root}/{path}"), [root]).model_id == str(root / real)


@pytest.mark.parametrize(
    ("path", "code"),
    [
        ("../root-private", "path_not_allowed"),
        ("../missing", "path_not_allowed"),
        ("exit", "path_not_allowed"),
        ("leaky", "path_not_allowed"),
        ("nested", "path_not_allowed"),
        ("missing", "model_not_found"),
        ("blob", "model_not_found"),
        pytest.param("x" * 300, "model_not_found", id="too long"),
    ],
)
def test_nothing_leads_out_of_the_roots(root, path, code):
    with pytest.raises(KilnError) as caught:
        admit(OptimizeRequest(model_id=f"{root}/{path}"), [root])
    assert caught.value.code == code


def test_no_folder_is_allowed_by_default(root):
    with pytest.raises(KilnError, match="ONNXKILN_MODEL_ROOTS"):
        admit(OptimizeRequest(model_id=str(root / "model")), [])


def test_a_graph_keeps_its_name_and_its_folder_even_if_it_is_a_link(root):
    (root / "model" / "net.onnx").symlink_to("../blob")
    request = OptimizeRequest(model_id=f"{root}/alias/net.onnx")
    assert admit(request, [root]).model_id == f"{root}/model/net.onnx"
    with pytest.raises(KilnError, match="Leave subfolder and onnx_file out"):
        admit(request.model_copy(update={"subfolder": "onnx"}), [root])


@pytest.mark.parametrize("path", ["leaky/net.onnx", "model/out.onnx", "exit/in.onnx"])
def test_neither_a_graph_nor_what_lies_beside_it_leads_out_of_the_roots(root, path):
    for folder in ("leaky", "exit"):
        (root / folder / "net.onnx").touch()
    (root / "model" / "out.onnx").symlink_to("../exit/net.onnx")
    (root / "exit" / "in.onnx").symlink_to(root / "blob")
    with pytest.raises(KilnError) as caught:
        admit(OptimizeRequest(model_id=f"{root}/{path}"), [root])
    assert caught.value.code == "path_not_allowed"
