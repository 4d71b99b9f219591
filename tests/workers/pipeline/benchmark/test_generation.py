import time

import numpy as np
import pytest

from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.bundle.generation import LOADER, TIMED, Prompt
from onnxkiln_workers.exporters.generation import onnx_generation
from onnxkiln_workers.pipeline.benchmark import measure
from onnxkiln_workers.pipeline.benchmark.generation import race_in_loader
from onnxkiln_workers.pipeline.consumers import generation_speed
from onnxkiln_workers.pipeline.consumers.genai import engine
from onnxkiln_workers.pipeline.run import run_pipeline
from onnxkiln_workers.pipeline.runtime.libraries import NotInstalled
from tests.bundles import Bundled
from tests.zoo import save_model


def timed_job(tmp_path, monkeypatch, **fields):
    monkeypatch.setattr(measure, "MAX_SECONDS", 0.05)
    fields = {"workloads": [{"name": "short", "lengths": [4]}], "passes": {"only": []}} | fields
    source = save_model("gpt2", tmp_path / "source")
    request = OptimizeRequest(model_id=str(source), **fields)
    return run_pipeline(request, tmp_path / "out", tmp_path / "scratch", lambda event: None)


def test_a_job_times_the_loader_that_its_card_shows(tmp_path, monkeypatch):
    report = timed_job(tmp_path, monkeypatch)
    timed, card = report.benchmark.generation, (tmp_path / "out/README.md").read_text()
    assert timed.loader == LOADER and LOADER in report.usage
    assert (timed.new_tokens, timed.baseline.runs) == (32, timed.optimized.runs)
    assert "ORTModelForCausalLM" in report.usage_in_optimum
    assert report.usage_in_optimum in card and "Time to the first token" in card


@pytest.mark.wide
def test_a_generation_that_fails_costs_a_note_and_not_the_artifact(tmp_path, monkeypatch):
    def fail(plain, *_):
        raise RuntimeError(f"{plain}/model.onnx is odd")

    monkeypatch.setattr(generation_speed, "race_in_loader", fail)
    report = timed_job(tmp_path, monkeypatch)
    assert report.benchmark.generation is None
    assert "A whole generation could not be timed (./model.onnx is odd)." in report.notes


@pytest.mark.wide
def test_an_engine_that_could_not_be_installed_is_not_fetched_again(tmp_path, monkeypatch):
    """The timing holds the host's lock, so every other job would wait for the installer."""
    tries = []

    def offline(name, _):
        tries.append(name)
        raise NotInstalled("no index")

    monkeypatch.setattr(engine, "installed", offline)
    report = timed_job(tmp_path, monkeypatch, target="genai", passes={})
    assert len(tries) == 1 and report.benchmark.generation is None
    assert "A whole generation could not be timed (onnxruntime-genai is missing)." in report.notes


def test_the_first_token_and_the_rest_are_told_apart_on_each_side(plain_export, monkeypatch):
    """On a clock that only the graphs move: a prompt takes 8 ms and a step 2, or half of that."""
    folder, now, sides = plain_export("gpt2")[1], [0.0], []
    run = onnx_generation.Graph.run

    def ticking(graph, feed, outputs):
        sides.extend({graph} - {*sides})
        now[0] += (0.008 if feed["input_ids"].shape[1] > 1 else 0.002) / (1 + sides.index(graph))
        return run(graph, feed, outputs)

    monkeypatch.setattr(onnx_generation.Graph, "run", ticking)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    prompt = Prompt({"input_ids": np.array([[5, 9, 4]])}, new_tokens=5)
    race = race_in_loader(folder, folder, "cpu", prompt)
    earlier, found = race(0, 1), race(0, 1)
    assert found.optimized.runs == 2 * earlier.optimized.runs
    figures = [
        figure.value
        for side in (found.baseline, found.optimized)
        for figure in (side.first_token_ms, side.tokens_per_second, side.total_ms)
    ]
    assert figures == pytest.approx([8, 500, 16, 4, 1000, 8])
    assert (found.prompt_tokens, found.speedup.value) == (3, pytest.approx(2))


@pytest.mark.parametrize("name", ["bart", pytest.param("whisper", marks=pytest.mark.wide)])
def test_an_encoder_decoders_prompt_fits_it(plain_export, name):
    source, folder = plain_export(name)
    prompt = Bundled(source, folder).bundle.read(TIMED, Prompt)
    found = race_in_loader(folder, folder, "cpu", prompt)(0, 1)
    assert (found.prompt_tokens is None) == (name == "whisper")
    assert 0 < found.optimized.first_token_ms.value < found.optimized.total_ms.value
