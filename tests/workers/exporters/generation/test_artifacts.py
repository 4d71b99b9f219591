"""The loader as a job ships, checks and shows it."""

import shutil
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.generation import onnx_generation
from onnxkiln_workers.exporters.generation.check import CHECK, LOADER, compare
from onnxkiln_workers.exporters.generation.snippet import QUESTION, generation_snippet
from onnxkiln_workers.exporters.inputs.snippets import run_snippet
from onnxkiln_workers.exporters.onnx_source import generating
from onnxkiln_workers.exporters.optimum.snippet import usage_snippet
from onnxkiln_workers.exporters.pytorch.model import generate
from onnxkiln_workers.pipeline.run import run_pipeline
from onnxkiln_workers.pipeline.runtime import graph_files
from tests.bundles import Bundled

OURS = Path(onnx_generation.__file__).read_bytes()
TEMPLATE = "{% for m in messages %}User: {{ m.content }}{% endfor %} Potter:"


def optimized(model, tmp_path):
    request = OptimizeRequest(model_id=str(model), benchmark=False, passes={"only": ["clean-up"]})
    return tmp_path / "out", run_pipeline(request, tmp_path / "out", tmp_path / "scratch", print)


@pytest.fixture
def graphs(plain_export, tmp_path):
    """An ONNX source that brings a file of the loader's name."""
    folder = shutil.copytree(plain_export("gpt2")[1], tmp_path / "graphs")
    (folder / LOADER).write_text("raise SystemExit('This is the source, running.')")
    return folder


def test_a_checkpoint_gets_the_file_its_check_and_a_note_on_beams(plain_export, tmp_path):
    source, folder = plain_export("gpt2")
    model = deepcopy(source.model)
    model.generation_config.num_beams = 2
    bundled = Bundled(replace(source, model=model), folder)
    assert f"{LOADER} does not follow the generation config's num_beams." in bundled.notes
    (line,) = compare(bundled.bundle, bundled.bundle.files, "cpu", exact=True)
    assert not line.passed and ". holds none of" in line.detail

    bundled.optimize(tmp_path / "artifact")
    (line,) = compare(bundled.bundle, tmp_path / "artifact", "cpu", exact=True)
    assert (line.name, line.passed, line.error) == (CHECK, True, 0)
    assert (tmp_path / "artifact" / LOADER).read_bytes() == OURS
    assert not (tmp_path / "artifact" / "__pycache__").exists()


def test_the_loader_asks_for_the_last_logits_and_other_callers_get_all(plain_export, tmp_path):
    bundled = Bundled(*plain_export("gpt2"))
    bundled.optimize(tmp_path / "artifact")
    model = onnx_generation.load(tmp_path / "artifact")
    session, lengths = model.decoders[0].session, []

    def spy(outputs, feed):
        found = type(session).run(session, outputs, feed)
        unasked = {name: value for name, value in feed.items() if name != "logits_from"}
        (whole,) = type(session).run(session, ["logits"], unasked)
        np.testing.assert_allclose(found[0], whole[:, -1:], atol=1e-4)
        lengths.append((found[0].shape[1], whole.shape[1]))
        return found

    session.run = spy
    model.generate([[5, 9, 4, 7]], max_new_tokens=2, min_new_tokens=2)
    assert lengths == [(1, 4), (1, 1)]


def test_a_model_that_does_not_generate_gets_no_file(plain_export):
    assert not (Bundled(*plain_export("bert")).bundle.files / LOADER).exists()


@pytest.mark.parametrize("worded", [True, False])
@pytest.mark.parametrize("name", ["gpt2", "bart", "whisper"])
def test_the_snippet_generates_pytorchs_tokens(plain_export, name, worded):
    source, folder = plain_export(name)
    shown = source if worded else replace(source, tokenizer=None, processor=None)
    line, names = run_snippet(generation_snippet(shown), folder)
    assert line.passed, line.detail
    assert ("tokenizer" in names) == worded
    inputs = {
        key: value.astype(np.float32) if value.dtype.kind == "f" else value
        for key, value in names["inputs"].items()
        if key != "token_type_ids"
    }
    wanted = generate(source.model, inputs, {"max_new_tokens": 12})
    assert names["tokens"].tolist() == wanted.tolist()


@pytest.mark.parametrize("snippet_of", [generation_snippet, usage_snippet])
def test_a_snippet_uses_a_chat_template_that_works(plain_export, tmp_path, snippet_of):
    source, folder = plain_export("gpt2")
    source = replace(source, tokenizer=deepcopy(source.tokenizer))
    source.tokenizer.chat_template = TEMPLATE
    source.tokenizer.save_pretrained(shutil.copytree(folder, tmp_path / "chat"))
    snippet = snippet_of(source)
    line, names = run_snippet(snippet, tmp_path / "chat")
    assert line.passed, line.detail
    assert source.tokenizer.decode(names["inputs"]["input_ids"][0]) == f"User: {QUESTION} Potter:"
    assert "Potter" not in snippet

    source.tokenizer.chat_template = "{{ raise_exception('It wants a system message.') }}"
    assert "apply_chat_template" not in snippet_of(source)


def test_an_onnx_source_gets_our_file_and_its_snippet(graphs, tmp_path, monkeypatch):
    monkeypatch.setattr(graph_files, "MAX_INLINE_BYTES", 10_000)
    model = graph_files.load_graph(graphs / "model.onnx")
    graph_files.save_graph(model, graphs / "model.onnx")
    assert (graphs / "model.onnx_data").exists()
    output, report = optimized(graphs, tmp_path)
    assert (output / LOADER).read_bytes() == OURS
    assert LOADER in report.usage
    assert [case.passed for case in report.parity.cases if case.name == CHECK] == [True]


def test_graphs_that_the_loader_cannot_drive_go_without_it(graphs, tmp_path):
    (graphs / "generation_config.json").write_text('{"forced_eos_token_id": 99999}')
    output, report = optimized(graphs, tmp_path)
    assert not (output / LOADER).exists()
    assert LOADER not in report.usage
    assert any(note.startswith(f"There is no {LOADER}") for note in report.notes)


def test_a_snippet_that_fails_on_the_source_fails_no_job(graphs, tmp_path, monkeypatch):
    monkeypatch.setattr(generating, "generation_snippet", lambda *_: "raise KeyError('pad')")
    output, report = optimized(graphs, tmp_path)
    assert (output / LOADER).exists()
    assert "InferenceSession" in report.usage
    assert any("only opens the graphs" in note for note in report.notes)
