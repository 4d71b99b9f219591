"""Images and sounds, generated or from files, prepared by the model's processor if it has one."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from PIL import ImageOps

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.exporters.bundle.agreement import Tensors
from onnxkiln_workers.exporters.bundle.masks import mask_of
from onnxkiln_workers.exporters.inputs.emitted import emitted_inputs
from onnxkiln_workers.exporters.inputs.signature import mel_bins, part_config
from onnxkiln_workers.exporters.inputs.source_model import SourceModel
from onnxkiln_workers.samples.media import decode_clip, decode_image
from onnxkiln_workers.samples.value import NamedFile

DEFAULT_IMAGE_SIZE = 224
DEFAULT_SAMPLING_RATE = 16_000
RAGGED = ((96, 160), (128, 64))  # heights and widths
# Attention's memory grows with the square of a clip's length, and speech models learn from less.
MAX_CLIP_SECONDS = 30
# Below some 25 ms, the first convolutions leave no frame.
MIN_CLIP_SECONDS = 0.25
_PATCH_LAYOUT = ("pixel_attention_mask", "spatial_shapes")


def image_inputs(source: SourceModel, batch: int, size: tuple[int, int] | None = None) -> Tensors:
    """At `size`, or else at the size that the processor or the config gives."""
    if source.accepts("spatial_shapes") and source.processor is None:
        return _as_patches(source, batch)
    channels, height, width = _image_shape(source)
    pictures = [_picture(row, *size or (height, width), channels) for row in range(batch)]
    processor = _unwrapped(source.processor, "image_processor")
    if processor is not None and size is None and channels == 3:
        return _processed(
            source, processor, [(255 * picture).astype(np.uint8) for picture in pictures]
        )
    return _normalised(pictures)


def ragged_images(source: SourceModel) -> Tensors:
    """A wide and a tall image as the processor pads them, with its mask.

    They are not resized, since a detector's 800 pixels cost gigabytes and show no more.
    """
    pictures = [(255 * _picture(n, *size, 3)).astype(np.uint8) for n, size in enumerate(RAGGED)]
    prepared = _unwrapped(source.processor, "image_processor")(
        images=pictures, do_resize=False, input_data_format="channels_last", return_tensors="pt"
    )
    return {name: value.numpy() for name, value in prepared.items() if source.accepts(name)}


def uneven_images(source: SourceModel) -> Tensors:
    """A wide and a tall image, for a processor that gives each a grid of patches of its own."""
    pictures = [(255 * _picture(n, *size, 3)).astype(np.uint8) for n, size in enumerate(RAGGED)]
    return _processed(source, _unwrapped(source.processor, "image_processor"), pictures)


def at_image_size(inputs: Tensors, size: tuple[int, int]) -> Tensors:
    """The same inputs, with their pixels stretched to that height and width."""
    resized = dict(inputs)
    for name in inputs.keys() & {"pixel_values", "pixel_mask"}:
        for axis, side in zip((-2, -1), size, strict=True):
            picks = np.arange(side) * inputs[name].shape[axis] // side
            resized[name] = resized[name].take(picks, axis)
    return resized


def prepared_images(source: SourceModel, files: Sequence[NamedFile]) -> Tensors:
    """A batch of sample files."""
    channels, height, width = _image_shape(source)
    if channels not in (1, 3):
        raise KilnError(
            ErrorCode.INVALID_SAMPLES,
            f"The model takes images of {channels} channels, and sample files give 1 or 3, so its "
            "accuracy cannot be checked. Use fp32, without samples or accuracy bounds.",
        )
    images = [decode_image(file).convert("L" if channels == 1 else "RGB") for file in files]
    processor = _unwrapped(source.processor, "image_processor")
    is_one_size = processor is not None and _gives_one_size(processor)
    if not (is_one_size or source.accepts("spatial_shapes")):
        images = [ImageOps.fit(image, (width, height)) for image in images]
    pictures = [np.atleast_3d(np.array(image)) for image in images]
    if processor is None and source.accepts("spatial_shapes"):
        from transformers import Siglip2ImageProcessor

        config = _vision_config(source)
        processor = Siglip2ImageProcessor(
            patch_size=config.patch_size, max_num_patches=config.num_patches
        )
    if processor is None or (channels == 1 and np.size(getattr(processor, "image_mean", 0)) > 1):
        return _normalised([picture / 255 for picture in pictures])
    return _processed(source, processor, pictures)


def _vision_config(source: SourceModel) -> Any:
    return getattr(source.config, "vision_config", None) or part_config(source.config, "encoder")


def _image_shape(source: SourceModel) -> tuple[int, int, int]:
    config = _vision_config(source)
    side = getattr(config, "image_size", None) or DEFAULT_IMAGE_SIZE
    height, width = side[-2:] if isinstance(side, list | tuple) else (side, side)
    return getattr(config, "num_channels", 3), height, width


def _gives_one_size(processor: Any) -> bool:
    """Some keep an image's size or its proportions, and a batch needs one shape."""
    crops = getattr(processor, "do_center_crop", False)
    size = getattr(processor, "size", None) or {}
    square = "height" in size or hasattr(processor, "crop_pct")
    resizes = getattr(processor, "do_resize", False)
    return bool(crops or (resizes and square and not getattr(processor, "keep_aspect_ratio", 0)))


