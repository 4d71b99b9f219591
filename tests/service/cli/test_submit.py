"""`onnxkiln submit` against a real server with a scripted pipeline."""

import json
import re
import socket
import sys

import pytest

from onnxkiln_workers.contract.gates import Gates
from onnxkiln_workers.samples import from_request, id_of, read_samples
from tests.service.cli.test_rewrite import weights_in
from tests.service.processes import (
    SCRIPTED,
    assert_refused,
    eventually,
    onnxkiln,
    running,
    serving,
)
from tests.service.receiver import CALLBACK_SECRET, receiving
from tests.workers.samples.files import grain, image_file

KEY = "the-api-key"
ARTIFACT = ["1_Pooling", "model.onnx", "report.json"]
DIRECT = {"no_proxy": "127.0.0.1"}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with serving(
        tmp_path_factory.mktemp("service"),
        key=KEY,
        ONNXKILN_API_KEYS=KEY,
        ONNXKILN_MAX_SAMPLES_BYTES="1MB",
        ONNXKILN_MODEL_ROOTS=tmp_path_factory.getbasetemp(),
        ONNXKILN_CALLBACK_SECRET=CALLBACK_SECRET,
        ONNXKILN_CALLBACK_HOSTS="127.0.0.1",
        **SCRIPTED,
    ) as service:
        yield service


@pytest.fixture
def submit(service, tmp_path):
    def run(*arguments, **options):
        defaults = {"ONNXKILN_API_KEY": KEY, "ONNXKILN_URL": service.http.base_url, **DIRECT}
        return onnxkiln("submit", *arguments, cwd=tmp_path, **defaults | options)

    return run


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_every_request_field_has_a_flag_and_the_job_is_alone_on_stdout(service, submit, tmp_path):
    (tmp_path / "mine.csv").write_bytes("n;Text\r\n1;café\r\n".encode("utf-16"))
    with receiving() as receiver:
        result = submit(
            *("test/measured", "--wait", "-o", "out", "--json", "--revision", "5a"),
            *("--task", "text-generation-with-past", "--logits", "last"),
            *("--precision", "auto", "--provider", "cuda", "--samples", "mine.csv", "--force"),
            *("--accuracy", "kl_divergence=0.1", "--accuracy", "Top-Token-Agreement = .9"),
            *("--passes", "clean-up", "--workload", '{"name": "single", "lengths": [8]}'),
            *("--min-speedup", "1.5", "--max-latency-ms", "6", "--max-size-bytes", "99999"),
            *("--min-fused-share", ".75", "--max-regression", "0", "--gate-workload", "single"),
            *("--max-first-token-ms", "45", "--min-tokens-per-second", "20", "--fail-undecided"),
            *("--subfolder", "small", "--onnx-file", "onnx/model.onnx"),
            *("--outputs", "hidden_states", "--exporter", "traced", "--trust-remote-code"),
            *("--min-onnxruntime", "1.30"),
            *("--callback-url", f"{receiver.url}/done"),
        )
        assert result.returncode == 0, result.stderr
        receiver.wait_for("/done")
    job = json.loads(result.stdout)
    assert job | {"deliveries": []} == service.job(job["id"]) | {"deliveries": []}
    values = (1.5, 6, 99999, 0.75, 0, 45, 20, "single", True)
    gates = dict(zip(Gates.model_fields, values, strict=True))
    assert job["request"] == {
        "model_id": "test/measured",
        "revision": "5a",
        "subfolder": "small",
        "onnx_file": "onnx/model.onnx",
        "outputs": ["hidden_states"],
        "exporter": "traced",
        "trust_remote_code": True,
        "benchmark": True,
        "task": "text-generation",
        "precision": "auto",
        "samples": id_of(from_request(["café"]).packed()),
        "accuracy": {"kl_divergence": 0.1, "top_token_agreement": 0.9},
        "force": True,
        "provider": "cuda",
        "target": "onnxruntime",
        "min_onnxruntime": "1.30",
        "publish": None,
        "logits": "last",
        "passes": {"only": ["clean-up"], "skip": None},
        "workloads": [{"name": "single", "lengths": [8], "batch_size": None, "cache_length": 0}],
        "gates": gates,
        "callback_url": f"{receiver.url}/done",
    }
    verdicts = [gate["verdict"] for gate in job["gates"]]
    assert verdicts == ["passed"] * 4 + ["skipped"] + ["passed"] * 2
    assert "export done in 0.5 s" in result.stderr and KEY not in result.stderr
    assert (names(tmp_path), names(tmp_path / "out")) == (["mine.csv", "out"], ARTIFACT)


