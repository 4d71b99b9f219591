"""The target transformers.js."""

from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.targets.target import Target, cannot_work


def transformers_js(base: Target, request: OptimizeRequest) -> Target:
    raise cannot_work("The target transformers.js is not built yet. Ask for another.")