def _processed(source: SourceModel, processor: Any, pictures: Sequence[np.ndarray]) -> Tensors:
    # Left to guess, it takes an image that is 1 or 3 pixels high for one with its channels first.
    prepared = processor(images=pictures, input_data_format="channels_last", return_tensors="pt")
    layout = {
        name: prepared[name].numpy().astype(np.int64) for name in _PATCH_LAYOUT if name in prepared
    }
    pixels = np.ascontiguousarray(prepared["pixel_values"].numpy(), np.float32)
    return {"pixel_values": pixels} | {n: v for n, v in layout.items() if source.accepts(n)}


def _as_patches(source: SourceModel, batch: int) -> Tensors:
    """For a model that takes each image as a row of patches, in a grid of its own."""
    config = _vision_config(source)
    side = math.isqrt(config.num_patches)
    grids = np.array(
        [(max(1, side - row % 3), max(1, side - 2 * (row % 2))) for row in range(batch)]
    )
    mask = (np.arange(config.num_patches) < grids.prod(1, keepdims=True)).astype(np.int64)
    shape = (*mask.shape, config.num_channels * config.patch_size**2)
    pixels = np.random.default_rng(0).normal(size=shape) * mask[..., None]
    return {
        "pixel_values": pixels.astype(np.float32),
        **dict(zip(_PATCH_LAYOUT, (mask, grids), strict=True)),
    }


def _normalised(pictures: Sequence[np.ndarray]) -> Tensors:
    pixels = 4 * np.stack(pictures).transpose(0, 3, 1, 2) - 2
    return {"pixel_values": np.ascontiguousarray(pixels, np.float32)}


def audio_inputs(source: SourceModel, seconds: Sequence[float], names: Collection[str]) -> Tensors:
    """A clip of each duration, padded on the right; `names` are the graph's inputs."""
    extractor = _unwrapped(source.processor, "feature_extractor")
    if extractor is None and source.main_input != "input_values" and not _has_one_length(source):
        extractor = _usual_extractor(source)
    rate = _rate_of(extractor)
    clips = [_sound(row, int(duration * rate), rate) for row, duration in enumerate(seconds)]
    return _batch_of(source, clips, extractor, names)


def prepared_audio(
    source: SourceModel, files: Sequence[NamedFile], names: Collection[str]
) -> Tensors:
    """A batch of sample files, padded on the right; `names` are the graph's inputs."""
    extractor = _unwrapped(source.processor, "feature_extractor") or _usual_extractor(source)
    rate = _rate_of(extractor)
    clips = [decode_clip(file, rate, MAX_CLIP_SECONDS) for file in files]
    shortest = int(MIN_CLIP_SECONDS * rate)
    clips = [np.pad(clip, (0, max(0, shortest - len(clip)))) for clip in clips]
    return _batch_of(source, clips, extractor, names)


