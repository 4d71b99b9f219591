"""What the job itself builds for CUDA in int8 and int4, calibrated and run on the CPU."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.samples import from_request
from onnxkiln_workers.targets import CUDA, TARGETS
from tests.bundles import Bundled
from tests.cuda.rules import broken_rules, flash_paths
from tests.cuda.test_architectures import assert_close_at_real_tokens
from tests.quantizers import quantizer_of
from tests.workers.passes.graphs import parse
from tests.workers.passes.half.conversion import halved, overflowing

ON_THE_CPU = replace(CUDA, provider="cpu", isolates_sessions=False)


def activation_types(model):
    facts = Facts(model)
    products = (node for node in model.graph.all_nodes() if node.op_type == "MatMulNBits")
    return [facts.dtype(node.inputs[0]).name for node in products]


@pytest.mark.parametrize("name", ["bert", "llama", pytest.param("bart", marks=pytest.mark.wide)])
def test_calibrated_graphs_compute_in_fp16_and_keep_to_the_rules(
    plain_export, tmp_path, monkeypatch, name
):
    monkeypatch.setitem(TARGETS, "cuda", ON_THE_CPU)
    source, plain = plain_export(name)
    (bundled := Bundled(source, plain)).optimize(full := tmp_path / "fp32", target=CUDA)
    samples = from_request(["The kiln is hot.", "A blue jug."])
    quantizer = quantizer_of(source, full, samples, tmp_path, "cuda")

    def build(precision, folder):
        plan = dict.fromkeys(quantizer.converter.sizes, precision)
        folder.mkdir()
        layers = quantizer.converter.build(precision, plan, folder)
        for path in folder.glob("*.onnx"):
            model = ir.load(path)
            for node in model.graph.all_nodes():  # Only a CPU would round the activations too.
                node.attributes.pop("accuracy_level", None)
            ir.save(model, path)
        return layers

    for precision in ("int8", "int4"):
        layers = build(precision, half := tmp_path / precision)
        assert precision in {layer.precision for layer in layers} <= {precision, "fp16"}
        for model in map(ir.load, half.glob("*.onnx")):
            assert set(activation_types(model)) == {"FLOAT16"}
            assert flash_paths(model)
            assert broken_rules(model) == []

    # The same codes with fp32 activations.
    quantizer.check.target = replace(ON_THE_CPU, has_fp16_kernels=False)
    build("int4", wider := tmp_path / "int4 in fp32")
    assert_close_at_real_tokens(source, bundled.graphs, wider, half)


def test_a_product_whose_result_leaves_the_range_stays_in_fp32():
    def filled(number, count):
        return "{" + ", ".join([str(number)] * count) + "}"

    product = "com.microsoft.MatMulNBits<K = 16, N = 16, bits = 8, block_size = 16>"
    model = parse(
        f"""(float[n, 16] x) => (float[n, 16] y, float[n, 16] z)
        <uint8[16, 1, 16] codes = {filled(255, 256)},
         float[16] small = {filled(0.01, 16)}, float[16] large = {filled(50, 16)}>
        {{ y = {product}(x, codes, small) z = {product}(x, codes, large) }}"""
    )
    feed = {"x": np.ones((2, 16), np.float32)}
    result, _ = halved(model, feed, target=CUDA)
    assert activation_types(ir.from_proto(result)) == ["FLOAT16", "FLOAT"]
    assert overflowing(result, feed) == []
