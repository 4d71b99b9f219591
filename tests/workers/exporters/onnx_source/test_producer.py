"""Jobs whose source is ONNX: folders with a task, and bare files with and without samples."""

import shutil
from copy import deepcopy

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from onnxruntime.quantization import quantize_dynamic

from onnxkiln_workers import samples
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.graphs import EXACT_PASSES
from onnxkiln_workers.contract.progress import StageStarted
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.generation.onnx_generation import load
from onnxkiln_workers.exporters.onnx_source.probing import Prober
from onnxkiln_workers.exporters.pytorch.model import generate
from onnxkiln_workers.pipeline.run import run_pipeline
from tests.bundles import rewrite
from tests.workers.pipeline.foreign import parsed, run, save_graph, tensor

RANDOM = np.random.default_rng(0)
ROWS = RANDOM.normal(size=(20, 64))
SCALE = np.float32(2)
wide = pytest.mark.wide


@pytest.fixture
def optimize(tmp_path):
    def optimize(model, arrays=None, benchmark=False, **fields):
        request = OptimizeRequest(model_id=str(model), benchmark=benchmark, **fields)
        upload = arrays and saved_samples(tmp_path, arrays)
        return run_pipeline(request, tmp_path / "out", tmp_path / "scratch", print, upload)

    return optimize


@pytest.fixture
def folder(plain_export, tmp_path):
    def folder(name):
        source, plain = plain_export(name)
        source.config.save_pretrained(shutil.copytree(plain, tmp_path / name))
        return tmp_path / name

    return folder


@pytest.fixture
def bare(tmp_path):
    nodes = [make_node("MatMul", ["x", "w"], ["h"]), make_node("Mul", ["h", "scale"], ["y"])]
    weights = {"w": RANDOM.normal(size=(64, 64)).astype(np.float32)}
    inputs = [tensor("x", ["batch", 64]), tensor("scale", [])]
    return save_graph(tmp_path / "net.onnx", nodes, inputs, [tensor("y", ["batch", 64])], weights)


def saved_samples(folder, arrays):
    np.savez(folder / "s.npz", **arrays)
    files = (("s.npz", (folder / "s.npz").read_bytes()),)
    samples.save(samples.Samples("tensors", (), files), folder / "samples.zip")
    return folder / "samples.zip"


def case_names(report):
    return " | ".join(case.name for case in report.parity.cases)


@pytest.mark.parametrize("precision", ["fp32", pytest.param("int8", marks=wide)])
@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("bert", "3 x 77, left padding"),
        ("gpt2", "3 new tokens on the cache"),
        ("bart", "holes in the mask: cached steps"),
        ("vit", "batch 3"),
        pytest.param("whisper", "a long clip: encoder", marks=wide),
        pytest.param("wav2vec2", "clips of different lengths", marks=wide),
    ],
)
def test_a_folder_gets_its_tasks_cases_and_samples(
    plain_export, folder, optimize, tmp_path, name, case, precision
):
    model = folder(name)
    before = {path.name: path.read_bytes() for path in model.iterdir()}
    report = optimize(model, precision=precision)
    assert (report.source.format, report.source.task) == ("onnx", plain_export(name)[0].task)
    assert (report.parity.passed, report.dropped_passes) == (True, [])
    assert {block.fused for graph in report.graphs for block in graph.attention} == {True}
    assert "snippet" in case_names(report)
    assert case in case_names(report) if precision == "fp32" else report.accuracy.passed
    assert not [note for note in report.notes if "refused" in note]
    assert before.keys() <= {path.name for path in (tmp_path / "out").iterdir()}
    assert before == {path.name: path.read_bytes() for path in model.iterdir()}


