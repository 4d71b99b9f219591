"""Whole jobs for an older onnxruntime and for the target onnx, tried in those runtimes."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import transformers

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.exporters.checkpoint.transformers5 import environment
from onnxkiln_workers.passes import releases
from onnxkiln_workers.passes.attention import groups
from onnxkiln_workers.pipeline.runtime import other_runtimes
from onnxkiln_workers.pipeline.runtime.other_runtimes import RemoteSession, oldest_runtime, openvino
from onnxkiln_workers.pipeline.runtime.sessions import open_session
from tests.bundles import rewrite
from tests.checkpoints import optimized
from tests.targets import OLDEST
from tests.workers.passes.graphs import parse
from tests.zoo import save_model

pytestmark = pytest.mark.wide

TEXTS = ["the kiln was lit at dawn and it burned all day", "clay", "it dries in the sun"]
# Random weights have near ties everywhere.
LOOSE = {"top_token_agreement": 0.2, "kl_divergence": 1, "text_agreement": 0}


def error_on_a_padded_batch(source, artifact, runtime, kind):
    """Against PyTorch, at the real tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    path = artifact / "model.onnx"
    session = RemoteSession(path, "cpu", runtime) if runtime else open_session(path)
    names, model = [each.name for each in session.get_inputs()], kind.from_pretrained(source)
    if "position_ids" in names:
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    inputs = {name: value for name, value in inputs.items() if name in names}
    feed = {name: value.numpy() for name, value in inputs.items()}
    for value in onnx.load(artifact / "model.onnx").graph.input:
        if value.name.startswith("past"):
            _, heads, _, size = (each.dim_value for each in value.type.tensor_type.shape.dim)
            feed[value.name] = np.zeros((len(TEXTS), heads, 0, size), np.float32)
    with torch.no_grad():
        wanted = model(**inputs)[0].numpy()
    real = feed["attention_mask"] == 1
    return np.linalg.norm((session.run(None, feed)[0] - wanted)[real]) / np.linalg.norm(
        wanted[real]
    )


def operators(report):
    return {name for graph in report.graphs for name in graph.operators_after}


@pytest.mark.parametrize(
    ("name", "precision", "kept"),
    [
        ("bert", "int8", {"MatMulIntegerToFloat", "NonZero"}),
        ("llama", "int4", {"MatMulNBits", "RotaryEmbedding", "SimplifiedLayerNormalization"}),
    ],
)
def test_for_1_20_it_stays_fused_and_quantized(tmp_path, name, precision, kept):
    decodes = name == "llama"
    source = save_model(name, tmp_path / name, **{} if decodes else {"task": "feature-extraction"})
    artifact, report = optimized(
        source,
        tmp_path,
        min_onnxruntime="1.20",
        precision=precision,
        accuracy=LOOSE if decodes else None,
    )

    assert (report.requires.min_onnxruntime, report.dropped_passes) == ("1.20", [])
    assert all(block.fused for block in report.graphs[0].attention)
    assert operators(report) >= kept
    assert [(c.runtime, c.passed) for c in report.target.checks] == [("onnxruntime 1.20.0", True)]
    assert any(
        "padding" in c.name and "in onnxruntime 1.20.0" in c.name for c in report.parity.cases
    )
    assert any("Grouped keys" in cost for cost in report.target.costs) == decodes
    assert "'onnxruntime>=1.20'" in report.target.install
    assert report.target.install in (artifact / "README.md").read_text()
    kind = transformers.AutoModelForCausalLM if decodes else transformers.AutoModel
    there, here = (
        error_on_a_padded_batch(source, artifact, runtime, kind)
        for runtime in (oldest_runtime(OLDEST), None)
    )
    assert there == pytest.approx(here, rel=0.1)  # It is the rounding's, which accuracy judged.


def test_a_pass_that_is_wrong_only_in_that_release_is_left_out(tmp_path, monkeypatch):
    """1.20 misreads a bias that the heads share, and here no rule knows of it."""
    monkeypatch.setattr(groups, "for_heads", lambda builder, bias, heads: bias)
    monkeypatch.setattr(releases, "_right_from", lambda model: ())
    _, report = optimized(save_model("gpt2", tmp_path / "gpt2"), tmp_path, min_onnxruntime="1.20")
    (dropped,) = report.dropped_passes
    assert dropped.name == "attention-fusion" and "in onnxruntime 1.20.0" in dropped.reason


