"""`scripts/install-cuda` with real pip, on tiny wheels that own the same files as the real ones."""

import os
import re
import subprocess
import venv
import zipfile
from pathlib import Path

import pip
import pytest

ROOT = Path(__file__).parents[1]
PINS = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE))
STATE = """
import importlib.metadata as m, onnxruntime, torch
names = sorted(d.name for d in m.distributions() if d.name.startswith("onnxruntime"))
print(*names, onnxruntime.get_available_providers()[0], torch.version.cuda)
"""

pytestmark = pytest.mark.wide


def wheel(folder, name, version, package, code):
    stem = f"{name.replace('-', '_')}-{version}"
    about = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {
        f"{package}/__init__.py": code,
        f"{stem}.dist-info/METADATA": f"{about}Provides-Extra: cuda\nProvides-Extra: cudnn\n",
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{stem}.dist-info/RECORD"] = "".join(f"{path},,\n" for path in files)
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)


def test_only_the_gpu_builds_are_left_however_often_it_runs(tmp_path):
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    # This pip, without the rest of this environment.
    (tmp_path / "path").mkdir()
    (tmp_path / "path/pip").symlink_to(Path(pip.__file__).parent)
    environment = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": str(tmp_path / "path"),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(tmp_path),
    }

    def call(*command):
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def state():
        return call(python, "-c", STATE).stdout.strip()

    def runtime(name, provider):
        code = f"get_available_providers = lambda: ['{provider}ExecutionProvider']"
        wheel(tmp_path, name, PINS["onnxruntime"], "onnxruntime", code)

    def install():
        return call(ROOT / "scripts/install-cuda", python).returncode

    runtime("onnxruntime", "CPU")
    wheel(tmp_path, "torch", f"{PINS['torch']}+cpu", "torch", "class version: cuda = None")
    call(python, "-m", "pip", "install", "onnxruntime", "torch")
    assert install() != 0, "there is no GPU build to download yet"
    assert state() == "onnxruntime CPUExecutionProvider None"

    runtime("onnxruntime-gpu", "CUDA")
    wheel(tmp_path, "torch", PINS["torch"], "torch", "class version: cuda = 13")
    # Installing the project again brings the CPU package back.
    for meanwhile in ([], [], ["install", "onnxruntime"]):
        if meanwhile:
            assert call(python, "-m", "pip", *meanwhile).returncode == 0
        assert install() == 0
        assert state() == "onnxruntime-gpu CUDAExecutionProvider 13"
