"""The folder that holds transformers 5. Put ahead of this environment, it shares its PyTorch."""

import sys
from pathlib import Path

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.pipeline.runtime import libraries

TRANSFORMERS = "5.27.1"
# With what it needs in another release than transformers 4 does.
PINS = (
    f"transformers=={TRANSFORMERS}",
    *("huggingface-hub==2.8.0", "tokenizers==0.23.3"),
    *("httpx2==2.18.4", "httpcore2==2.18.4", "truststore==0.10.5"),
)
# The classes of each of transformers' Auto classes, by model type.
CATALOG = "auto_classes.json"
_WRITE_CATALOG = """
import json, sys
from transformers.models.auto import modeling_auto
tables = {n: t for n, t in vars(modeling_auto).items() if n.startswith("MODEL_") and "NAMES" in n}
with open(sys.argv[1], "w") as file:
    json.dump(tables, file)
"""


def prepare() -> Path:
    key = PINS, _WRITE_CATALOG, sys.implementation.cache_tag
    try:
        return libraries.folder_of(f"transformers-{TRANSFORMERS}", key, _fill)
    except libraries.NotInstalled as error:
        raise KilnError(
            ErrorCode.NEEDS_TRANSFORMERS_5,
            f"This model needs transformers {TRANSFORMERS}, which could not be installed "
            f"({error}). Run `onnxkiln prepare` while the machine reaches a package index, or set "
            "ONNXKILN_LIBRARIES to a folder that it filled.",
        ) from error


def variables() -> dict[str, str]:
    """For a process that imports transformers 5. It reads the Hub's cache, and has no token."""
    return _variables(prepare())


def _fill(folder: Path) -> None:
    libraries.install_wheels(PINS, folder)
    libraries.run_python("-c", _WRITE_CATALOG, folder / CATALOG, environment=_variables(folder))


def _variables(folder: Path) -> dict[str, str]:
    return libraries.variables_with(folder) | {
        "USE_HUB_KERNELS": "NO",
        "TRANSFORMERS_DISABLE_TORCH_CHECK": "1",  # Its checks of shapes cannot be traced.
    }
