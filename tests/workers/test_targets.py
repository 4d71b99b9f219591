import pytest

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.request import OptimizeRequest
from tests.targets import target_with


@pytest.mark.parametrize(
    ("given", "release", "opset", "ir_version"),
    [
        ("1.20", "1.20", 21, 10),
        (" v1.21.0 ", "1.21", 22, 10),
        ("1.23.2", "1.23.2", 22, 11),
        ("1.24", "1.24", 23, 13),
    ],
)
def test_a_release_sets_the_ceilings(given, release, opset, ir_version):
    target = target_with(min_onnxruntime=given)
    assert (target.release, target.max_opset, target.max_ir_version) == (release, opset, ir_version)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"min_onnxruntime": 1.20}, "in quotes"),
        ({"min_onnxruntime": "1.2"}, "before 1.20"),
        ({"min_onnxruntime": "1.19.2"}, "before 1.20"),
        ({"min_onnxruntime": "latest"}, "Write it as 1.20"),
        ({"min_onnxruntime": "1.20; pip"}, "no release"),
        ({"min_onnxruntime": "1.24", "provider": "cuda"}, "from onnxruntime 1.30 on"),
        ({"target": "onnx", "precision": "int4"}, "no 4-bit type"),
        ({"target": "tensorrt"}, "'onnx'"),
        ({"publish": "name-alone"}, "OWNER/NAME"),
        ({"publish": "https://huggingface.co/acme/model/tree/dev"}, "OWNER/NAME"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(fields, words):
    with pytest.raises(KilnError, match=words) as refusal:
        target_with(**fields)
    assert refusal.value.code == ErrorCode.INVALID_VALUE


def test_auto_tries_no_precision_that_the_target_lacks():
    assert target_with(target="onnx").auto_precisions(decodes=True) == ["fp32", "int8"]


def test_the_defaults_leave_a_stored_key_as_it_was():
    options = OptimizeRequest(model_id="a/b", target="onnxruntime", publish="a/c").options()
    assert not {"target", "min_onnxruntime", "publish"} & options.keys()
