"""`onnxkiln.Client` against a real server with a scripted pipeline, also as if from Windows."""

import pickle
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PureWindowsPath

import pytest

from onnxkiln import Client, Report, errors
from onnxkiln.library import remote
from onnxkiln.library.failures import WrongUsage
from onnxkiln.library.uploads import model_files
from onnxkiln_workers.samples import from_request, id_of
from tests.service.cli.test_optimize import ARTIFACT, names
from tests.service.cli.test_rewrite import weights_in
from tests.service.processes import SCRIPTED, assert_refused, onnxkiln, serving

KEY = "the-api-key"
WINDOWS = {"PYTHONPATH": Path(__file__).with_name("without_posix"), "PYTHONIOENCODING": "cp1252"}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    with serving(folder, key=KEY, ONNXKILN_API_KEYS=KEY, **SCRIPTED) as service:
        yield service


@pytest.fixture
def url(service, monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    return str(service.http.base_url)


@pytest.fixture
def client(url):
    return Client(url, api_key=KEY)


def test_a_job_is_awaited_downloaded_and_found_again(service, client, tmp_path, capfd):
    job = client.submit("test/measured", samples=("one", "two"), gates={"min_speedup": 1}).wait()
    assert (job.status, job.verdict, job.gates[0].measured) == ("succeeded", "passed", 2)
    assert service.job(job.id)["request"]["samples"] == id_of(from_request(["one", "two"]).packed())
    assert (job.download("out"), names(tmp_path / "out")) == (tmp_path / "out", ARTIFACT)
    assert job.report == Report.model_validate_json(Path("out/report.json").read_text())
    err = capfd.readouterr().err
    assert "export done in 0.5 s" in err and job.url in err and KEY not in err + repr(client)

    with ThreadPoolExecutor() as pool:
        again = pool.submit(lambda: client.job(job.id).download(Path("out")))
    assert names(again.result()) == ARTIFACT
    with pytest.raises(errors.OutputNotEmpty):
        job.download(".")
    with pytest.raises(errors.JobFinished):
        job.cancel()


def test_a_missed_gate_raises_and_names_the_job_whose_artifact_stays(client):
    with pytest.raises(errors.GateFailed) as caught:
        client.submit("test/measured", gates={"min_speedup": 99}).wait()
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.report.benchmark.speedup.value, error.gates[0].verdict) == (2, "failed")
    assert names(client.job(error.job_id).download("out")) == ARTIFACT


def test_a_failed_job_raises_its_own_code_from_download_too(client, tmp_path):
    with pytest.raises(errors.ParityFailed) as caught:
        client.submit("test/disagrees").download("out")
    assert (caught.value.report.parity.passed, names(tmp_path)) == (False, [])


def test_a_wait_that_times_out_leaves_the_job_to_be_cancelled(service, client, capfd):
    job = client.submit("test/holds")
    service.held(job.id)
    began = time.monotonic()
    with pytest.raises(TimeoutError, match="still running"):
        job.wait(timeout=1)
    assert 1 <= time.monotonic() - began < 10, "the stream's next ping comes after 15 s"
    with pytest.raises(errors.JobNotFinished):
        _ = job.report
    assert (job.refresh().status, job.cancel().cancel().status) == ("running", "cancelled")
    with pytest.raises(errors.JobCancelled):
        job.wait()
    assert capfd.readouterr().err.count("holding") == 1


def test_mistakes_have_their_codes(url, client, monkeypatch):
    monkeypatch.delenv("ONNXKILN_URL", raising=False)
    for kind, mistake in [
        (errors.InvalidValue, Client),
        (errors.InvalidValue, lambda: Client("kiln.test")),
        (errors.InvalidValue, lambda: Client(url, reconnect_seconds=-1)),
        (errors.InvalidSetting, lambda: Client(url, api_key="two\nlines")),
        (errors.Unauthorized, lambda: Client(url, api_key="wrong").submit("a/b")),
        (errors.UnknownField, lambda: client.submit("a/b", precison="int8")),
        (errors.JobNotFound, lambda: client.job("none")),
        (errors.JobNotFound, lambda: client.job("../health")),
    ]:
        with pytest.raises(kind):
            mistake()


@pytest.fixture
def on_windows(url, tmp_path):
    (tmp_path / "模型.onnx").write_bytes(weights_in("weights"))
    (tmp_path / "weights").write_text("weights")
    (tmp_path / "texts.txt").write_text("one\ntwo\n")
    variables = WINDOWS | {"ONNXKILN_URL": url, "ONNXKILN_API_KEY": KEY}
    return lambda *arguments, **options: onnxkiln(*arguments, **variables, **options)


def test_submit_works_without_posix(on_windows, tmp_path):
    flags = ("--samples", "texts.txt", "-o", "out", "--markdown", "job.md")
    result = on_windows("submit", "模型.onnx", *flags)
    assert result.returncode == 0, result.stderr
    assert ("Uploading 2 files" in result.stderr, names(tmp_path / "out")) == (True, ARTIFACT)
    assert names(tmp_path) == ["job.md", "out", "texts.txt", "weights", "模型.onnx"]


def test_the_client_works_without_posix_and_the_rest_says_what_it_needs(on_windows, tmp_path):
    script = """
import onnxkiln
job = onnxkiln.Client().submit("模型.onnx", samples="texts.txt").wait()
job.download("out"), job.download("out")
onnxkiln.optimize("a/b", "other")
"""
    result = on_windows("-c", script, command=[sys.executable])
    assert "UnsupportedPlatform: onnxkiln.optimize needs Linux, macOS or WSL" in result.stderr
    assert names(tmp_path / "out") == ARTIFACT
    for command in (["optimize", "a/b", "-o", "other"], ["serve"]):
        assert_refused(on_windows(*command), 2, "unsupported_platform")
    assert on_windows("serve", "--help").returncode == 0


def test_a_path_with_a_drive_is_uploaded_or_refused(monkeypatch, tmp_path):
    (graph := tmp_path / "model.onnx").write_text("a graph")

    def files_on_drive(path, request):
        return model_files(tmp_path / path.relative_to("C:/mine"), request)

    monkeypatch.setattr(remote, "_path_in", PureWindowsPath)
    monkeypatch.setattr(remote, "model_files", files_on_drive)
    assert list(remote.plan(r"C:\mine\model.onnx", {}).files.values()) == [graph]
    with pytest.raises(WrongUsage, match="no ONNX model to upload"):
        remote.plan(r"C:\mine\checkpoint", {})
