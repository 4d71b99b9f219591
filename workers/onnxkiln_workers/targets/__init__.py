"""Where an artifact will run. Passes ask a target what they may emit."""

from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.targets.cpu import CPU
from onnxkiln_workers.targets.cuda import CUDA
from onnxkiln_workers.targets.target import Target

TARGETS: dict[Provider, Target] = {"cpu": CPU, "cuda": CUDA}

__all__ = ["CPU", "CUDA", "TARGETS", "Target"]
