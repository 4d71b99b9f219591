"""Tasks, requests and samples off the main road, each through the whole job."""

import pytest
import torch
import transformers as tf

from tests.checkpoints import optimized
from tests.workers.pipeline.quantize.test_precisions import TEXTS, assert_all_lowered, lowered
from tests.zoo import build_preprocessor
from tests.zoo.table import EOS, GROUPED, STACK, TEXT, TOKENS, VIT

pytestmark = pytest.mark.wide

PAIRS = [[text, "Which bowl?"] for text in TEXTS[:3]]


@pytest.mark.parametrize(
    ("name", "task", "settings"),
    [
        ("gpt2", None, {"samples": ["a"]}),
        ("llama", None, {"samples": PAIRS, "logits": "last", "passes": {"only": []}}),
        ("bart", "feature-extraction", {"samples": ["a", "kiln " * 1000]}),
        ("bart", "text-classification", {"samples": PAIRS}),
        ("hubert", "audio-classification", {}),
    ],
    ids=["one token", "pairs, no passes", "a very long text", "BART's labels", "audio labels"],
)
def test_unusual_requests_are_judged(name, task, settings, tmp_path):
    _, report = lowered(name, tmp_path, "int8", task, **settings)

    assert_all_lowered(report, "int8")
    assert "samples" not in settings or report.accuracy.samples == len(settings["samples"])


def trocr():
    decoder = tf.TrOCRConfig(
        **TOKENS, d_model=64, decoder_layers=2, decoder_attention_heads=4, decoder_ffn_dim=96
    )
    config = tf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        tf.ViTConfig(**VIT), decoder, decoder_start_token_id=EOS, pad_token_id=1
    )
    return tf.VisionEncoderDecoderModel(config)


def clip():
    return tf.CLIPModel(tf.CLIPConfig(TOKENS | TEXT, VIT, projection_dim=32))


def spectrogram_transformer():
    return tf.ASTForAudioClassification(tf.ASTConfig(**STACK, num_mel_bins=32, max_length=64))


def segformer():
    sizes = {"hidden_sizes": [16, 32], "depths": [1, 1], "num_attention_heads": [1, 2]}
    config = tf.SegformerConfig(**sizes, num_encoder_blocks=2, decoder_hidden_size=32, num_labels=4)
    return tf.SegformerForSemanticSegmentation(config)


MODELS = {
    "image-to-text": (trocr, ["bart", "vit"], "top_token_agreement"),
    "zero-shot-image-classification": (
        clip,
        ["bart", tf.CLIPImageProcessor(size=32, crop_size=32)],
        "mean_cosine",
    ),
    "audio-classification": (
        spectrogram_transformer,
        [tf.ASTFeatureExtractor(num_mel_bins=32, max_length=64)],
        "label_agreement",
    ),
    "object-detection": (
        lambda: tf.YolosForObjectDetection(tf.YolosConfig(**VIT | {"image_size": [32, 32]})),
        ["vit"],
        "mean_cosine",
    ),
    "semantic-segmentation": (segformer, ["vit"], "label_agreement"),
    "text-generation": (
        lambda: tf.AutoModelForCausalLM.from_config(
            tf.AutoConfig.for_model(
                "qwen3_moe",
                **TOKENS,
                **GROUPED,
                num_experts=4,
                num_experts_per_tok=2,
                moe_intermediate_size=32,
            )
        ),
        ["llama"],
        "top_token_agreement",
    ),
}


@pytest.mark.parametrize("task", MODELS)
def test_models_outside_the_zoo_are_judged(task, tmp_path):
    build, preprocessors, main = MODELS[task]
    torch.manual_seed(0)
    for part in (build(), *preprocessors):
        part = build_preprocessor(part) if isinstance(part, str) else part
        part.save_pretrained(tmp_path / "model")
    # Random weights leave near ties, so only the smooth metric is held to its default.
    bounds = {main: 0} if main != "mean_cosine" else None
    if main == "top_token_agreement":
        bounds["text_agreement"] = 0

    _, report = optimized(
        tmp_path / "model", tmp_path, task=task, precision="int8", accuracy=bounds
    )

    assert_all_lowered(report, "int8")
    assert report.accuracy.metrics[0].metric == main
