"""Install a package from npm into a folder of its own, and run a script beside it."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from onnxkiln_workers.pipeline.runtime.libraries import NotInstalled, folder_of, variables_with

PACKAGE = "@huggingface/transformers"
# Its scripts only fetch the CUDA libraries.
_INSTALL = ("npm", "install", "--ignore-scripts")
_QUIET = ("--no-audit", "--no-fund", "--no-package-lock", "--no-update-notifier")


def install_line(version: str) -> str:
    return " ".join((*_INSTALL, f"{PACKAGE}@{version}"))


def installed(version: str, package: str = PACKAGE) -> Path:
    """The folder that holds its node_modules."""
    if not shutil.which("node"):
        raise NotInstalled("node is not on PATH")

    def fill(folder: Path) -> None:
        if not shutil.which("npm"):
            raise NotInstalled("npm is not on PATH")
        folder.mkdir()
        (folder / "package.json").write_text("{}\n")
        flags = *_QUIET, "--fetch-retries=1", "--loglevel=error"
        done = _run([*_INSTALL, *flags, f"{package}@{version}"], folder, os.environ)
        if done.returncode:  # Its first line has the cause, and its last the path of a log.
            cause = done.stderr.strip().partition("\n")[0]
            raise subprocess.CalledProcessError(done.returncode, "npm", stderr=cause)

    return folder_of(f"npm-{package.rpartition('/')[2]}-{version}", (package, version), fill)


def run_script(script: Path, library: Path, folder: Path) -> subprocess.CompletedProcess[str]:
    """In `folder`. The script's own folder gets a link to the library's packages."""
    (script.parent / "node_modules").symlink_to(library / "node_modules")
    return _run(["node", str(script)], folder, variables_with())


def _run(
    command: list[str], folder: Path, variables: Mapping[str, str]
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        cwd=folder,
        env=variables,
        input="",
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
