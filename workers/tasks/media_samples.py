"""Generated images and sounds, prepared by the model's own processor where it has one."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from workers.tasks.agreement import Tensors
from workers.tasks.masks import mask_of
from workers.tasks.subject import Subject

DEFAULT_IMAGE_SIZE = 224
DEFAULT_SAMPLING_RATE = 16_000


def image_inputs(subject: Subject, batch: int, size: tuple[int, int] | None = None) -> Tensors:
    """At `size`, or else at the size that the processor or the config gives."""
    config = getattr(subject.config, "vision_config", subject.config)
    channels = getattr(config, "num_channels", 3)
    processor = _unwrapped(subject.processor, "image_processor")
    side = getattr(config, "image_size", None) or DEFAULT_IMAGE_SIZE
    height, width = size or (side[-2:] if isinstance(side, list | tuple) else (side, side))
    pictures = [_picture(row, height, width, channels) for row in range(batch)]
    if processor is not None and size is None and channels == 3:
        images = [(255 * picture).astype(np.uint8) for picture in pictures]
        pixels = processor(images=images, return_tensors="pt")["pixel_values"].numpy()
    else:
        pixels = 4 * np.stack(pictures).transpose(0, 3, 1, 2) - 2
    return {"pixel_values": np.ascontiguousarray(pixels, np.float32)}


def audio_inputs(subject: Subject, seconds: Sequence[float], names: Collection[str]) -> Tensors:
    """A clip of each duration, padded on the right; `names` are the graph's inputs."""
    main, config = subject.model.main_input_name, subject.config
    extractor = _unwrapped(subject.processor, "feature_extractor")
    rate = getattr(extractor, "sampling_rate", DEFAULT_SAMPLING_RATE)
    clips = [_sound(row, int(duration * rate), rate) for row, duration in enumerate(seconds)]
    mask = mask_of([len(clip) for clip in clips])
    if extractor is not None:
        prepared = extractor(
            clips,
            sampling_rate=rate,
            padding="max_length" if has_fixed_window(extractor) else True,
            return_attention_mask=True,
            return_tensors="np",
        )
        values, mask = prepared[main], prepared["attention_mask"]
    elif main == "input_values":
        values = np.zeros(mask.shape)
        values[mask == 1] = 5 * np.concatenate(clips)
    else:
        # The encoder halves its input, and takes that one length only.
        shape = (len(clips), config.num_mel_bins, 2 * config.max_source_positions)
        values, mask = np.random.default_rng(0).normal(0, 0.5, shape), np.ones(shape[::2])
    inputs = {main: np.asarray(values, np.float32)}
    if "attention_mask" in names:
        inputs["attention_mask"] = np.asarray(mask, np.int64)
    return inputs


def has_fixed_window(processor: Any) -> bool:
    """Whether the model takes clips of one length only, to which shorter ones are padded."""
    return hasattr(_unwrapped(processor, "feature_extractor"), "n_samples")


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
