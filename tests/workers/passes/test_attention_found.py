"""Attention that comes fused or quantized, from onnxruntime's own tools, is accounted for."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.transformers.optimizer import optimize_model

from tests.workers.passes import blocks as b
from tests.workers.passes.graphs import apply, normal, parse, rewrite

FEED = {
    "input_ids": np.arange(5, 23).reshape(2, 9),
    "attention_mask": b.masks(2, 9),
    "token_type_ids": np.zeros((2, 9), np.int64),
}
MHA = "com.microsoft.MultiHeadAttention"


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    from onnxkiln_workers.exporters.optimum.export import export_model
    from tests.zoo import ZOO, build_model

    model = build_model("bert", attention="eager")
    (path,) = export_model(model, ZOO["bert"].task, tmp_path_factory.mktemp("bert"))
    return path, model.config


class OneFeed(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = [FEED]

    def get_next(self):
        return self.left.pop() if self.left else None


def static(form):
    def run(source, target):
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(source, target, OneFeed(), form, activation_type=unsigned)

    return run


def dynamic(**options):
    return lambda *paths: quantization.quantize_dynamic(*paths, extra_options=options)


def quantized(quantize, source, folder):
    quantize(source, folder / "quantized.onnx")
    return onnx.load(folder / "quantized.onnx")


def assert_came_fused(report, operator, config):
    found = [(each.fused, each.operator, each.num_heads) for each in report.attention]
    assert found == [(True, operator, config.num_attention_heads)] * config.num_hidden_layers
    assert all("already fused" in each.reason for each in report.attention)
    assert not any("blocks fused" in each.changes for each in report.passes)


@pytest.mark.parametrize(
    "quantize",
    [
        static(quantization.QuantFormat.QDQ),
        static(quantization.QuantFormat.QOperator),
        dynamic(MatMulConstBOnly=False),
    ],
    ids=["QDQ", "QOperator", "dynamic products"],
)
def test_quantized_attention_is_listed_with_its_reason(bert, tmp_path, quantize):
    path, config = bert
    _, report = rewrite(quantized(quantize, path, tmp_path), [FEED], optimize=False)
    found = [(each.fused, "It is quantized" in each.reason) for each in report.attention]
    assert found == [(False, True)] * config.num_hidden_layers


def test_float_attention_between_quantized_projections_is_fused(bert, tmp_path):
    path, config = bert
    _, report = rewrite(quantized(dynamic(), path, tmp_path), [FEED], optimize=False)
    found = [(each.operator, each.reason) for each in report.attention]
    assert found == [(MHA, None)] * config.num_hidden_layers


def test_what_onnxruntimes_optimizer_fused_counts_as_fused(bert, tmp_path):
    path, config = bert
    sizes = config.num_attention_heads, config.hidden_size
    fused = optimize_model(str(path), "bert", *sizes, opt_level=0).model
    fused.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    assert_came_fused(rewrite(fused, [FEED])[1], "com.microsoft.Attention", config)

    onnx.save(fused, tmp_path / "fused.onnx")
    quantize = dynamic(DefaultTensorType=onnx.TensorProto.FLOAT)
    _, report = rewrite(quantized(quantize, tmp_path / "fused.onnx", tmp_path), [FEED])
    assert_came_fused(report, "com.microsoft.QAttention", config)


def test_our_own_blocks_count_once_in_each_run(bert):
    path, config = bert
    artifact, first = apply(onnx.load(path))
    assert [each.reason for each in first.attention] == [None] * config.num_hidden_layers
    assert_came_fused(apply(artifact)[1], MHA, config)
    assert_came_fused(apply(artifact, passes=[])[1], MHA, config)


def test_a_fused_block_and_a_spelled_one_are_both_counted():
    model = parse(
        """(float[b, 2, s, 8] x) => (float[b, 2, s, 8] y) {
            h = Attention(x, x, x)  k = Transpose<perm = [0, 1, 3, 2]>(h)
            scores = MatMul(h, k)  p = Softmax(scores)  y = MatMul(p, h) }""",
        opset=23,
    )
    found = [(each.operator, bool(each.reason)) for each in apply(model)[1].attention]
    assert found == [("Attention", True), (MHA, False)]


def test_grouped_keys_are_read_from_the_operator():
    model = parse(
        """(float[b, s, 64] q, float[b, s, 32] k, int32[b] n, int32 t) => (float[b, s, 64] y) {
            y, pk, pv = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(
                q, k, k, "", "", n, t) }"""
    )
    (block,) = apply(model)[1].attention
    assert (block.fused, block.num_heads, block.kv_heads) == (True, 4, 2)


def test_a_softmax_between_quantized_weights_is_no_attention(tmp_path):
    model = parse(
        """(float[n, 32] x) => (float[n, n] y) {
            t = Transpose(x)  pairs = MatMul(x, t)  mixed = MatMul(pairs, x)
            logits = MatMul(mixed, W)  p = Softmax(logits)  z = MatMul(p, W)  y = MatMul(z, t) }"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(32, 32), "W"))
    onnx.save(model, tmp_path / "router.onnx")
    assert apply(quantized(dynamic(), tmp_path / "router.onnx", tmp_path))[1].attention == []
