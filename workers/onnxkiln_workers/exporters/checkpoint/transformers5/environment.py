"""The folder that holds transformers 5. Put ahead of this environment, it shares its PyTorch."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.settings import load_pipeline_settings
from onnxkiln_workers.contract.urls import hide_credentials
from onnxkiln_workers.pipeline.runtime.progress import doing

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
# An index's address may hold a password.
_WITHHELD = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "PIP_")


def prepare() -> Path:
    """Build the folder unless it is there. Of two builders, the one that ends first wins."""
    places = _places()
    if built := next((place for place in places if place.exists()), None):
        return built
    target = next((place for place in places if os.access(place.parent, os.W_OK)), places[-1])
    doing(f"installing transformers {TRANSFORMERS}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=target.parent, prefix=".building-") as scratch:
            folder = Path(scratch, target.name)
            _python("-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, *PINS)
            _python("-c", _WRITE_CATALOG, folder / CATALOG, environment=_variables(folder))
            folder.rename(target)
    except (OSError, subprocess.CalledProcessError) as error:
        if not target.exists():
            raise _not_built(error) from error
    return target


def variables() -> dict[str, str]:
    """For a process that imports transformers 5. It reads the Hub's cache, and has no token."""
    return _variables(prepare())


def _variables(folder: Path) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_WITHHELD)}
    return kept | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), kept.get("PYTHONPATH")])),
        "HF_HUB_OFFLINE": "1",
        "HF_TOKEN_PATH": os.devnull,
        "USE_HUB_KERNELS": "NO",
        "TRANSFORMERS_DISABLE_TORCH_CHECK": "1",  # Its checks of shapes cannot be traced.
    }


def _places() -> list[Path]:
    key = hashlib.sha256(repr((PINS, _WRITE_CATALOG, sys.implementation.cache_tag)).encode())
    name = f"transformers-{TRANSFORMERS}-{key.hexdigest()[:8]}"
    if named := load_pipeline_settings().libraries:
        return [named.expanduser().absolute() / name]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return [Path(sys.prefix, name), cache / "onnxkiln" / name]


def _python(*arguments: str | Path, environment: dict[str, str] | None = None) -> None:
    command = [sys.executable, "-P", *arguments]
    subprocess.run(command, check=True, capture_output=True, text=True, env=environment, input="")


def _not_built(error: OSError | subprocess.CalledProcessError) -> KilnError:
    said = hide_credentials(str(error) if isinstance(error, OSError) else error.stderr)
    cause = (said.strip().splitlines() or ["it gave no reason"])[-1][:300]
    return KilnError(
        ErrorCode.NEEDS_TRANSFORMERS_5,
        f"This model needs transformers {TRANSFORMERS}, which could not be installed ({cause}). "
        "Run `onnxkiln prepare` while the machine reaches a package index, or set "
        "ONNXKILN_LIBRARIES to a folder that it filled.",
    )
