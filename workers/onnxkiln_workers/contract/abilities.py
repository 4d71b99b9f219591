"""What a worker's machine and libraries can do, as `pipeline.abilities` finds it."""

from pydantic import BaseModel

from onnxkiln_workers.contract.report import Machine


class Abilities(BaseModel):
    # Plain text: a worker of a later release may know more providers.
    providers: tuple[str, ...]
    machine: Machine
    versions: dict[str, str]