@pytest.mark.parametrize("name", ["gpt2", "bart"])
def test_the_graphs_generate_the_tokens_that_pytorch_does(
    plain_export, folder, optimize, monkeypatch, name
):
    from onnxkiln_workers.exporters.onnx_source.graph_model import GraphModel

    own, pairs = GraphModel.greedy_tokens, []

    def both(self, *arguments):
        pairs.append((own(self, *arguments), plain_export(name)[0].greedy_tokens(*arguments)))
        return pairs[-1][0]

    monkeypatch.setattr(GraphModel, "greedy_tokens", both)
    optimize(folder(name), samples=["Clay dries as it waits.", "The potter lit the kiln at dawn."])
    assert pairs
    for ours, theirs in pairs:
        np.testing.assert_array_equal(ours, theirs)


def test_last_logits_and_the_task_are_obeyed_or_refused(folder, optimize, tmp_path):
    model = folder("gpt2")
    with pytest.raises(KilnError, match="was exported for text-generation"):
        optimize(model, task="fill-mask")
    assert optimize(model, logits="last").dropped_passes == []
    logits = onnx.load(tmp_path / "out" / "model.onnx").graph.output[0]
    assert logits.type.tensor_type.shape.dim[1].dim_value == 1


def test_without_a_tokenizer_each_graph_is_checked_on_its_own(folder, optimize):
    model = folder("bart")
    for path in model.glob("tokenizer*"):
        path.unlink()
    report = optimize(model)
    assert report.source.task == "unknown"
    assert "encoder_model.onnx" in case_names(report)
    assert "use_cache_branch true, decoder_model_merged.onnx" in case_names(report)


def test_a_bare_decoder_is_timed_at_just_the_lengths_asked_for(
    plain_export, optimize, tmp_path, monkeypatch
):
    own, feeds = Prober.at, []

    def watched(self, workload):
        feeds.append((probe := own(self, workload)).feed)
        return probe

    monkeypatch.setattr(Prober, "at", watched)
    graph = shutil.copy(plain_export("gpt2")[1] / "model.onnx", tmp_path)
    workloads = [{"name": "w", "lengths": [5, 2], "cache_length": 7}]
    assert optimize(graph, benchmark=True, workloads=workloads).benchmark
    assert feeds[0]["input_ids"].shape == (2, 5)
    assert feeds[0]["attention_mask"].sum(1).tolist() == [12, 9]
    with pytest.raises(KilnError, match="the graph refuses it"):
        optimize(graph, benchmark=True, workloads=[{"name": "w", "lengths": [4000]}])


@wide
@pytest.mark.filterwarnings("ignore")
def test_a_split_decoder_is_one_model(plain_export, optimize, tmp_path):
    from optimum.exporters.onnx import onnx_export_from_model

    source, model = plain_export("bart")[0], tmp_path / "split"
    task = "text2text-generation-with-past"
    onnx_export_from_model(deepcopy(source.model), model, task=task, no_post_process=True)
    source.tokenizer.save_pretrained(model)
    report = optimize(model)
    assert (len(report.graphs), report.source.task) == (3, source.task)
    assert (report.parity.passed, report.dropped_passes) == (True, [])
    assert "cached steps" in case_names(report)
    ids = np.array([[0, 80, 31, 2]])
    wanted = generate(source.model, {"input_ids": ids}, {"max_new_tokens": 6})
    assert load(tmp_path / "out").generate(ids, max_new_tokens=6).tolist() == wanted.tolist()
    assert "onnx_generation.py, greedy" in case_names(report)


def test_a_quantized_graph_goes_through_as_it_is(folder, optimize):
    model = folder("bert")
    quantize_dynamic(model / "model.onnx", model / "model.onnx")
    report = optimize(model)
    assert report.parity.passed and max(case.bound for case in report.parity.cases) <= 5e-3
    assert any("quantized already" in note for note in report.notes)
    tried = (*report.graphs[0].passes, *report.dropped_passes)
    assert {each.name for each in tried} == set(EXACT_PASSES)


def test_a_bare_file_is_checked_and_timed_on_generated_inputs(bare, optimize):
    report = optimize(bare, benchmark=True)
    assert [each.workload.batch_size for each in report.benchmark.workloads] == [1, 3]
    assert {each.name for each in report.graphs[0].passes} == set(EXACT_PASSES)
    assert "generated inputs" in " ".join(report.notes)


