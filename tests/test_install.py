"""The Makefile and its scripts, with real pip, on tiny wheels in the place of the real ones."""

import os
import re
import socket
import subprocess
import threading
import tomllib
import venv
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pip
import pytest
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parents[1]
PINS = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE))
STATE = """
import importlib.metadata as m, onnxruntime, torch
names = sorted(d.name for d in m.distributions() if d.name.startswith("onnxruntime"))
print(*names, onnxruntime.get_available_providers()[0], torch.version.cuda)
"""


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


def torch_wheel(folder, cuda=None):
    version = PINS["torch"] if cuda else f"{PINS['torch']}+cpu"
    wheel(folder, "torch", version, "torch", f"class version: cuda = {cuda}")


@pytest.fixture
def python(tmp_path):
    venv.create(tmp_path / "venv")
    return tmp_path / "venv/bin/python"


@pytest.fixture
def call(tmp_path):
    """Its pip knows the wheels in `tmp_path`, and an empty index."""
    # This pip, without the rest of this environment.
    (tmp_path / "path").mkdir()
    (tmp_path / "path/pip").symlink_to(Path(pip.__file__).parent)
    environment = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": str(tmp_path / "path"),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_CACHE_DIR": "1",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_DEFAULT_TIMEOUT": "600",
        "PIP_INDEX_URL": (tmp_path / "path").as_uri(),
        "PIP_FIND_LINKS": str(tmp_path),
    }

    def run(*command, **variables):
        options = {"capture_output": True, "text": True, "timeout": 240}
        return subprocess.run(command, env=environment | variables, **options)

    return run


@pytest.fixture
def torch_index(tmp_path):
    """Its URL, and the paths that it was asked for."""
    (folder := tmp_path / "index/torch").mkdir(parents=True)
    torch_wheel(folder)
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder.parent)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


@pytest.mark.wide
@pytest.mark.parametrize("at_hand", [True, False])
def test_torch_is_for_the_cpu_and_its_index_is_asked_only_for_what_pip_lacks(
    tmp_path, python, call, torch_index, at_hand
):
    url, asked = torch_index
    torch_wheel(tmp_path, cuda=13)
    if at_hand:
        torch_wheel(tmp_path)
    assert call(ROOT / "scripts/install-torch", python, TORCH_INDEX=url).returncode == 0
    assert call(python, "-c", "import torch; print(torch.version.cuda)").stdout == "None\n"
    assert bool(asked) != at_hand
    again = call(ROOT / "scripts/install-torch", python, TORCH_INDEX=url)
    assert (again.returncode, again.stdout) == (0, "")


@pytest.mark.wide
def test_an_index_that_never_answers_is_given_up_with_a_warning(python, call):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        script = ROOT / "scripts/install-torch"
        result = call(script, python, TORCH_INDEX=url, TORCH_INDEX_SECONDS="1")
    assert (result.returncode, "several GB of CUDA" in result.stderr) == (0, True)


@pytest.mark.parametrize(
    ("target", "extras", "cpu_torch"),
    [
        ("run", [], True),
        ("install-cuda", [], False),
        ("lint", ["lint"], True),
        ("test", ["test"], True),
        ("test-oldest", ["test"], True),
    ],
)
def test_a_target_installs_only_what_it_needs(tmp_path, call, target, extras, cpu_torch):
    plan = call("make", "-n", "-C", ROOT, f"VENV={tmp_path}/new", target).stdout
    assert re.findall(r"-e '\.\[(\w+)\]'", plan) == extras
    assert ("scripts/install-torch" in plan) == cpu_torch


@pytest.mark.parametrize(
    ("versions", "words"),
    [
        ({"python3": "3.12"}, "python3\n"),
        ({"python3": "3.14", "python3.13": "3.13", "python3.11": None}, "python3.13\n"),
        ({"python3": "3.14"}, "python3 is 3.14, too new"),
        ({"python3": "3.10"}, "python3 is 3.10, too old"),
        ({}, "None of these runs"),
    ],
)
def test_a_python_is_taken_just_where_the_package_allows_it(tmp_path, call, versions, words):
    (folder := tmp_path / "bin").mkdir()
    for name, version in versions.items():
        (folder / name).write_text(f"#!/bin/sh\n{f'echo {version}' if version else 'exit 127'}\n")
        (folder / name).chmod(0o755)
    result = call(ROOT / "scripts/find-python", PATH=str(folder))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    allowed = SpecifierSet(project["requires-python"]).filter(filter(None, versions.values()))
    assert (result.returncode == 0) == any(allowed)
    assert words in result.stdout + result.stderr


@pytest.mark.wide
def test_only_the_gpu_builds_are_left_however_often_it_runs(tmp_path, python, call):
    def state():
        return call(python, "-c", STATE).stdout.strip()

    def runtime(name, provider):
        code = f"get_available_providers = lambda: ['{provider}ExecutionProvider']"
        wheel(tmp_path, name, PINS["onnxruntime"], "onnxruntime", code)

    def install():
        return call(ROOT / "scripts/install-cuda", python).returncode

    runtime("onnxruntime", "CPU")
    torch_wheel(tmp_path)
    call(python, "-m", "pip", "install", "onnxruntime", "torch")
    assert install() != 0, "there is no GPU build to download yet"
    assert state() == "onnxruntime CPUExecutionProvider None"

    runtime("onnxruntime-gpu", "CUDA")
    torch_wheel(tmp_path, cuda=13)
    # Installing the project again brings the CPU package back.
    for meanwhile in ([], [], ["install", "onnxruntime"]):
        if meanwhile:
            assert call(python, "-m", "pip", *meanwhile).returncode == 0
        assert install() == 0
        assert state() == "onnxruntime-gpu CUDAExecutionProvider 13"
