"""Users pin the released `submit` in their workflows, and it parses with closed lists."""

import io
import json
import subprocess
import sys
import tarfile
from pathlib import Path

import onnxruntime
import pytest

from onnxkiln_workers.contract.progress import STAGES
from tests.service.processes import assert_refused, onnxkiln, serving
from tests.zoo import save_model

pytestmark = pytest.mark.wide

RELEASE = "f76d12d"
QUICK = ("--workload", json.dumps({"name": "pair", "lengths": [9, 4]}))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model("bert", tmp_path_factory.mktemp("models") / "tiny-bert")


@pytest.fixture(scope="module")
def submit(tmp_path_factory, model):
    release = tmp_path_factory.mktemp("release")
    archive = ["git", "archive", RELEASE, "service", "workers"]
    packed = subprocess.check_output(archive, cwd=Path(__file__).parents[2])
    with tarfile.open(fileobj=io.BytesIO(packed)) as files:
        files.extractall(release)
    with serving(tmp_path_factory.mktemp("service"), ONNXKILN_MODEL_ROOTS=model.parent) as service:

        def submit(*arguments, cwd):
            result = onnxkiln(
                *("submit", *arguments, "--url", service.http.base_url),
                command=(sys.executable, "-P", "-m", "service.cli"),
                cwd=cwd,
                PYTHONPATH=release,
                no_proxy="127.0.0.1",
            )
            assert "newer onnxkiln" not in result.stderr
            return result

        yield submit


def labels(summary):
    return {line.split()[0] for line in summary.splitlines() if line.strip()}


def test_it_follows_a_job_prints_its_summary_and_downloads_it(submit, model, tmp_path):
    result = submit(model, *QUICK, "--wait", "-o", "out", "--markdown", "job.md", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert all(f"{stage} done in" in result.stderr for stage in STAGES)
    assert {"Model", "Attention", "Parity", "Speed-up", "Size", "Files"} <= labels(result.stdout)
    assert onnxruntime.InferenceSession(tmp_path / "out/model.onnx").get_outputs()
    assert "| pair |" in (tmp_path / "job.md").read_text()

    # Into its own earlier artifact, which it knows by the report's name for the model.
    gates = ("--min-speedup", "1000", "--min-fused-share", "1")
    result = submit(model, *QUICK, *gates, "-o", "out", "--json", cwd=tmp_path)
    assert_refused(result, 1, "gate_failed")
    assert [gate["verdict"] for gate in json.loads(result.stdout)["gates"]] == ["failed", "passed"]
    assert {"Reused", "Gate", "Files"} <= labels(result.stderr)


def test_it_sends_samples_and_shows_the_accuracy_of_int8(submit, model, tmp_path):
    texts = (f"the number {number} is in a short text\n" for number in range(64))
    (tmp_path / "texts.txt").write_text("".join(texts))
    flags = ("--precision", "int8", "--samples", "texts.txt", "--wait")
    result = submit(model, *QUICK, *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Uploaded 64 samples (text)" in result.stderr
    assert {"Accuracy", "Layers", "Speed-up"} <= labels(result.stdout)


def test_it_sends_labels_and_reads_a_report_with_scores(submit, model, tmp_path):
    classifier = save_model("bert", model.with_name("classifier"), task="text-classification")
    (tmp_path / "texts.csv").write_text("text,label\ngood,1\nbad,0\n")
    result = submit(classifier, *QUICK, "--samples", "texts.csv", "-o", "out", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Accuracy   passed" in result.stdout
    scores = json.loads((tmp_path / "out/report.json").read_text())["accuracy"]["scores"]
    assert [(each["score"], each["count"]) for each in scores] == [("accuracy", 2), ("f1", 2)]


def test_it_shows_the_candidates_of_auto(submit, model, tmp_path):
    result = submit(model, *QUICK, "--precision", "auto", "--wait", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Candidate" in labels(result.stdout)


def test_it_shows_the_report_of_a_job_that_missed_its_accuracy(submit, model, tmp_path):
    flags = ("--precision", "int4", "--accuracy", "mean_cosine=1", "--markdown", "job.md")
    result = submit(model, *QUICK, *flags, cwd=tmp_path)
    assert_refused(result, 1, "accuracy_failed")
    assert "Accuracy   FAILED" in result.stdout
    assert "accuracy_failed" in (tmp_path / "job.md").read_text()


def test_it_names_the_cause_of_a_job_without_a_report(submit, tmp_path):
    result = submit("example/missing", "--wait", "--json", cwd=tmp_path)
    assert_refused(result, 1, json.loads(result.stdout)["error"]["code"])
    assert "example/missing" in result.stderr
