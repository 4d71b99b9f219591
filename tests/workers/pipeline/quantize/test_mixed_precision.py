"""The search over layers, on a bare graph whose sensitive layers are known."""

import re
from dataclasses import replace

import onnx
import pytest

from onnxkiln_workers.exporters.bundle.accuracy import AccuracySet, Reading, Scoring, Trial
from onnxkiln_workers.exporters.bundle.cases import Case
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.pipeline.quantize.accuracy import AccuracyCheck
from onnxkiln_workers.pipeline.quantize.mixed_precision import Quantizer
from onnxkiln_workers.pipeline.runtime.progress import telling_steps
from onnxkiln_workers.targets import CPU
from tests.workers.passes.graphs import nodes_of, normal, parse

LAYERS, LOUD, BATCHES, ROWS = 60, {7, 41}, 10, 64


def lower(folder, bound, max_drop=None):
    """A sum of products. The loud ones are nearly all of it, and so of its error."""
    products = " ".join(f"[layer{n}] p{n} = MatMul(x, W{n})" for n in range(LAYERS))
    terms = ", ".join(f"p{n}" for n in range(LAYERS))
    model = parse(f"(float[b, 32] x) => (float[b, 32] y) {{ {products} y = Sum({terms}) }}")
    for n in range(LAYERS):
        matrix = normal(32, 32, seed=n) * (100 if n in LOUD else 1)
        model.graph.initializer.append(onnx.numpy_helper.from_array(matrix, f"W{n}"))
    onnx.save(model, folder / "model.onnx")

    cases = [Case("rows", {"x": normal(ROWS, 32, seed=100 + n)}) for n in range(BATCHES + 3)]
    judged, probe = ([Trial(case) for case in part] for part in (cases[3:], cases[:3]))
    reading, bounds = Reading("vectors", "rows"), {"mean_cosine": bound, "min_cosine": 0}
    samples = AccuracySet(reading, bounds, [judged], cases[:3], probe, BATCHES * ROWS, 0, "request")
    if max_drop is not None:
        whole = sum(onnx.numpy_helper.to_array(each) for each in model.graph.initializer)
        right = [(trial.case.inputs["x"] @ whole).argmax(1) for trial in judged]
        pairs = zip(judged, right, strict=True)
        samples = replace(
            samples,
            reading=Reading("labels", "pooled", ("y",)),
            bounds={"label_agreement": bound, "probability_shift": 1},
            ways=[[replace(trial, truths=tuple(zip(row))) for trial, row in pairs]],
            scoring=Scoring("one class", "the column 'label'", max_drop),
        )
    graphs, events = (Graph("model.onnx", "model", ()),), []
    (scratch := folder / "scratch").mkdir()
    check = AccuracyCheck(samples, folder, graphs, CPU, scratch)
    quantizer = Quantizer(folder, check, events.append)
    with telling_steps(events.append):
        layers, accuracy = quantizer.lower("int4", folder / "int4")
    assert accuracy == quantizer.judge(folder / "int4")
    return layers, accuracy, events


def test_the_sensitive_layers_are_found_without_measuring_every_layer_on_every_batch(tmp_path):
    layers, accuracy, events = lower(tmp_path, 0.9995)

    assert {each.name for each in layers if each.precision == "int8"} == {f"layer{n}" for n in LOUD}
    assert (accuracy.passed, accuracy.metrics[0].count) == (True, BATCHES * ROWS)
    steps = [event.step for event in events if event.step]
    measured = [s.total for s in steps if (s.name, s.number) == ("sensitivity of layer", 1)]
    assert measured == [60, 30, 24]
    assert {"calibration batch", "rounding layer", "sample batch"} <= {step.name for step in steps}
    assert sum("given up" in event.message for event in events) == 1


def test_layers_are_raised_for_a_score_as_for_any_bound(tmp_path):
    layers, accuracy, events = lower(tmp_path, 0, max_drop=0.04)

    assert {each.name for each in layers if each.precision == "int8"} == {f"layer{n}" for n in LOUD}
    assert accuracy.passed
    assert [(each.before, each.drop <= 0.04) for each in accuracy.scores] == [(1, True)] * 2
    first = next(event.message for event in events if "0 of 60 layers" in event.message)
    assert float(re.search("accuracy 1.0000 -> ([0-9.]+)", first)[1]) < 0.96


def test_a_miss_is_reported_on_every_sample_though_its_try_was_given_up(tmp_path):
    _, accuracy, events = lower(tmp_path, 1)

    assert "given up" in [event.message for event in events if not event.step][-1]
    assert (accuracy.passed, accuracy.metrics[0].count) == (False, BATCHES * ROWS)
    assert accuracy.metrics[0].value == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(("loudness", "per_token", "tries"), [(1, 0, 1), (30, 1, 2)])
def test_a_static_scale_stays_only_if_the_check_passes(loudness, per_token, tries, tmp_path):
    """The judged rows may be far louder than any that calibration saw."""
    model = parse("(float[b, 32] x) => (float[b, 32] y) { y = MatMul(x, W) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(32, 32), "W"))
    onnx.save(model, tmp_path / "model.onnx")
    seen = Case("rows", {"x": normal(200, 32, seed=1)})
    judged = [[Trial(Case("rows", {"x": loudness * normal(ROWS, 32, seed=2)}))]]
    reading, bounds = Reading("vectors", "rows"), {"mean_cosine": 0.995, "min_cosine": 0.98}
    samples = AccuracySet(reading, bounds, judged, [seen], [Trial(seen)], ROWS, 0, "request")
    (scratch := tmp_path / "scratch").mkdir()
    check = AccuracyCheck(samples, tmp_path, (Graph("model.onnx", "model", ()),), CPU, scratch)

    events = []
    (layer,), accuracy = Quantizer(tmp_path, check, events.append).lower("int8", tmp_path / "int8")

    assert (layer.precision, accuracy.passed) == ("int8", True)
    assert len(nodes_of(onnx.load(tmp_path / "int8/model.onnx"), "ReduceMax")) == per_token
    assert sum("layers higher" in event.message for event in events) == tries
