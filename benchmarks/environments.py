"""Virtual environments for the peers. Each lies over ours, and shares its torch and onnxruntime."""

import json
import os
import site
import subprocess
import sys
import sysconfig
import tarfile
import venv
from pathlib import Path

LLAMA_CPP = "llama-cpp-python==0.3.38"
LLAMA_SOURCE = "source/vendor/llama.cpp"  # within its environment


def python_with(packages: tuple[str, ...], root: Path) -> str:
    """An interpreter that has these packages. Its environment is made once, under `root`."""
    if not packages:
        return sys.executable
    home = root / packages[0].partition("==")[0]
    python, record = str(home / "bin" / "python"), home / "packages.json"
    is_ready = record.exists() and json.loads(record.read_text()) == list(packages)
    if not is_ready:
        venv.create(home, clear=True, symlinks=True)
    _lay_over_ours(home)
    if not is_ready:
        wanted = [_compiled(python, home) if name == LLAMA_CPP else name for name in packages]
        _pip(python, "install", "--no-compile", "--no-warn-conflicts", *wanted)
        record.write_text(json.dumps(packages))
    return python


def _lay_over_ours(home: Path) -> None:
    """A path alone would not do: an editable install is itself a .pth file."""
    path = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}), "beneath.pth")
    lines = "\n".join(f"import site; site.addsitedir({own!r})" for own in site.getsitepackages())
    if not path.exists() or path.read_text() != lines:
        path.write_text(lines)


def _compiled(python: str, home: Path) -> Path:
    """llama.cpp's wheel, with this CPU's vector code. The source stays, for its GGUF converter."""
    _pip(python, "download", "--no-deps", "--no-binary", "llama-cpp-python", "-d", home, LLAMA_CPP)
    (archive,) = home.glob("*.tar.gz")
    with tarfile.open(archive) as packed:
        packed.extractall(home, filter="data")
    source = (home / archive.name.removesuffix(".tar.gz")).rename(home / "source")
    # The binding never loads this library, and no option leaves it out.
    recipe = source / "CMakeLists.txt"
    recipe.write_text(recipe.read_text().replace("LLAMA_BUILD_COMMON ON", "LLAMA_BUILD_COMMON OFF"))
    print("Compiling llama.cpp", flush=True)
    options = "-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF"
    _pip(python, "wheel", "--no-deps", "-w", home, source, CMAKE_ARGS=options)
    (wheel,) = home.glob("*.whl")
    return wheel


def _pip(python: str, *arguments: str | Path, **variables: str) -> None:
    command = [python, "-m", "pip", "--quiet", *arguments]
    subprocess.run(command, check=True, env=os.environ | variables)