def heard_seconds(source: SourceModel) -> float:
    """How much of a sample clip reaches the model."""
    extractor = _unwrapped(source.processor, "feature_extractor") or _usual_extractor(source)
    return min(MAX_CLIP_SECONDS, getattr(extractor, "n_samples", math.inf) / _rate_of(extractor))


def _usual_extractor(source: SourceModel) -> Any:
    """For a model that was saved without one: its inputs must still depend on the clips."""
    from transformers import (
        FEATURE_EXTRACTOR_MAPPING,
        Wav2Vec2FeatureExtractor,
        WhisperFeatureExtractor,
    )

    if source.main_input == "input_values":
        return Wav2Vec2FeatureExtractor()
    if not _has_one_length(source):
        bins = mel_bins(source.config)
        return FEATURE_EXTRACTOR_MAPPING[type(source.config)](
            **({"feature_size": bins} if bins else {})
        )
    extractor = WhisperFeatureExtractor(feature_size=source.config.num_mel_bins)
    extractor.n_samples = 2 * source.config.max_source_positions * extractor.hop_length
    return extractor


def _has_one_length(source: SourceModel) -> bool:
    return all(hasattr(source.config, name) for name in ("num_mel_bins", "max_source_positions"))


def _batch_of(
    source: SourceModel, clips: Sequence[np.ndarray], extractor: Any, names: Collection[str]
) -> Tensors:
    main, config = source.main_input, source.config
    mask = mask_of([len(clip) for clip in clips])
    if extractor is not None:
        prepared = extractor(
            clips,
            sampling_rate=_rate_of(extractor),
            padding="max_length" if has_fixed_window(extractor) else True,
            return_attention_mask=True,
            return_tensors="pt",  # Some give no other kind.
        )
        values = prepared[main]
        # A spectrogram of one fixed size comes without a mask.
        mask = prepared.get("attention_mask", np.ones(values.shape[:2]))
    elif main == "input_values":
        values = np.zeros(mask.shape)
        values[mask == 1] = 5 * np.concatenate(clips)
    else:
        # The encoder halves its input, and takes that one length only.
        shape = (len(clips), config.num_mel_bins, 2 * config.max_source_positions)
        values, mask = np.random.default_rng(0).normal(0, 0.5, shape), np.ones(shape[::2])
    inputs = {main: np.asarray(values, np.float32)}
    if "attention_mask" in {*names, *emitted_inputs(source)}:
        inputs["attention_mask"] = np.asarray(mask, np.int64)
    return inputs


def has_fixed_window(processor: Any) -> bool:
    """Whether the model takes clips of one length only, to which shorter ones are padded."""
    return hasattr(_unwrapped(processor, "feature_extractor"), "n_samples")


def _rate_of(extractor: Any) -> int:
    return getattr(extractor, "sampling_rate", DEFAULT_SAMPLING_RATE)


def _unwrapped(processor: Any, attribute: str) -> Any:
    return getattr(processor, attribute, processor)


def _picture(seed: int, height: int, width: int, channels: int) -> np.ndarray:
    """Waves of colour with some grain, between 0 and 1, channels last."""
    random = np.random.default_rng(seed)
    y, x = np.mgrid[:height, :width, :1][:2] / max(height, width)
    across, down, phase = random.uniform(-20, 20, (3, channels))
    waves = np.sin(across * x + down * y + phase) * np.cos(9 * x * y + phase)
    return (0.5 + 0.4 * waves + random.normal(0, 0.05, waves.shape)).clip(0, 1)


def _sound(seed: int, samples: int, rate: int) -> np.ndarray:
    """A gliding, pulsing tone with harmonics over faint noise: roughly a voice's spectrum."""
    random = np.random.default_rng(seed)
    time = np.arange(samples) / rate
    pitch = random.uniform(100, 220) * (1 + 0.2 * np.sin(4 * time))
    phase = 2 * np.pi * pitch.cumsum() / rate
    voice = sum(np.sin(k * phase) * (1 + np.sin(k * time * 3)) / k for k in range(1, 12))
    pulses = np.sin(11 * time + seed) ** 2
    return (0.1 * voice * pulses + random.normal(0, 0.01, samples)).astype(np.float32)
