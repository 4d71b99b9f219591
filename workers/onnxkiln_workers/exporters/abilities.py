"""Print what this machine can run. A worker asks once, in a process of its own, so that it never
loads onnxruntime itself.

Each line says more than the one before: a driver that crashes or hangs leaves a worker for CPUs.
"""

import sys

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.contract.orders import Abilities
from onnxkiln_workers.exporters.checkpoint.transformers5.environment import TRANSFORMERS
from onnxkiln_workers.pipeline.runtime.machine import (
    EXPORT_LIBRARIES,
    GRAPH_LIBRARIES,
    describe_machine,
    library_versions,
)

# Another release of any of these may build another artifact, or measure other figures.
_LIBRARIES = (
    *GRAPH_LIBRARIES,
    *EXPORT_LIBRARIES,
    *("numpy", "peft", "sentence-transformers"),
    # These turn samples into the inputs that calibrate a model and measure its accuracy.
    *("tokenizers", "sentencepiece", "pillow", "torchvision", "soundfile", "soxr"),
)


def main() -> None:
    _tell("cpu")
    from onnxkiln_workers.pipeline.runtime.sessions import require_provider

    try:
        require_provider("cuda")
        from onnxkiln_workers.exporters.pytorch.model import require_gpu

        require_gpu()
    except KilnError as error:
        sys.exit(error.message)
    _tell("cpu", "cuda")


def _tell(*providers: Provider) -> None:
    abilities = Abilities(
        providers=providers,
        machine=describe_machine(providers[-1]),
        versions=library_versions(_LIBRARIES) | {"transformers 5": TRANSFORMERS},
    )
    print(abilities.model_dump_json(), flush=True)


if __name__ == "__main__":
    main()
