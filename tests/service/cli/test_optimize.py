"""`onnxkiln optimize` around a scripted pipeline: flags, streams, exit status and files."""

import hashlib
import json
import re
import signal
import sys

import pytest

from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.samples import from_request, id_of
from tests.service.bad_requests import BAD_REQUESTS
from tests.service.cli.test_rewrite import weights_in
from tests.service.processes import SCRIPTED, Held, assert_refused, eventually, onnxkiln, running

ARTIFACT = ["1_Pooling", "model.onnx", "report.json"]


def optimize(*arguments, cwd):
    return onnxkiln("optimize", *arguments, cwd=cwd, **SCRIPTED)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_help_and_version_import_nothing_heavy():
    traced = (sys.executable, "-X", "importtime", "-m", "onnxkiln.cli")
    for arguments in (["--help"], ["optimize", "--help"], ["submit", "--help"], ["--version"]):
        result = onnxkiln(*arguments, command=traced)
        imported = set(re.findall(r"\|\s+(\w+)$", result.stderr, re.MULTILINE))
        assert (result.returncode, "typer" in imported) == (0, True)
        assert not imported & {"onnxkiln_workers", "fastapi", "sqlalchemy", "dbos", "numpy", "rich"}
    assert re.fullmatch(r"onnxkiln \d+\.\d+\.\d+\S*\n", result.stdout)


def test_progress_goes_to_stderr_and_the_summary_to_stdout(tmp_path):
    (tmp_path / "pydantic").mkdir()
    (tmp_path / "pydantic" / "__init__.py").write_text("raise SystemExit('not ours')")
    result = optimize("test/works", "-o", "new/out", cwd=tmp_path)
    assert result.returncode == 0
    assert "export done in 0.5 s" in result.stderr
    assert "passed 1 checks" in result.stdout and str(tmp_path / "new/out") in result.stdout
    assert "noise" not in result.stdout + result.stderr
    assert (names(tmp_path), names(tmp_path / "new/out")) == (["new", "pydantic"], ARTIFACT)


def test_every_request_field_has_a_flag_and_json_is_alone_on_stdout(tmp_path, tmp_path_factory):
    (samples := tmp_path_factory.mktemp("samples") / "a.txt").write_text("one\ntwo\n")
    samples_id = id_of(from_request(["one", "two"]).packed())
    result = optimize(
        *("hf.co/test/works", "-o", ".", "--json", "--verbose", "--revision", "v2"),
        *("--task", "text-generation-with-past", "--logits", "last"),
        *("--precision", "int4", "--provider", "cuda", "--samples", samples),
        *("--target", "onnxruntime", "--min-onnxruntime", "1.30"),
        *("--accuracy", "kl_divergence=0.1,text_agreement=0"),
        *("--skip-passes", "clean-up, expand-removal"),
        *("--workload", '{"name": "a", "lengths": [3]}'),
        *("--workload", '[{"name": "b", "batch_size": 2}]'),
        *("--subfolder", "small", "--onnx-file", "onnx/model.onnx", "--no-benchmark"),
        *("--outputs", "hidden_states", "--exporter", "traced", "--trust-remote-code"),
        *("--max-size-bytes", "99999", "--min-fused-share", "1"),
        cwd=tmp_path,
    )
    report = json.loads(result.stdout)
    assert report == json.loads((tmp_path / "report.json").read_text())
    assert (names(tmp_path), "noise" in result.stderr) == (ARTIFACT, True)
    expected = OptimizeRequest(
        model_id="test/works",
        revision="v2",
        subfolder="small",
        onnx_file="onnx/model.onnx",
        outputs=["hidden_states"],
        exporter="traced",
        trust_remote_code=True,
        benchmark=False,
        task="text-generation",
        logits="last",
        precision="int4",
        samples=samples_id,
        accuracy={"kl_divergence": 0.1, "text_agreement": 0},
        provider="cuda",
        target="onnxruntime",
        min_onnxruntime="1.30",
        passes={"skip": ["clean-up", "expand-removal"]},
        workloads=[{"name": "a", "lengths": [3]}, {"name": "b", "batch_size": 2}],
        gates={"max_size_bytes": 99999, "min_fused_share": 1},
    )
    assert set(OptimizeRequest.model_fields) - expected.model_fields_set == {
        "callback_url",
        "force",
        "publish",  # It has tests of its own, with a Hub.
        "text_column",  # And this one with a table.
    }
    assert f"samples {samples_id}" in result.stderr
    assert report["notes"] == [expected.model_dump_json()]


