"""A wheel, and an install from git, each run the main job away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.service.processes import onnxkiln, serving
from tests.zoo import save_model

pytestmark = pytest.mark.wide

ROOT = Path(__file__).parents[2]


def run(*command, cwd=None):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(folder):
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)  # By way of the source archive.
    return next(folder.glob("*.whl"))


def git_url(folder):
    """The working tree in a repository of its own, so that uncommitted work is tested too."""
    for package in ("service", "workers"):
        shutil.copytree(ROOT / package, folder / package)
    for file in filter(Path.is_file, ROOT.iterdir()):
        if file.name != ".git":
            shutil.copy(file, folder)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", *identity, "commit", "--no-gpg-sign", "-m", "Snapshot", cwd=folder)
    return f"git+{folder.as_uri()}"


def install(requirement, folder):
    """Into a new environment that borrows this one's libraries, but not its onnxkiln."""
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    packages = next(folder.glob("lib/python*/site-packages"))
    # The .pth files of a folder named in a .pth file are not read, so the checkout stays hidden.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = "import onnxkiln_workers; print(onnxkiln_workers.__file__)"
    assert run(python, "-P", "-c", where).startswith(str(folder))
    assert all(path.name.startswith(("onnxkiln", "borrowed")) for path in packages.iterdir())
    return (str(folder / "bin" / "onnxkiln"),)


def shipped(*roots):
    """Templates, static files, migrations and tables of data, as well as the code."""
    return {
        file.relative_to(root)
        for root in roots
        for package in ("onnxkiln", "onnxkiln_workers")
        for file in (root / package).rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_runs_the_main_job(source, tmp_path):
    command = install(source(tmp_path / "source"), tmp_path / "environment")
    packages = next(tmp_path.glob("environment/lib/python*/site-packages"))
    assert shipped(packages) == shipped(ROOT / "service", ROOT / "workers") != set()
    model = save_model("bert", tmp_path / "models" / "bert")
    with serving(tmp_path, command=command, ONNXKILN_MODEL_ROOTS=model.parent) as service:
        job = service.ended(service.submit(str(model), workloads=[{"name": "a", "lengths": [8]}]))
        assert (job["status"], job["error"]) == ("succeeded", None)
        assert b"model.onnx" in service.http.get(job["links"]["artifact"]).content
        for path in ("/", f"/ui/jobs/{job['id']}", "/ui/static/base.css", "/docs"):
            assert service.http.get(path).status_code == 200, path
    assert onnxkiln("--version", command=command, cwd=tmp_path).stdout.startswith("onnxkiln ")
