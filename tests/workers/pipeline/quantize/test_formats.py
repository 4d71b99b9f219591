"""The shortcuts of a decoder in int8, on a bare graph with a wide layer and a head."""

import onnx
import pytest

from onnxkiln_workers.exporters.bundle.accuracy import AccuracySet, Reading, Trial
from onnxkiln_workers.exporters.bundle.cases import Case
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.passes.quantize.rescoring import MIN_VOCABULARY
from onnxkiln_workers.pipeline.quantize import formats
from onnxkiln_workers.pipeline.quantize.accuracy import AccuracyCheck
from onnxkiln_workers.pipeline.quantize.mixed_precision import Quantizer
from onnxkiln_workers.targets import CPU
from tests.workers.passes.graphs import normal
from tests.workers.passes.quantize.graphs import graph

DECODER = """(float[b, 64] x) => (float[b, ?] y) {
    wide = MatMul(x, Up) narrow = MatMul(wide, Down) y = MatMul(narrow, Head)
}"""


@pytest.mark.parametrize(
    ("cosine", "head_bits", "large_from"), [(0.98, 4, 0.9), (0.999, 8, 0.9), (0.98, 8, 0.95)]
)
def test_a_large_head_has_a_4_bit_draft_where_the_bound_allows(
    cosine, head_bits, large_from, tmp_path, monkeypatch
):
    monkeypatch.setattr(formats, "_LARGE_HEAD", large_from)  # This one is 0.94 of the weights.
    weights = {"Up": normal(64, 256), "Down": normal(256, 64), "Head": normal(64, MIN_VOCABULARY)}
    onnx.save(graph(DECODER, **weights), tmp_path / "model.onnx")
    first, second = (Case("rows", {"x": normal(256, 64, seed=seed)}) for seed in (1, 2))
    reading, bounds = Reading("vectors", "rows"), {"mean_cosine": cosine, "min_cosine": 0}
    samples = AccuracySet(
        reading, bounds, [[Trial(first)]], [second], [Trial(second)], 256, 256, "request", "causal"
    )
    (scratch := tmp_path / "scratch").mkdir()
    check = AccuracyCheck(samples, tmp_path, (Graph("model.onnx", "model", ()),), CPU, scratch)

    layers, accuracy = Quantizer(tmp_path, check, print).lower("int8", tmp_path / "int8")

    assert accuracy.passed
    assert {layer.precision for layer in layers} == {"int8"}
    nodes = onnx.load(tmp_path / "int8" / "model.onnx").graph.node
    bits = [each.i for node in nodes for each in node.attribute if each.name == "bits"]
    assert bits[:2] == [8, head_bits]
    assert {"MatMulIntegerToFloat", "TopK"} <= {node.op_type for node in nodes}
