import numpy as np
import pytest
import torch
import transformers
from optimum.onnxruntime import ORTModelForCTC, ORTModelForFeatureExtraction

from tests.checkpoints import optimized
from tests.workers.exporters.optimum.tiny import STACK, TEXT, VISION, assert_close, run, saved
from tests.zoo import build_preprocessor

WAVE = STACK | {
    "conv_dim": [8] * 7,
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
    "feat_extract_norm": "layer",
    "tdnn_dim": [8] * 5,
}
CLIPS = [np.random.default_rng(0).normal(size=size).astype("f") for size in (24000, 9000, 16000)]


@pytest.mark.parametrize("head", ["CTC", "SequenceClassification", "XVector"])
def test_the_processors_mask_for_clips_is_an_optional_input(head, tmp_path):
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    model = saved(tmp_path / "source", f"Wav2Vec2For{head}", WAVE, extractor)
    folder, report = optimized(tmp_path / "source", tmp_path)

    batch = extractor(CLIPS, sampling_rate=16000, padding=True, return_tensors="pt")
    values = batch["input_values"]
    assert_close(run(folder, **batch)["logits"], model(**batch).logits)
    assert_close(run(folder, input_values=values)["logits"], model(values).logits)
    assert "clips of different lengths" in {case.name for case in report.parity.cases}
    assert any("attention_mask is optional" in note for note in report.notes)
    if head == "CTC":
        assert "get_overridable_initializers" in report.usage
        assert_close(ORTModelForCTC.from_pretrained(folder)(values).logits, model(values).logits)


def test_a_model_whose_processor_gives_no_mask_gains_none(tmp_path):
    saved(tmp_path / "source", "Wav2Vec2ForCTC", WAVE, transformers.Wav2Vec2FeatureExtractor())
    _, report = optimized(tmp_path / "source", tmp_path)
    assert not any("attention_mask" in note for note in report.notes)


def test_a_detector_takes_the_mask_of_its_padded_images(tmp_path):
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1])
    settings = {"use_timm_backbone": False, "backbone": None, "use_pretrained_backbone": False}
    settings |= {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 4}
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 48, "longest_edge": 96})
    settings["backbone_config"] = backbone
    model = saved(tmp_path / "source", "DetrForObjectDetection", settings, processor)
    folder, _ = optimized(tmp_path / "source", tmp_path)

    random = np.random.default_rng(0)
    images = [random.integers(256, size=size, dtype="u1") for size in ((40, 70, 3), (60, 40, 3))]
    batch = processor(images=images, return_tensors="pt")
    got, want = run(folder, **batch), model(**batch)
    assert list(got)[:2] == ["logits", "pred_boxes"]
    for name in want:
        assert_close(got[name], want[name])


def test_token_types_are_taken_where_optimum_expects_none(tmp_path):
    tokenizer, settings = build_preprocessor("bert"), TEXT | {"type_vocab_size": 2}
    model = saved(tmp_path / "source", "RobertaForSequenceClassification", settings, tokenizer)
    folder, _ = optimized(tmp_path / "source", tmp_path)

    pair = tokenizer("Is it lit?", "It is.", return_tensors="pt")
    assert_close(run(folder, **pair)["logits"], model(**pair).logits)
    del pair["token_type_ids"]
    assert_close(run(folder, **pair)["logits"], model(**pair).logits)


def test_a_decoder_used_for_embeddings_needs_no_positions(tmp_path):
    tokenizer = build_preprocessor("llama")
    model = saved(tmp_path / "source", "LlamaModel", TEXT, tokenizer)
    folder, _ = optimized(tmp_path / "source", tmp_path)

    batch = tokenizer(["Clay dries.", "Glaze runs."], return_tensors="pt", padding=True)
    real = batch["attention_mask"] == 1
    got = ORTModelForFeatureExtraction.from_pretrained(folder)(**batch).last_hidden_state
    assert_close(got[real], model(**batch).last_hidden_state[real])
    batch["position_ids"] = 3 * batch["attention_mask"].cumsum(1)
    got = run(folder, **batch)["last_hidden_state"]
    assert_close(got[real], model(**batch).last_hidden_state[real])


def test_a_projection_follows_the_outputs_of_the_body(tmp_path):
    model = saved(tmp_path / "source", "CLIPVisionModelWithProjection", VISION)
    folder, report = optimized(tmp_path / "source", tmp_path)

    pixels = torch.randn(3, 3, 32, 32)
    got = run(folder, pixel_values=pixels)
    assert list(got) == ["last_hidden_state", "pooler_output", "image_embeds"]
    assert_close(got["image_embeds"], model(pixels).image_embeds)
    assert_close(got["pooler_output"], model.vision_model(pixels).pooler_output)
    assert "image_embeds" in report.usage


@pytest.mark.parametrize("is_trained", [True, False])
def test_a_pooler_is_an_output_unless_it_would_be_random(is_trained, tmp_path):
    model = saved(tmp_path / "source", "BertModel", TEXT)
    if not is_trained:
        model.pooler = None
        model.save_pretrained(tmp_path / "source")
    folder, _ = optimized(tmp_path / "source", tmp_path)

    ids = torch.arange(5, 15)[None]
    got = run(folder, input_ids=ids, attention_mask=ids * 0 + 1, token_type_ids=ids * 0)
    assert list(got) == list(model(ids))
    for name, want in model(ids).items():
        assert_close(got[name], want)
