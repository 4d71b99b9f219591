"""Where an artifact will run. Passes ask a target what they may emit."""

from collections.abc import Callable

from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.targets import TargetName
from onnxkiln_workers.targets.cpu import CPU
from onnxkiln_workers.targets.cuda import CUDA
from onnxkiln_workers.targets.genai import genai
from onnxkiln_workers.targets.portable import portable
from onnxkiln_workers.targets.target import Target
from onnxkiln_workers.targets.transformers_js import transformers_js

TARGETS: dict[Provider, Target] = {"cpu": CPU, "cuda": CUDA}
_CONSUMERS: dict[TargetName, Callable[[Target, OptimizeRequest], Target]] = {
    "onnxruntime": lambda base, _: base,
    "onnx": portable,
    "transformers.js": transformers_js,
    "genai": genai,
}


def target_for(request: OptimizeRequest) -> Target:
    """Raises if the request's fields cannot work together."""
    base = TARGETS[request.provider]
    if request.min_onnxruntime:
        base = base.down_to(request.min_onnxruntime)
    return _CONSUMERS[request.target](base, request)


__all__ = ["CPU", "CUDA", "TARGETS", "Target", "target_for"]
