"""`onnxkiln.optimize` around a scripted pipeline."""

import json
import pickle
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import onnxkiln
from onnxkiln import errors
from onnxkiln.library.output_folder import move_into_place
from onnxkiln_workers.samples import from_request, id_of
from tests.service.bad_requests import BAD_REQUESTS
from tests.service.cli.test_optimize import ARTIFACT, contents, names
from tests.service.processes import SCRIPTED, Held, eventually, running

SAMPLES_ID = id_of(from_request(["one", "two"]).packed())


@pytest.fixture(autouse=True)
def scripted(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", SCRIPTED["PYTHONPATH"])
    monkeypatch.chdir(tmp_path)


def request_of(report):
    return json.loads(report.notes[0])


def test_it_returns_the_report_shows_progress_and_leaves_the_signals_alone(tmp_path, capfd):
    Path("mine.txt").write_text("one\ntwo\n")
    Path("model").mkdir()
    handlers = list(map(signal.getsignal, signal.Signals))
    report = onnxkiln.optimize(Path("model"), "out", precision="int8", samples=Path("mine.txt"))
    assert report == onnxkiln.Report.model_validate_json(Path("out/report.json").read_text())
    expected = {"model_id": str(tmp_path / "model"), "precision": "int8", "samples": SAMPLES_ID}
    assert request_of(report).items() >= expected.items()
    out, err = capfd.readouterr()
    assert (out, "export done in 0.5 s" in err) == ("", True)
    assert list(map(signal.getsignal, signal.Signals)) == handlers


def test_in_a_thread_and_in_silence_a_missed_gate_raises_and_keeps_the_artifact(capfd):
    fields = {"samples": iter(["one", "two"]), "gates": {"min_speedup": 99}, "progress": False}
    with ThreadPoolExecutor() as pool:
        error = pool.submit(onnxkiln.optimize, "test/measured", Path("out"), **fields).exception()
    assert (type(error), error.gates[0].measured) == (errors.GateFailed, 2)
    assert (request_of(error.report)["samples"], names(Path("out"))) == (SAMPLES_ID, ARTIFACT)
    assert capfd.readouterr() == ("", "")


def test_a_failed_check_raises_with_its_report_even_across_processes(tmp_path):
    with pytest.raises(errors.ParityFailed) as caught:
        onnxkiln.optimize("test/disagrees", "out")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.code, error.report.parity.passed, names(tmp_path)) == ("parity_failed", False, [])


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        *((body, code) for body, _, code in BAD_REQUESTS),
        ({"model_id": Path("a/b")}, "model_not_found"),
        ({"model_id": object()}, "invalid_model_id"),
        ({"min_onnxruntime": 1.20}, "invalid_value"),
        ({"samples": "A text, and no path."}, "invalid_samples"),
        ({"samples": {"text": ["one", "two"]}}, "invalid_value"),
        ({"samples": []}, "invalid_value"),
        ({"precision": "int8", "accuracy": {"max_score_drop": 0.1}}, "invalid_samples"),
        ({"target": "transformers.js", "provider": "cuda"}, "invalid_value"),
        ({"publish": "a/c"}, "publish_not_allowed"),
        ({"force": True}, "invalid_value"),
        ({"callback_url": "http://kiln.test"}, "invalid_value"),
        ({"gates": {"max_regression": 0}}, "invalid_value"),
    ],
)
def test_a_mistake_raises_before_any_work(tmp_path, capfd, monkeypatch, fields, code):
    monkeypatch.setenv("HF_TOKEN", "no token")
    with pytest.raises(onnxkiln.Error) as caught:
        onnxkiln.optimize(**{"model_id": "a/b", "output": "out"} | fields)
    assert (caught.value.code, names(tmp_path), capfd.readouterr().err) == (code, [], "")


@pytest.mark.parametrize(
    "call", ["run()", "thread = threading.Thread(target=run); thread.start(); time.sleep(300)"]
)
def test_ctrl_c_leaves_no_process_and_no_file(tmp_path, call):
    run = "run = lambda: onnxkiln.optimize('test/holds', 'out')"
    script, log = f"import onnxkiln, threading, time; {run}; {call}", tmp_path / "log"
    with running("-c", script, log=log, command=[sys.executable], **SCRIPTED) as process:
        message = eventually(lambda: re.search(r"holding \d+ \d+ \d+\n", log.read_text()))
        held = Held.named_in(message[0])
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == -signal.SIGINT
    held.wait_until_gone()
    assert names(tmp_path) == ["log"]


@pytest.mark.parametrize("renames", range(4))
def test_ctrl_c_while_an_artifact_is_replaced_leaves_a_whole_one(tmp_path, monkeypatch, renames):
    out, new = tmp_path / "out", tmp_path / "staging/new"
    for folder in (out, new):
        folder.mkdir(parents=True)
        (folder / "model.onnx").write_text(folder.name)
        listed = [{"path": "model.onnx", "sha256": None}]
        report = {"source": {"model_id": "a/b"}, "files": listed, "of": folder.name}
        (folder / "report.json").write_text(json.dumps(report))
    expected = {out / file.name: content for file, content in contents(new).items()}
    rename, count = Path.rename, iter(range(99))

    def interrupted(*paths):
        rename(*paths)
        if next(count) == renames:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        move_into_place(new, out, "a/b", new.parent)
    assert contents(out) == expected
