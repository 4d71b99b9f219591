"""The GitHub Action and the GitLab job: their scripts run here as a runner would run them."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest
import yaml

from tests.service.processes import SCRIPTED, assert_refused, environment, serving

pytestmark = pytest.mark.wide

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
SETUP, INSTALL, SUBMIT = ACTION["runs"]["steps"]
KEY = "the-api-key"


def bash(script, cwd, **variables):
    command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", script]
    variables = environment(no_proxy="127.0.0.1", **variables)
    return subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    with serving(folder, key=KEY, ONNXKILN_API_KEYS=KEY, **SCRIPTED) as service:
        yield service


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """As setup-python leaves it on a self-hosted runner: it needs a library from its own `lib`,
    and does not know where that is. Ours may have no libpython, so libc plays that part."""
    root = tmp_path_factory.mktemp("tool cache")
    for folder in ("bin", "lib"):
        (root / folder).mkdir()
    standard = Path(sysconfig.get_path("stdlib"))
    (root / "lib" / standard.name).symlink_to(standard)
    libc = next(one.path for one in psutil.Process().memory_maps() if "/libc.so" in one.path)
    (root / "lib/libX.so.6").symlink_to(libc)
    program = Path(sys.executable).read_bytes()
    python = root / "bin/python"
    python.write_bytes(program.replace(b"libc.so.6", b"libX.so.6").replace(b"$ORIGIN", b"/absent"))
    python.chmod(0o755)
    assert "error while loading shared libraries" in bash('"$P" -V', root, P=python).stderr
    return python


@pytest.fixture(scope="module")
def runner_temp(tmp_path_factory, python):
    """With the client installed by the action's own step."""
    folder = tmp_path_factory.mktemp("runner")
    variables = {"PYTHON": python, "RUNNER_TEMP": folder, "GITHUB_ACTION_PATH": ROOT}
    result = bash(INSTALL["run"], folder, **variables)
    assert result.returncode == 0, result.stderr
    return folder


@pytest.mark.parametrize(("limit", "status", "verdict"), [("1", 0, "passed"), ("99", 1, "failed")])
def test_the_action_follows_the_verdict(
    service, python, runner_temp, tmp_path, limit, status, verdict
):
    (tmp_path / "my texts.txt").write_text("my words\none\ntwo\n")
    inputs = {
        "url": service.http.base_url,
        "api-key": KEY,
        "model": "test/measured",
        "revision": "5$(exit)",
        "output": "my model",
        "precision": "int8",
        "provider": "cpu",
        "samples": "my texts.txt",
        "text-column": "my words",
        "accuracy": "mean_cosine=0.99\nmin_cosine=0.9\n",
        "force": "true",
        "benchmark": "true",
        "subfolder": "my part",
        "onnx-file": "a b.onnx",
        "min-speedup": limit,
        "fail-undecided": "true",
        "arguments": '--workload\n{"name": "a b", "lengths": [8]}\n\n--logits=last\n',
    }
    found = {name: re.search(r"inputs\.(\S+)", text) for name, text in SUBMIT["env"].items()}
    names = {name: match[1] for name, match in found.items() if match}
    assert SUBMIT["env"]["PYTHON"] == INSTALL["env"]["PYTHON"]
    assert set(names.values()) == set(ACTION["inputs"])
    variables = {name: inputs.get(source, "") for name, source in names.items()} | {
        "PYTHON": python
    }
    files = {"GITHUB_OUTPUT": tmp_path / "outputs", "GITHUB_STEP_SUMMARY": tmp_path / "summary"}
    result = bash(SUBMIT["run"], tmp_path, RUNNER_TEMP=runner_temp, **variables, **files)
    assert result.returncode == status, result.stderr

    outputs = dict(line.split("=", 1) for line in files["GITHUB_OUTPUT"].read_text().splitlines())
    assert (set(outputs), outputs["verdict"]) == (set(ACTION["outputs"]), verdict)
    request = service.job(outputs["job-id"])["request"]
    assert (request["revision"], request["workloads"][0]["name"]) == ("5$(exit)", "a b")
    assert (request["precision"], request["force"], request["logits"]) == ("int8", True, "last")
    assert request["text_column"] == "my words"
    assert (request["subfolder"], request["onnx_file"]) == ("my part", "a b.onnx")
    assert request["accuracy"] == {"mean_cosine": 0.99, "min_cosine": 0.9}
    assert service.http.get(f"/samples/{request['samples']}").json()["count"] == 2
    assert f"onnxkiln {verdict}" in files["GITHUB_STEP_SUMMARY"].read_text()
    assert (tmp_path / "my model/model.onnx").is_file()


def test_the_action_leaves_later_steps_their_own_python():
    assert SETUP["with"]["update-environment"] is False
    assert not re.search("GITHUB_(ENV|PATH)", INSTALL["run"] + SUBMIT["run"])


def test_the_gitlab_job_goes_red_on_its_gate_and_leaves_its_artifacts(
    service, python, runner_temp, tmp_path
):
    job = yaml.safe_load((ROOT / "examples/ci/gitlab-ci.yml").read_text())["optimize"]
    (tmp_path / "model-revision").write_text("5a\n")
    script = "\n".join([f'PATH="{runner_temp}/onnxkiln/bin:$PATH"', *job["script"]])
    variables = {"ONNXKILN_URL": service.http.base_url, "ONNXKILN_API_KEY": KEY}
    variables["LD_LIBRARY_PATH"] = python.parents[1] / "lib"
    result = bash(script, tmp_path, MODEL="test/measured", **variables)
    assert_refused(result, 1, "gate_failed")
    assert "3 of 4 attention blocks are fused" in result.stderr
    assert all((tmp_path / path).exists() for path in job["artifacts"]["paths"])


def test_the_workflow_and_the_action_pass_actionlint_and_shellcheck(tmp_path):
    assert shutil.which("actionlint") and shutil.which("shellcheck"), "put both on PATH"
    # Only for a local action does actionlint check the inputs and outputs that a workflow uses.
    workflow = (ROOT / "examples/ci/github-workflow.yml").read_text()
    for folder in (".git", ".github/workflows"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / ".github/workflows/remote.yml").write_text(workflow)
    (tmp_path / ".github/workflows/local.yml").write_text(
        workflow.replace("your-org/onnxkiln@main", "./")
    )
    shutil.copy(ROOT / "action.yml", tmp_path)
    (tmp_path / "steps.sh").write_text(INSTALL["run"] + SUBMIT["run"])
    result = bash("actionlint; shellcheck --shell=bash steps.sh", tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
