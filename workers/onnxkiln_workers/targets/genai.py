"""The target genai."""

from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.targets.target import Target, cannot_work


def genai(base: Target, request: OptimizeRequest) -> Target:
    raise cannot_work("The target genai is not built yet. Ask for another.")
