"""Sample files as a model's inputs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from onnxkiln_workers.exporters.inputs.media import (
    MAX_CLIP_SECONDS,
    prepared_audio,
    prepared_images,
)
from onnxkiln_workers.exporters.optimum.torch_model import TorchModel
from tests.workers.samples.files import audio_file, grain, image_file, refusal, tone
from tests.zoo import ZOO, build_model, build_preprocessor

PICTURES = (grain(40, 60, 3), grain(3, 50, 3), grain(1, 1, 3), grain(70, 30))
IMAGES = [("a.png", image_file(picture)) for picture in PICTURES]
CLIPS = [
    ("a.wav", audio_file(np.stack([tone(44_100, 0.9)] * 2, axis=1), 44_100)),
    ("b.wav", audio_file(tone(seconds=0.001, pitch=900))),
]


def subject_of(name, **overrides):
    model = build_model(name, **overrides)
    return TorchModel(model, ZOO[name].task, processor=build_preprocessor(name))


def tensors(inputs):
    return {name: torch.from_numpy(value) for name, value in inputs.items()}


@pytest.mark.parametrize("name", ["vit", "resnet"])
def test_images_are_what_the_models_own_processor_makes_of_them(name):
    source = subject_of(name)
    pixels = prepared_images(source, IMAGES)["pixel_values"]
    for row, picture in zip(pixels, PICTURES, strict=True):
        if picture.shape[0] > 3:  # Of a lower one, the processor alone misjudges the layout.
            own = source.processor(Image.fromarray(picture).convert("RGB"), return_tensors="np")
            np.testing.assert_array_equal(row, own["pixel_values"][0])


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "processor",
    [
        lambda channels: None,
        lambda channels: transformers.ViTImageProcessor(do_resize=False),
        lambda channels: transformers.ViTImageProcessor(
            do_resize=False, image_mean=[0.5] * channels, image_std=[0.5] * channels
        ),
    ],
    ids=["none", "for colour", "for its channels"],
)
def test_images_of_any_size_fit_a_model_whose_processor_does_not_resize(processor, channels):
    source = replace(subject_of("vit", num_channels=channels), processor=processor(channels))
    logits = source.model(**tensors(prepared_images(source, IMAGES))).logits
    assert logits.isfinite().all() and len(logits.unique(dim=0)) == len(IMAGES)


def test_a_model_of_other_channels_is_told_so():
    with refusal("4 channels"):
        prepared_images(subject_of("vit", num_channels=4), IMAGES)


@pytest.mark.parametrize("has_processor", [True, False])
@pytest.mark.parametrize("name", ["wav2vec2", "whisper"])
def test_clips_of_any_rate_and_length_reach_the_model(name, has_processor):
    source = subject_of(name)
    source = source if has_processor else replace(source, processor=None)
    encoder = source.model.get_encoder() if name == "whisper" else source.model
    outputs = encoder(**tensors(prepared_audio(source, CLIPS, ())))[0]
    assert outputs.isfinite().all() and len(outputs.unique(dim=0)) == 2
    swapped = encoder(**tensors(prepared_audio(source, CLIPS[::-1], ())))[0]
    torch.testing.assert_close(swapped.flip(0), outputs)


def test_the_mask_covers_each_clip_and_a_long_one_is_cut():
    clips = [CLIPS[0], ("c.wav", audio_file(tone(8000, MAX_CLIP_SECONDS + 1), 8000))]
    mask = prepared_audio(subject_of("wav2vec2"), clips, ["attention_mask"])["attention_mask"]
    assert mask.sum(axis=1).tolist() == [14_400, MAX_CLIP_SECONDS * 16_000]


def test_a_processor_that_keeps_proportions_still_gives_one_batch():
    processor = transformers.DPTImageProcessor(
        size={"height": 32, "width": 32}, keep_aspect_ratio=True
    )
    source = TorchModel(build_model("vit"), "depth-estimation", processor=processor)
    assert prepared_images(source, IMAGES)["pixel_values"].shape == (len(IMAGES), 3, 32, 32)
