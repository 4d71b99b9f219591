"""Other releases of a library, each in a folder of its own that goes ahead of this environment."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxkiln_workers.contract.settings import load_pipeline_settings
from onnxkiln_workers.contract.urls import hide_credentials
from onnxkiln_workers.pipeline.runtime.progress import doing

# An index's address may hold a password.
_WITHHELD = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "PIP_", "NPM_", "npm_")


class NotInstalled(Exception):
    """Its message is the installer's last word, fit for a user."""


def folder_of(name: str, key: object, fill: Callable[[Path], None]) -> Path:
    """Fill it unless it is there. Of two builders, the one that ends first wins."""
    digest = hashlib.sha256(repr(key).encode()).hexdigest()
    places = _places(f"{name}-{digest[:8]}")
    if built := next((place for place in places if place.exists()), None):
        return built
    target = next((place for place in places if os.access(place.parent, os.W_OK)), places[-1])
    doing(f"installing {' '.join(name.rsplit('-', 1))}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=target.parent, prefix=".building-") as scratch:
            fill(folder := Path(scratch, target.name))
            folder.rename(target)
    except (OSError, subprocess.CalledProcessError) as error:
        if not target.exists():
            said = hide_credentials(str(error) if isinstance(error, OSError) else error.stderr)
            last = (said.strip().splitlines() or ["it gave no reason"])[-1]
            raise NotInstalled(last[:300]) from error
    return target


def installed(name: str, pins: Sequence[str]) -> Path:
    """The folder with these wheels, and none of their dependencies."""
    key = tuple(pins), sys.implementation.cache_tag
    return folder_of(name, key, lambda folder: install_wheels(pins, folder))


def install_wheels(pins: Sequence[str], folder: Path) -> None:
    flags = "--quiet", "--no-deps", "--only-binary=:all:", "--disable-pip-version-check"
    run_python("-m", "pip", "install", *flags, "--target", folder, *pins)


def variables_with(*folders: Path) -> dict[str, str]:
    """For a process that imports from there. It has no token."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_WITHHELD)}
    path = os.pathsep.join(filter(None, [*map(str, folders), kept.get("PYTHONPATH")]))
    return kept | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "HF_TOKEN_PATH": os.devnull}


def run_python(
    *arguments: str | Path, environment: dict[str, str] | None = None, cwd: Path | None = None
) -> None:
    command = [sys.executable, "-P", *arguments]
    subprocess.run(
        command, check=True, capture_output=True, text=True, env=environment, cwd=cwd, input=""
    )


def _places(name: str) -> list[Path]:
    if named := load_pipeline_settings().libraries:
        return [named.expanduser().absolute() / name]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return [Path(sys.prefix, name), cache / "onnxkiln" / name]
