"""CLIP and SigLIP through the whole job."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers as tf
from optimum.onnxruntime import ORTModelForZeroShotImageClassification

from onnxkiln_workers.contract.report import CheckFailed
from onnxkiln_workers.contract.request import OptimizeRequest, Workload
from onnxkiln_workers.exporters.bundle.accuracy import Reading, Trial
from onnxkiln_workers.exporters.bundle.cases import Case
from onnxkiln_workers.exporters.checkpoint.hub import open_repository
from onnxkiln_workers.exporters.checkpoint.transformers5 import environment
from onnxkiln_workers.exporters.inputs.cases import Sampler
from onnxkiln_workers.exporters.inputs.trials import plan_accuracy, prepare_accuracy
from onnxkiln_workers.exporters.inputs.workloads import load_of, plan_workloads
from onnxkiln_workers.exporters.onnx_source.selection import select_graphs
from onnxkiln_workers.exporters.optimum.torch_model import TorchModel
from onnxkiln_workers.pipeline.package import towers
from onnxkiln_workers.pipeline.quantize.metrics import Judge, answers
from tests.checkpoints import optimized
from tests.zoo import build_preprocessor
from tests.zoo.table import PAD, STACK, TOKENS, VIT

LONGEST = 48
TEXT = TOKENS | STACK | {"max_position_embeddings": LONGEST}
FILES = {"model.onnx", "text_model.onnx", "vision_model.onnx", "model.onnx_data"}
TEXTS = ["a bowl", "The kiln was lit at dawn.", "clay dries slowly"]


def source_of(name):
    torch.manual_seed(0)
    tokenizer = build_preprocessor("bert")
    if name == "clip":
        model = tf.CLIPModel(tf.CLIPConfig(TEXT, VIT, projection_dim=32))
        processor, given = tf.CLIPImageProcessor(size=32, crop_size=32), ["attention_mask"]
    else:
        model = tf.SiglipModel(tf.SiglipConfig(TEXT, VIT))
        processor, given = tf.SiglipImageProcessor(size={"height": 32, "width": 32}), []
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", *given]
    return TorchModel(model.eval(), "feature-extraction", tokenizer, processor)


def saved(name, folder):
    source = source_of(name)
    for part in (source.model, *source.preprocessors):
        part.save_pretrained(folder)
    return source


def embedded(path, feed):
    (embeddings,) = onnxruntime.InferenceSession(path).run(None, feed)
    return embeddings


def unit(features):
    return features / np.linalg.norm(features, axis=-1, keepdims=True)


@pytest.fixture(scope="module", params=["clip", "siglip"])
def job(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    source = saved(request.param, folder / "model")
    return source, *optimized(folder / "model", folder, exporter="optimum")


@torch.no_grad()
def test_each_tower_gives_pytorchs_features_at_unit_length(job):
    source, folder, _ = job
    tokens = source.tokenizer(TEXTS, padding="max_length", max_length=LONGEST, return_tensors="pt")
    pixels = torch.randn(2, 3, 32, 32)

    texts = embedded(folder / "text_model.onnx", {n: v.numpy() for n, v in tokens.items()})
    images = embedded(folder / "vision_model.onnx", {"pixel_values": pixels.numpy()})

    assert np.allclose(texts, unit(source.model.get_text_features(**tokens).numpy()), atol=1e-5)
    assert np.allclose(images, unit(source.model.get_image_features(pixels).numpy()), atol=1e-5)
    whole = ORTModelForZeroShotImageClassification.from_pretrained(folder)
    scores = whole(**tokens, pixel_values=pixels).logits_per_image
    assert np.allclose(scores, source.model(**tokens, pixel_values=pixels)[0], atol=1e-4)


def test_the_report_lists_and_checks_the_towers(job):
    source, folder, report = job

    sizes = {file.path: file.size_bytes for file in report.files}
    assert {name: sizes[name] for name in FILES} == {n: (folder / n).stat().st_size for n in FILES}
    assert sum(sizes[name] for name in FILES) < 1.2 * 4 * source.parameters
    for name in FILES - {"model.onnx_data"}:
        onnx.checker.check_model(folder / name)
        assert any(case.name.startswith(name) for case in report.parity.cases)
    snippet = {case.output for case in report.parity.cases if "snippet" in case.name}
    assert {"text_embeds", "image_embeds"} <= snippet
    assert ('padding="max_length"' in report.usage) == (source.config.model_type == "siglip")
    assert not [note for note in report.notes if "generated" in note or "left out" in note]


def test_given_back_the_folder_is_its_whole_graph(job):
    request = OptimizeRequest(model_id=str(job[1]))

    selection = select_graphs(open_repository(request, lambda _: None), request)

    assert selection.graphs == {"model.onnx": "model.onnx"}


def test_a_tower_that_differs_fails_the_job(tmp_path, monkeypatch):
    saved("clip", tmp_path / "model")
    keep_only = towers.keep_only

    def doubled(graph, name):
        keep_only(graph, name)
        if name == "image_embeds":
            graph.outputs[0].producer().op_type = "Mul"  # in place of the division by its length

    monkeypatch.setattr(towers, "keep_only", doubled)
    with pytest.raises(CheckFailed, match=r"vision_model\.onnx") as caught:
        optimized(tmp_path / "model", tmp_path, exporter="optimum", passes={"only": []})

    assert not caught.value.report.parity.passed
    assert not (tmp_path / "artifact").exists()


@pytest.mark.parametrize(("name", "is_full"), [("clip", False), ("siglip", True)])
def test_texts_are_padded_as_the_model_wants(name, is_full):
    source = source_of(name)
    names = {*source.tokenizer.model_input_names, "pixel_values"}
    sampler = Sampler(source, names)
    asked = [Workload(name="texts", lengths=[9, 4]), Workload(name="images", batch_size=5)]
    request = OptimizeRequest(model_id="a/b", samples=TEXTS)

    texts, images = (load_of(sampler, w).cases[0].inputs for w in plan_workloads(source, asked))
    batch = prepare_accuracy(plan_accuracy(request, source, None), sampler).ways[0][0].case.inputs

    assert texts.keys() == images.keys() == batch.keys() == names
    assert texts["input_ids"].shape == (2, LONGEST if is_full else 9)
    assert (texts["input_ids"] != PAD).sum(1).tolist() == [9, 4]
    assert [len(each["pixel_values"]) for each in (texts, images, batch)] == [1, 5, 3]
    assert (batch["input_ids"].shape[1] == LONGEST) == is_full
    assert {*source.tokenizer.batch_decode(batch["input_ids"], skip_special_tokens=True)} == {
        *TEXTS
    }


def test_a_right_text_does_not_hide_a_wrong_image():
    reading, right = Reading("vectors", "embeddings"), np.eye(2, dtype="f")
    ours, theirs = (
        answers(reading, Trial(Case("")), [{"text_embeds": right, "image_embeds": images}])
        for images in (right[::-1], right)
    )

    assert Judge(reading).scores(ours, theirs, False)["min_cosine"].min() == 0


SIGLIP2_FEATURES = """
import sys, numpy as np, torch, transformers as tf
from benchmarks.coverage.tiny import save_tiny
from pathlib import Path

