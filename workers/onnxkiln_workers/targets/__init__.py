"""Where an artifact will run. Passes ask a target what they may emit."""

from dataclasses import dataclass

from onnxkiln_workers.contract.graphs import Provider


@dataclass(frozen=True)
class Target:
    provider: Provider


TARGETS: dict[Provider, Target] = {"cpu": Target("cpu"), "cuda": Target("cuda")}
