"""A precision that cannot help is called so before the graphs are checked."""

import numpy as np
import onnx
import pytest

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.progress import Log
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.pipeline.run import run_pipeline
from onnxkiln_workers.samples import read_samples, save
from tests.workers.passes.graphs import normal, parse

PRODUCT, OTHER = "MatMul(x, W)", 'Einsum<equation = "bi,io->bo">(x, W)'


def job(folder, events, precision, product=PRODUCT, last="Relu(h)", **fields):
    model = parse(f"(float[b, 128] x) => (float[b, n] y) {{ h = {product} y = {last} }}")
    for name, shape in {"W": (128, 256), "V": (256, 16)}.items():
        if name in product + last:
            model.graph.initializer.append(onnx.numpy_helper.from_array(normal(*shape), name))
    onnx.save(model, folder / "model.onnx")
    (folder / "samples").mkdir()
    for number in range(4):
        np.savez(folder / f"samples/{number}.npz", x=normal(8, 128, seed=number))
    save(read_samples(folder / "samples"), folder / "samples.zip")
    request = OptimizeRequest(
        model_id=str(folder / "model.onnx"),
        precision=precision,
        accuracy={"mean_cosine": 0.5, "min_cosine": 0.5},
        benchmark=precision == "auto",
        **fields,
    )
    return run_pipeline(
        request, folder / "out", folder / "scratch", events.append, folder / "samples.zip"
    )


def stages(events):
    return [event.stage for event in events if event.type == "stage_started"]


def test_nothing_to_lower_is_refused_with_the_way_out(tmp_path):
    with pytest.raises(KilnError, match=r"none of its weights.*Einsum.*Ask for fp32") as caught:
        job(tmp_path, events := [], "int8", OTHER)

    assert caught.value.code == ErrorCode.INVALID_VALUE
    assert stages(events)[-1] == "optimize"


@pytest.mark.parametrize(
    ("precision", "graph", "words"),
    [
        ("fp16", (), "a CPU computes it in fp32. For speed, ask for int8"),
        ("int4", (), "a token at a time. For speed, ask for int8"),
        ("int8", (OTHER, "MatMul(h, V)"), "only 11%"),
    ],
)
def test_little_to_gain_is_an_early_warning_and_a_note(precision, graph, words, tmp_path):
    report = job(tmp_path, events := [], precision, *graph)

    (at,) = (n for n, each in enumerate(events) if isinstance(each, Log) and words in each.message)
    assert (events[at].level, stages(events[:at])[-1]) == ("warning", "optimize")
    assert (report.precision, events[at].message in report.notes) == (precision, True)


@pytest.mark.parametrize(("precision", "target"), [("int8", "onnxruntime"), ("fp16", "onnx")])
def test_a_precision_that_may_help_gets_no_warning(precision, target, tmp_path):
    job(tmp_path, events := [], precision, target=target)
    assert not [each for each in events if isinstance(each, Log) and each.level == "warning"]


@pytest.mark.wide
def test_auto_does_not_build_such_a_candidate(tmp_path):
    report = job(tmp_path, events := [], "auto", OTHER, "MatMul(h, V)")

    assert report.precision == "fp32"
    assert any("int8" in note and "not tried" in note for note in report.notes)
    assert not any("layers higher" in each.message for each in events if isinstance(each, Log))