@pytest.mark.parametrize(
    ("body", "flags", "code"),
    [
        *BAD_REQUESTS,
        (None, ["./missing"], "model_not_found"),
        (None, ["missing.onnx"], "model_not_found"),
        (None, [f"upload:{'0' * 64}/ranker"], "invalid_model_id"),
        (None, ["a/b", "--workload", "lengths=3"], "invalid_value"),
        (None, ["a/b", "--accuracy", "0.99"], "invalid_value"),
        (None, ["a/b", "--accuracy", "cosine=0.99"], "invalid_value"),
        (None, ["a/b", "--accuracy", "min_cosine=0.9,min-cosine=1"], "invalid_value"),
        (None, ["a/b", "--samples", "missing.csv"], "invalid_samples"),
        (None, ["a/b", "--samples", ""], "invalid_samples"),
        (None, [], "invalid_value"),
    ],
)
def test_a_mistake_has_the_code_that_rest_gives_and_writes_nothing(tmp_path, body, flags, code):
    result = optimize(*flags, "-o", "out", "--json", cwd=tmp_path)
    assert_refused(result, 2, code)
    assert (result.stdout, names(tmp_path)) == ("", [])


@pytest.mark.parametrize(
    ("model", "code"),
    [("segfaults", "crashed"), ("raises", "internal_error"), ("is-gated", "model_gated")],
)
def test_a_failed_run_exits_1_and_writes_nothing(tmp_path, model, code):
    assert_refused(optimize(f"test/{model}", "-o", "new/out", cwd=tmp_path), 1, code)
    assert names(tmp_path) == []


def test_a_failed_parity_check_still_prints_its_report(tmp_path):
    result = optimize("test/disagrees", "-o", "out", "--json", cwd=tmp_path)
    assert_refused(result, 1, "parity_failed")
    assert json.loads(result.stdout)["error"]["code"] == "parity_failed"
    assert ("FAILED 1 of 1" in result.stderr, names(tmp_path)) == (True, [])


@pytest.mark.parametrize(
    ("output", "code"),
    [(".", "output_not_empty"), ("notes", "output_not_empty"), ("notes/out", "not_writable")],
)
def test_an_output_in_the_way_is_refused_before_any_work(tmp_path, output, code):
    (tmp_path / "notes").write_text("mine")
    result = optimize("test/works", "-o", output, cwd=tmp_path)
    assert_refused(result, 2, code)
    assert "export" not in result.stderr.partition("error [")[0]
    assert contents(tmp_path) == {tmp_path / "notes": b"mine"}


def test_only_an_unchanged_artifact_of_the_same_model_is_replaced(tmp_path):
    out = tmp_path / "works"  # Named like the model, which must not turn into a local folder.
    optimize("works", "-o", "works", cwd=tmp_path)
    first = contents(out)
    assert optimize("works", "-o", "works", cwd=tmp_path).returncode == 0
    assert names(out) == ARTIFACT and contents(out) != first

    assert_refused(optimize("test/other", "-o", out, cwd=tmp_path), 2, "output_not_empty")
    for mine in (out / "1_Pooling" / "notes.txt", out / "model.onnx"):
        mine.write_text("mine")
        result = optimize("works", "-o", out, cwd=tmp_path)
        assert_refused(result, 2, "output_not_empty")
        assert mine.name in result.stderr and mine.read_text() == "mine"
        mine.unlink()


@pytest.mark.parametrize("flag", ["--onnx-file", "--subfolder"])
def test_a_second_choice_beside_an_onnx_file_is_refused(tmp_path, flag):
    (tmp_path / "a.onnx").write_text("a graph")
    result = optimize("a.onnx", flag, "b.onnx", "-o", "out", cwd=tmp_path)
    assert_refused(result, 2, "invalid_value")


def test_an_onnx_file_reaches_the_pipeline_under_its_own_name_even_as_a_link(tmp_path):
    (tmp_path / "blob").write_text("a graph")
    (tmp_path / "mine.onnx").symlink_to("blob")
    report = json.loads(optimize("mine.onnx", "-o", "out", "--json", cwd=tmp_path).stdout)
    assert json.loads(report["notes"][0])["model_id"] == str(tmp_path / "mine.onnx")