def test_samples_check_calibrate_judge_and_time_a_bare_file(bare, optimize, tmp_path):
    workloads = [{"name": "six", "batch_size": 6}]
    arrays = {"x": ROWS, "scale": SCALE}
    report = optimize(bare, arrays, benchmark=True, precision="int8", workloads=workloads)
    assert report.accuracy.passed
    assert "12 of the samples were judged; 8 others calibrated" in " ".join(report.notes)
    assert "a batch of 4 samples" in case_names(report)
    feed = {"x": np.float32(ROWS), "scale": np.array(SCALE)}
    (got,), (want,) = run(tmp_path / "out" / "model.onnx", feed), run(bare, feed)
    assert 0 < np.abs(got - want).max() < 0.03 * np.abs(want).max()


def test_samples_let_a_graph_be_rewritten_that_refuses_generated_inputs(tmp_path):
    text = "(float[n] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }"
    arrays = {"x": np.ones((2, 1001), np.float32), "shape": np.array([[7, 143], [11, 91]])}
    upload = saved_samples(tmp_path, arrays)
    report = rewrite(parsed(tmp_path / "in.onnx", text), tmp_path / "o.onnx", samples=upload)
    assert {"sample 1", "sample 2"} <= {case.name for case in report.parity.cases}


def test_a_bad_sample_among_very_many_is_named_by_its_place_in_the_file(tmp_path, optimize):
    model = parsed(tmp_path / "in.onnx", "(float[batch, 4] x) => (float[batch, 4] y) {y = Log(x)}")
    rows = np.ones((1000, 4))
    rows[600] = -1
    with pytest.raises(KilnError, match="does not take sample 601 "):
        optimize(model, {"x": rows})


def test_export_starts_once_though_the_graph_refuses_its_tasks_cases(folder, tmp_path):
    model, events = folder("bert"), []
    parsed(
        model / "model.onnx",
        """(int64[batch, n] input_ids) => (float[a, b, c] last_hidden_state) {
        shape = Constant<value_ints=[1, 13, 1]>() cast = Cast<to=1>(input_ids)
        last_hidden_state = Reshape(cast, shape) }""",
    )
    request = OptimizeRequest(model_id=str(model), benchmark=False)
    report = run_pipeline(request, tmp_path / "out", tmp_path / "scratch", events.append)
    assert "refuses the inputs of feature-extraction" in " ".join(report.notes)
    assert [event.stage for event in events if isinstance(event, StageStarted)].count("export") == 1


@pytest.mark.parametrize(
    ("arrays", "fields", "message"),
    [
        (None, {"precision": "int8"}, "int8 needs samples.*--samples FILE.npz"),
        (None, {"accuracy": {"mean_cosine": 0.9}}, "An accuracy bound needs samples"),
        (None, {"samples": ["Clay dries."]}, "reads no texts"),
        (None, {"task": "fill-mask"}, "without a task"),
        (None, {"logits": "last"}, "without a task"),
        (None, {"benchmark": True, "workloads": [{"name": "w", "lengths": [9]}]}, "batch_size"),
        ({"x": ROWS[:1], "scale": SCALE}, {"precision": "int8"}, "holds only one"),
        ({"x": ROWS}, {}, r"no array for the input scale.*x \(float32 \[batch, 64\]\)"),
        ({"x": ROWS, "scale": SCALE, "z": ROWS}, {}, "'z' has the name of no input"),
        ({"x": ROWS[:, :9], "scale": SCALE}, {}, r"x has the shape \[20, 9\]"),
        ({"x": np.uint8(ROWS > 0), "scale": SCALE}, {}, "x has the type uint8"),
        ({"x": ROWS, "scale": np.ones(3)}, {}, r"different numbers of samples \(x 20, scale 3\)"),
    ],
)
def test_what_a_bare_file_cannot_do_is_refused(bare, optimize, arrays, fields, message):
    with pytest.raises(KilnError, match=message) as caught:
        optimize(bare, arrays, **fields)
    assert caught.value.code != ErrorCode.INTERNAL
