from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.validation import validate
from onnxkiln_workers.targets import target_for


def target_with(**fields):
    return target_for(validate(OptimizeRequest, {"model_id": "acme/model", **fields}))


OLDEST, PORTABLE = target_with(min_onnxruntime="1.20"), target_with(target="onnx")