folder = Path(sys.argv[1])
save_tiny("siglip2", folder / "model", "feature-extraction")
model = tf.AutoModel.from_pretrained(folder / "model")
images = [np.random.default_rng(0).integers(256, size=(n, 90, 3), dtype="u1") for n in (40, 200)]
pixels = tf.Siglip2ImageProcessorPil()(images=images, return_tensors="pt")
ids = torch.randint(3, 99, (3, model.config.text_config.max_position_embeddings))
with torch.no_grad():
    texts, images = model.get_text_features(ids), model.get_image_features(**pixels)
np.savez(folder / "features", ids=ids, texts=texts[1], images=images[1], **pixels)
"""


@pytest.mark.wide
def test_a_traced_model_has_towers_too(tmp_path):
    command = [sys.executable, "-c", SIGLIP2_FEATURES, tmp_path]
    subprocess.run(command, env=environment.variables(), check=True)
    given = dict(np.load(tmp_path / "features.npz"))

    folder, report = optimized(tmp_path / "model", tmp_path)

    assert report.source.exporter == "traced"
    layout = {n: given[n].astype(np.int64) for n in ("pixel_attention_mask", "spatial_shapes")}
    for side, file, feed in (
        ("texts", "text_model.onnx", {"input_ids": given["ids"]}),
        ("images", "vision_model.onnx", {"pixel_values": given["pixel_values"], **layout}),
    ):
        assert np.allclose(embedded(folder / file, feed), unit(given[side]), atol=1e-5)


@pytest.mark.wide
def test_towers_are_tried_in_openvino_too(tmp_path):
    saved("clip", tmp_path / "clip")
    _, report = optimized(tmp_path / "clip", tmp_path, target="onnx")
    assert (report.target.checks[-1].passed, report.dropped_passes) == (True, [])
    there = {case.name.split(",")[0] for case in report.parity.cases if "OpenVINO" in case.name}
    assert there >= {"text_model.onnx", "vision_model.onnx"}