def test_a_release_that_cannot_be_fetched_is_said_to_be_unchecked(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("ONNXKILN_LIBRARIES", str(tmp_path / "libraries"))
    monkeypatch.setattr(other_runtimes, "_fetched", other_runtimes._fetched.__wrapped__)
    report = rewrite(
        lone_graph(tmp_path, "Relu(x)"), tmp_path / "out/y.onnx", min_onnxruntime="1.21"
    )
    (check,) = report.target.checks
    assert (check.runtime, check.done, check.passed) == ("onnxruntime 1.21.0", False, None)
    assert any(note.startswith("The artifact was not checked in") for note in report.notes)


def lone_graph(folder, body, before=""):
    model = parse(f"(float[b, 4] x) => (float[b, 4] y) {{ {before} y = {body} }}", 23)
    onnx.save(model, path := folder / "x.onnx")
    return path


def test_a_graph_that_is_too_new_is_refused(tmp_path):
    source = lone_graph(tmp_path, "RMSNormalization(x, x)")
    with pytest.raises(KilnError, match="RMSNormalization in opset 23") as refusal:
        rewrite(source, tmp_path / "out/y.onnx", min_onnxruntime="1.20")
    assert refusal.value.code == ErrorCode.INVALID_VALUE


@pytest.mark.parametrize(
    ("name", "fields", "kept"),
    [
        ("bert", {"precision": "int8"}, {"QuantizeLinear", "DequantizeLinear", "NonZero"}),
        ("llama", {}, set()),
        ("bart", {}, {"If"}),
        ("hubert", {}, set()),
    ],
)
def test_the_target_onnx_passes_the_checker_and_runs_in_openvino(tmp_path, name, fields, kept):
    source = save_model(
        name, tmp_path / name, **{"task": "feature-extraction"} if name == "bert" else {}
    )
    artifact, report = optimized(source, tmp_path, target="onnx", **fields)

    assert (report.requires.opsets, report.dropped_passes) == ({"ai.onnx": 17}, [])
    assert operators(report) >= kept
    for graph in report.graphs:
        onnx.checker.check_model(artifact / graph.file, full_check=True)
        assert onnx.load(artifact / graph.file).ir_version <= 8
        assert all("plain form" in block.reason for block in graph.attention)
    assert "left unfused" in report.target.costs[0]
    assert (report.target.checks[-1].runtime, report.target.checks[-1].passed) == (
        openvino().name,
        True,
    )
    assert ("import openvino" in report.usage) == (name in ("bert", "hubert"))
    assert ("openvino" in report.target.install) == (name in ("bert", "hubert"))
    if name == "hubert":  # OpenVINO would take an optional mask for a constant.
        inputs = RemoteSession(artifact / "model.onnx", "cpu", openvino()).get_inputs()
        assert "attention_mask" in [each.name for each in inputs]
    elif name != "bart":
        kind = transformers.AutoModel if name == "bert" else transformers.AutoModelForCausalLM
        most = 0.05 if fields else 1e-5
        assert error_on_a_padded_batch(source, artifact, openvino(), kind) < most


def test_experts_and_recurrences_are_right_in_1_20(tmp_path):
    command = [sys.executable, "-m", "benchmarks.coverage.tiny", tmp_path / "m", "qwen3_next"]
    subprocess.run(command, check=True, env=environment.variables())
    _, report = optimized(tmp_path / "m/qwen3_next", tmp_path, min_onnxruntime="1.20")
    assert (report.requires.min_onnxruntime, report.dropped_passes) == ("1.20", [])
    assert operators(report) >= {"Scan", "Loop", "MultiHeadAttention"}
    assert report.target.checks[0].passed
    assert {"Recurrences", "Experts"} <= {cost.split()[0] for cost in report.target.costs}


def test_a_kernel_that_the_release_lacks_is_blamed_on_the_release(tmp_path):
    source = lone_graph(tmp_path, "Cast <to = 1> (b)", "a = Cast <to = 3> (x) b = Add(a, a)")
    with pytest.raises(KilnError, match=r"not right in onnxruntime 1\.20\.0.*a later release"):
        rewrite(source, tmp_path / "out/y.onnx", min_onnxruntime="1.20")


@pytest.mark.parametrize(
    ("text", "is_standard"),
    [
        ("(float[b, 4] x) => (float[b, 4] y) { y = ai.onnx.ml.Normalizer(x) }", True),
        ("(float[b, 4] x) => (float[b, 4] y) { unread = Mish(x) y = Relu(x) }", True),
        ("(float[b, 4] x) => (float[] y) { y = Relu(x) }", False),
    ],
    ids=["another standard domain", "a dead operator of opset 18", "an output without a shape"],
)
def test_the_target_onnx_takes_unusual_graphs(tmp_path, text, is_standard):
    model = parse(text)
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    onnx.save(model, tmp_path / "x.onnx")
    report = rewrite(tmp_path / "x.onnx", tmp_path / "out/y.onnx", consumer="onnx")
    assert (report.requires.opsets["ai.onnx"], report.target.costs) == (17, [])
    assert report.target.checks[0].passed == is_standard
