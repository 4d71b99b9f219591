"""Towers of a graph that is small enough to follow."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from onnxkiln_workers.exporters.bundle.manifest import Graph, Input
from onnxkiln_workers.exporters.inputs.towers import towers_of
from onnxkiln_workers.passes.releases import bar_wrong_releases
from onnxkiln_workers.pipeline.package.towers import cut_towers
from tests.workers.passes.graphs import parse

# The image and one of its weights are read only inside a branch; `shift` is optional.
TEXT = """
<ir_version: 8, opset_import: ["" : 17]>
both (float[n,8] words, float[m,8] pixels, float[k] shift, bool flag)
    => (float[n,8] text_embeds, float[m,8] image_embeds, float[n,m] scores) {{
    moved = Add(words, shift)
    text_embeds = MatMul(moved, text_weight)
    image_embeds = If(flag) <
        then_branch = one () => (float[m,8] a) {{ a = MatMul({seen}, outer_weight) }},
        else_branch = other () => (float[m,8] b) {{ b = MatMul(pixels, inner_weight) }}
    >
    turned = Transpose(image_embeds)
    scores = MatMul(text_embeds, turned)
}}"""
WHOLE = Graph(
    "model.onnx",
    "model",
    tuple(Input(name, "data", "float32", ()) for name in ("words", "pixels", "shift", "flag")),
)
RANDOM = np.random.default_rng(0)
WEIGHTS = {
    f"{n}_weight": RANDOM.normal(size=(8, 8)).astype("f") for n in ("text", "outer", "inner")
}


def save(folder, seen="pixels", **options):
    model = onnx.parser.parse_model(TEXT.format(seen=seen))
    branch = next(a.g for a in model.graph.node[2].attribute if a.name == "else_branch")
    for name, value in (WEIGHTS | {"shift": np.zeros(1, "f")}).items():
        owner = branch if name == "inner_weight" else model.graph
        owner.initializer.append(onnx.numpy_helper.from_array(value, name))
    onnx.save(model, folder / WHOLE.file, **options)


@pytest.mark.parametrize("has_data_file", [False, True])
def test_each_tower_runs_alone_on_weights_that_are_stored_once(tmp_path, has_data_file):
    save(
        tmp_path, save_as_external_data=has_data_file, location="model.onnx_data", size_threshold=99
    )

    cut_towers(tmp_path / WHOLE.file, towers_of(tmp_path, WHOLE))

    text, vision, whole = (
        onnxruntime.InferenceSession(tmp_path / f"{side}model.onnx")
        for side in ("text_", "vision_", "")
    )
    x = RANDOM.normal(size=(3, 8)).astype("f")

    def agrees(session, weight, **feed):
        return np.allclose(session.run(None, feed)[0], x @ WEIGHTS[weight], atol=1e-5)

    assert agrees(text, "text_weight", words=x)
    (shifted,) = text.run(None, {"words": x, "shift": np.ones(8, "f")})
    assert np.allclose(shifted, (x + 1) @ WEIGHTS["text_weight"], atol=1e-5)
    assert agrees(vision, "outer_weight", pixels=x, flag=np.array(True))
    assert agrees(vision, "inner_weight", pixels=x, flag=np.array(False))
    assert agrees(whole, "text_weight", words=x, pixels=x, flag=np.array(True))
    stored = [path.read_bytes() for path in tmp_path.iterdir()]
    assert len(stored) == 4
    for weight in WEIGHTS.values():
        assert sum(content.count(weight.tobytes()) for content in stored) == 1


def test_an_image_embedding_that_reads_the_text_is_no_tower(tmp_path):
    save(tmp_path, seen="moved")

    assert towers_of(tmp_path, WHOLE) == ()


def test_a_tower_keeps_out_the_releases_that_would_be_wrong(tmp_path):
    text = """(float[b,t,8] x, float[b,1,t,t] bias) => (float[b,t,8] text_embeds, float[] y) {
        text_embeds = com.microsoft.MultiHeadAttention <num_heads = 2> (x, x, x, "", "", bias)
        y = Relu(x)
    }"""
    bar_wrong_releases(model := ir.from_proto(parse(text)))
    ir.save(model, tmp_path / WHOLE.file)
    cut_towers(tmp_path / WHOLE.file, [Graph("text_model.onnx", "model", (), ("text_embeds",))])
    kinds = [node.op_type for node in onnx.load(tmp_path / "text_model.onnx").graph.node]
    assert kinds == ["MultiHeadAttention", "NeedsOnnxruntime_1_22"]
