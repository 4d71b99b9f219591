"""A real tiny model through the real pipeline, by each way in."""

import hashlib
import io
import json
import zipfile

import onnx
import onnxruntime
import pytest

from onnxkiln_workers.contract.progress import STAGES
from onnxkiln_workers.pipeline.runtime.machine import cpu_limit
from tests.service.processes import assert_refused, onnxkiln, serving
from tests.zoo import save_model

pytestmark = pytest.mark.usefixtures("every_core")

WORKLOAD = {"name": "pair", "lengths": [9, 4]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model("bert", tmp_path_factory.mktemp("models") / "tiny bert")


@pytest.fixture(scope="module")
def service(tmp_path_factory, model):
    with serving(tmp_path_factory.mktemp("service"), ONNXKILN_MODEL_ROOTS=model.parent) as service:
        yield service


def operators(file):
    return {node.op_type for node in onnx.load(file).graph.node}


def test_a_posted_model_ends_in_a_zip_that_matches_its_report(service, model, tmp_path):
    job_id = service.submit(str(model), workloads=[WORKLOAD])
    events = list(service.events(job_id))
    job = events[-1]["job"]
    assert (job["status"], job["error"]) == ("succeeded", None)
    assert {event["stage"] for event in events if event["type"] == "stage_finished"} == set(STAGES)

    report = service.http.get(job["links"]["report"]).json()
    archive = zipfile.ZipFile(io.BytesIO(service.http.get(job["links"]["artifact"]).content))
    hashes = {name: hashlib.sha256(archive.read(name)).hexdigest() for name in archive.namelist()}
    del hashes["report.json"]
    assert hashes == {file["path"]: file["sha256"] for file in report["files"]}
    assert json.loads(archive.read("report.json")) == report
    assert [result["workload"]["name"] for result in report["benchmark"]["workloads"]] == ["pair"]
    assert report["benchmark"]["threads"] == cpu_limit()
    assert onnxruntime.InferenceSession(archive.extract("model.onnx", tmp_path)).get_outputs()
    assert service.stored("scratch") == []


@pytest.mark.skipif(
    "CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="CUDA is installed"
)
def test_cuda_without_cuda_is_refused_at_once(service, model):
    response = service.http.post("/optimize", json={"model_id": str(model), "provider": "cuda"})
    assert (response.status_code, response.json()["code"]) == (422, "provider_unavailable")


@pytest.mark.wide
def test_submit_downloads_a_real_artifact_and_an_impossible_gate_exits_1(service, model, tmp_path):
    gates = ("--min-speedup", "1000", "--min-fused-share", "1", "--markdown", "job.md", "--json")
    flags = ("--url", service.http.base_url, "--wait", "-o", "out", *gates)
    result = onnxkiln("submit", model, *flags, cwd=tmp_path, no_proxy="127.0.0.1")
    assert_refused(result, 1, "gate_failed")
    assert [gate["verdict"] for gate in json.loads(result.stdout)["gates"]] == ["failed", "passed"]
    assert onnxruntime.InferenceSession(tmp_path / "out/model.onnx").get_outputs()
    assert "| padded-batch |" in (tmp_path / "job.md").read_text()


def test_the_command_line_exports_a_folder_and_rewrites_its_graph(model, tmp_path):
    flags = ("--skip-passes", "attention-fusion", "--workload", json.dumps(WORKLOAD))
    result = onnxkiln("optimize", model.name, "-o", tmp_path / "out", *flags, cwd=model.parent)
    assert result.returncode == 0, result.stderr
    assert all(f"{stage} done in" in result.stderr for stage in STAGES)
    labels = {line.split()[0] for line in result.stdout.splitlines()}
    assert {"Attention", "Parity", "Speed-up", "Size", "Files"} <= labels
    assert "Softmax" in operators(tmp_path / "out" / "model.onnx")

    result = onnxkiln("rewrite", "out/model.onnx", "-o", "fused.onnx", "--json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["parity"]["passed"]
    assert "Softmax" not in operators(tmp_path / "fused.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fused.onnx", "out"]


def test_rewrite_refuses_a_file_that_is_not_onnx(tmp_path):
    (tmp_path / "notes.onnx").write_text("Dear diary")
    assert_refused(onnxkiln("rewrite", "notes.onnx", "-o", "out.onnx", cwd=tmp_path), 1, "not_onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.onnx"]