def test_a_folder_of_samples_reaches_the_pipeline_and_its_id_reuses_the_run(submit, tmp_path):
    (tmp_path / "photos/cats").mkdir(parents=True)
    (tmp_path / "photos/cats/a.PNG").write_bytes(image_file(grain(8, 8, 3)))
    upload = id_of(read_samples(tmp_path / "photos").packed())
    (model := tmp_path / "works").mkdir()
    (model / "config.json").write_text("{}")
    first = submit(model, "--samples", "photos", "--wait", "--json")
    assert f"samples {upload}" in first.stderr and "Reused" not in first.stderr
    again = submit(model, "--samples", upload, "--markdown", "job.md")
    for text in (again.stdout, (tmp_path / "job.md").read_text()):
        assert f"the run of job {json.loads(first.stdout)['id']}" in text
    unawaited = submit(model, "--samples", upload)
    assert re.fullmatch(r"[\w-]+\n", unawaited.stdout)


def test_the_text_column_is_read_here_and_by_the_service(submit, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,review\nSay it,Fine\nSay more,\n")
    flags = ("test/works", "--samples", "a.csv", "--text-column", "review")
    here = onnxkiln("optimize", *flags, "-o", "out", cwd=tmp_path, **SCRIPTED)
    there = submit(*flags, "--wait")
    for result in (here, there):
        assert f"samples {id_of(from_request(['Fine']).packed())}" in result.stderr
        assert "columns ['review']" in result.stderr
    assert "from the column 'review'. 1 row was left out" in there.stderr


def test_an_onnx_file_is_uploaded_with_its_data_and_its_artifact_may_be_replaced(
    service, submit, tmp_path
):
    (tmp_path / "my own.onnx").write_bytes(weights_in("data/weights"))
    (tmp_path / "data").mkdir()
    (tmp_path / "data/weights").write_bytes(bytes(3 << 20))
    traced = (sys.executable, "-X", "importtime", "-m", "onnxkiln.cli")
    result = submit("my own.onnx", "--no-benchmark", "-o", "out", "--json", command=traced)
    request = json.loads(result.stdout)["request"]
    assert re.fullmatch(r"upload:\w{64}/my-own.onnx", request["model_id"])
    assert (request["benchmark"], names(tmp_path / "out")) == (False, ARTIFACT)
    assert not set(re.findall(r"\|\s+(\w+)$", result.stderr, re.MULTILINE)) & {"onnx", "numpy"}
    stored = service.http.get(f"/models/{request['model_id']}").json()
    assert stored["count"] == 2 and stored["size_bytes"] > 3 << 20
    assert submit("my own.onnx", "-o", "out").returncode == 0
    (tmp_path / "other.onnx").write_bytes(b"another graph")
    assert_refused(submit("other.onnx", "-o", "out"), 2, "output_not_empty")


def test_a_folder_of_graphs_is_uploaded_only_when_it_is_written_as_a_path(submit, tmp_path):
    (tmp_path / "works").mkdir()
    for name in ("model.onnx", "config.json"):
        (tmp_path / "works" / name).write_text("{}")
    by_name, by_path = (submit(model, "--json") for model in ("works", "./works"))
    assert json.loads(by_name.stdout)["request"]["model_id"] == "works"
    assert "write ./works" in by_name.stderr and "warning" not in by_path.stderr
    assert re.fullmatch(r"upload:\w{64}/works", json.loads(by_path.stdout)["request"]["model_id"])


def test_an_impossible_speedup_exits_1_with_the_artifact_and_the_reason(submit, tmp_path):
    summary = tmp_path / "summary"
    summary.write_text("What the step wrote before.\n")
    flags = ("--min-speedup", "1000", "-o", "out", "--markdown", summary)
    result = submit("test/measured", *flags, GITHUB_STEP_SUMMARY=summary)
    assert_refused(result, 1, "gate_failed")
    assert "min_speedup failed. The speed-up on 'single' is 2.00x" in result.stdout
    assert names(tmp_path / "out") == ARTIFACT
    assert summary.read_text().startswith("What the step wrote before.\n\n### onnxkiln failed")


def test_a_failed_job_exits_1_with_its_code_and_leaves_no_folder(submit, tmp_path):
    result = submit("test/disagrees", "-o", "out", "--json", "--markdown", "job.md")
    assert_refused(result, 1, "parity_failed")
    assert (json.loads(result.stdout)["status"], names(tmp_path)) == ("failed", ["job.md"])
    assert "`parity_failed`" in (tmp_path / "job.md").read_text()


def test_without_wait_it_prints_the_id_and_needs_none_of_the_servers_libraries(service, submit):
    traced = (sys.executable, "-X", "importtime", "-m", "onnxkiln.cli")
    result = submit("test/works", "--samples", __file__, command=traced)
    assert service.job(result.stdout.strip())["request"]["model_id"] == "test/works"
    imported = set(re.findall(r"\|\s+(\w+)$", result.stderr, re.MULTILINE))
    assert not imported & {"fastapi", "sqlalchemy", "pydantic_settings", "yaml", "numpy", "psutil"}
    assert not imported & {"chardet", "filetype", "PIL", "soundfile"}


@pytest.mark.parametrize(
    ("flags", "variables", "code"),
    [
        ([], {"ONNXKILN_API_KEY": "a-wrong-secret"}, "unauthorized"),
        ([], {"ONNXKILN_API_KEY": "a-wrong-secret\nmore"}, "invalid_setting"),
        (["--url", "http://me:a-wrong-secret@127.0.0.1"], {}, "invalid_value"),
        (["--min-speedup", "nan"], {}, "invalid_value"),
        (["--samples", "mine"], {}, "invalid_samples"),
        (["--samples", "large"], {}, "request_too_large"),
        (["--samples", "5" * 64], {}, "samples_not_found"),
        (["-o", "."], {}, "output_not_empty"),
        (["--markdown", "mine/report.md"], {}, "not_writable"),
    ],
)
def test_wrong_usage_exits_2_and_starts_no_job(service, submit, tmp_path, flags, variables, code):
    (tmp_path / "mine").touch()
    (tmp_path / "large").write_bytes(bytes(8 << 20))
    result = submit("test/never", "--json", *flags, **variables)
    assert_refused(result, 2, code)
    assert result.stdout == "" and "a-wrong-secret" not in result.stderr
    assert service.http.get("/jobs", params={"model_id": "test/never"}).json()["jobs"] == []


@pytest.mark.wide
def test_it_rides_out_a_restart_and_exits_1_when_the_job_is_cancelled(tmp_path):
    def submitting(log, *flags):
        url = first.http.base_url
        return running("submit", "test/holds", "--url", url, *flags, log=tmp_path / log, **DIRECT)

    def said(log, words):
        return (tmp_path / log).read_text().count(words)

    with serving(tmp_path, **SCRIPTED) as first, submitting("a.log", "-o", "out") as client:
        eventually(lambda: said("a.log", "holding"))
        first.process.kill()
        eventually(lambda: said("a.log", "does not answer"))
        with serving(tmp_path, f"--port={first.http.base_url.port}", **SCRIPTED) as second:
            [job] = second.http.get("/jobs").json()["jobs"]
            second.held(job["id"], nth=2).release()
            assert client.wait(240) == 0
            assert (said("a.log", "holding"), names(tmp_path / "out")) == (2, ARTIFACT)

            with submitting("b.log", "--wait") as client:
                eventually(lambda: said("b.log", "holding"))
                second.http.post(f"/jobs/{second.http.get('/jobs').json()['jobs'][0]['id']}/cancel")
                assert (client.wait(240), said("b.log", "[job_cancelled]")) == (1, 1)


def test_a_url_where_no_service_answers_exits_1(submit):
    with socket.socket() as ours, receiving() as other_server:
        ours.bind(("127.0.0.1", 0))  # Held, and not listening.
        for url in (f"http://127.0.0.1:{ours.getsockname()[1]}", other_server.url):
            result = submit("test/works", "--url", url, "--reconnect-seconds", "0")
            assert_refused(result, 1, "service_unreachable")