@pytest.mark.parametrize("flags", [(), ("--subfolder", "onnx"), ("--onnx-file", "model.onnx")])
def test_an_earlier_artifact_inside_the_source_folder_stays_while_it_is_read(tmp_path, flags):
    (tmp_path / "mine").mkdir()
    assert optimize("./mine", "-o", "mine/onnx", cwd=tmp_path).returncode == 0
    before = contents(tmp_path)
    result = optimize("./mine", "-o", "mine/onnx", *flags, cwd=tmp_path)
    assert (result.returncode, "holds the model itself" in result.stderr) == (2, True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("file", ["model.onnx", "weights"])
def test_markdown_is_not_written_over_the_model(tmp_path, file):
    (tmp_path / "model.onnx").write_bytes(weights_in("weights"))
    (tmp_path / "weights").write_bytes(b"mine")
    before = contents(tmp_path)
    result = optimize("model.onnx", "-o", "out", "--markdown", file, cwd=tmp_path)
    assert (result.returncode, "part of the model" in result.stderr) == (2, True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("source", ["out/model.onnx", "link.onnx", "./out", "reader.onnx"])
def test_an_earlier_artifact_is_not_replaced_while_it_is_the_source(tmp_path, source):
    (out := tmp_path / "out").mkdir()
    (out / "model.onnx").write_bytes(b"graph")
    (tmp_path / "link.onnx").symlink_to("out/model.onnx")
    (tmp_path / "reader.onnx").write_bytes(weights_in("out/model.onnx"))
    files = [{"path": "model.onnx", "sha256": hashlib.sha256(b"graph").hexdigest()}]
    report = {"source": {"model_id": source.rpartition("/")[2]}, "files": files}
    (out / "report.json").write_text(json.dumps(report))
    before = contents(tmp_path)
    result = optimize(source, "-o", "out", cwd=tmp_path)
    assert_refused(result, 2, "output_not_empty")
    assert "the model itself" in result.stderr and contents(tmp_path) == before


@pytest.fixture
def holding(tmp_path):
    log, out = tmp_path / "log", tmp_path / "place" / "out"
    out.parent.mkdir()
    with running("optimize", "test/holds", "-o", out, log=log, **SCRIPTED) as process:
        message = eventually(lambda: re.search(r"holding \d+ \d+ \d+\n", log.read_text()))
        yield process, Held.named_in(message[0]), out
    assert "Traceback" not in log.read_text()


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_an_interrupted_run_leaves_no_process_and_no_file(holding, number, status):
    process, held, out = holding
    process.send_signal(number)
    assert process.wait(120) == status
    held.wait_until_gone()
    if number == signal.SIGKILL:
        eventually(lambda: names(out.parent) == [])
    assert names(out.parent) == []


def test_a_file_that_appears_in_the_output_during_the_run_is_kept(holding):
    process, held, out = holding
    out.mkdir()
    (out / "model.onnx").write_text("mine")
    held.release()
    assert process.wait(120) == 1
    assert contents(out.parent) == {out / "model.onnx": b"mine"}


def test_a_missed_gate_exits_1_and_keeps_the_artifact(tmp_path):
    gates = ("--min-speedup", "100", "--max-latency-ms", "6", "--gate-workload", "single")
    result = optimize("test/measured", "-o", "out", *gates, "--markdown", "a/b.md", cwd=tmp_path)
    assert_refused(result, 1, "gate_failed")
    assert "min_speedup failed" in result.stdout and "max_latency_ms passed" in result.stdout
    assert names(tmp_path / "out") == ARTIFACT
    assert (tmp_path / "a/b.md").read_text().startswith("### onnxkiln failed: test/measured")


def test_an_undecided_gate_fails_the_build_on_request(tmp_path):
    gates = ("--min-speedup", "2", "--fail-undecided")
    result = optimize("test/measured", "-o", "out", *gates, cwd=tmp_path)
    assert_refused(result, 1, "gate_failed")
    assert "min_speedup failed as undecided" in result.stdout


def test_a_misspelt_workload_is_refused_before_any_work(tmp_path):
    gates = ("--min-speedup", "2", "--gate-workload", "singel")
    result = optimize("test/measured", "-o", "out", *gates, cwd=tmp_path)
    assert_refused(result, 2, "invalid_workload")
    assert "Did you mean 'single'?" in " ".join(result.stderr.split())


def test_a_failed_run_is_written_as_markdown_too(tmp_path):
    result = optimize("test/disagrees", "-o", "out", "--markdown", "run.md", cwd=tmp_path)
    assert_refused(result, 1, "parity_failed")
    assert "one token, logits" in (tmp_path / "run.md").read_text()
