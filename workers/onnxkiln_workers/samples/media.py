"""Images and audio: tell them from other files, check them, and decode them.

The libraries are imported late: `submit` has none, and most requests have no such samples.
"""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.contract.samples import SampleKind, SampleLimits
from onnxkiln_workers.samples.refusals import check_count, invalid, shown
from onnxkiln_workers.samples.value import NamedFile, Samples

if TYPE_CHECKING:
    import numpy as np
    from PIL.Image import Image
    from soundfile import SoundFile

# Not all that Pillow knows: it runs Ghostscript for some.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_READABLE = {"images": "JPEG, PNG, WebP, BMP, GIF or TIFF", "audio": "WAV, FLAC, Ogg or MP3"}
# With those that cannot be read, which are refused by name instead of left out unnoticed.
_SUFFIXES: dict[SampleKind, list[str]] = {
    "images": "jpg jpeg jfif png apng webp bmp gif tif tiff ppm pgm heic heif avif jxl svg".split(),
    "audio": "wav flac ogg oga opus mp3 aif aiff au caf m4a aac wma amr webm mp4".split(),
}
_BLOCK_FRAMES = 1 << 14
# Beyond these, a header is damaged, and resampling from it would take all memory.
_RATES = range(1000, 768_001)


def media_kind(name: str, data: bytes) -> SampleKind | None:
    import filetype

    # Text has no NUL, and "BMW ..." would pass for a bitmap.
    by_content = filetype.guess_extension(data) if b"\0" in data else None
    suffixes = by_content, PurePosixPath(name).suffix.lower().removeprefix(".")
    return next((kind for s in suffixes for kind in _SUFFIXES if s in _SUFFIXES[kind]), None)


def checked_media(files: Sequence[NamedFile], limits: SampleLimits) -> Samples:
    """Each is decoded here, so that a damaged one is refused before the job's work begins."""
    examples = {media_kind(*file): file[0] for file in reversed(files)}
    if len(examples) > 1:
        raise invalid(
            f"There are both images ({shown(examples['images'])}) and audio "
            f"({shown(examples['audio'])}). Keep the kind that the model takes."
        )
    check_count(len(files), limits)
    for file in files:
        (_check_image if "images" in examples else _check_clip)(file, limits)
    return Samples("images" if "images" in examples else "audio", files=tuple(files))


def decode_image(file: NamedFile) -> Image:
    """In RGB, as a viewer shows it: upright, and with white behind what is transparent."""
    import numpy as np
    from PIL import Image, ImageOps

    with _image(file) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255.
            levels = np.nan_to_num(np.asarray(image, np.float32))
            full = 1 if image.mode == "F" else 65535
            levels = levels.clip(0) / max(full, float(levels.max()))
            image = Image.fromarray((255 * levels).round().astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")


def decode_clip(file: NamedFile, rate: int, seconds: float) -> np.ndarray:
    """Its first `seconds`, in one channel of float32 at `rate`."""
    import soxr

    with _clip(file) as clip:
        frames = clip.read(int(seconds * clip.samplerate), dtype="float32", always_2d=True)
        mono = frames.mean(axis=1)
        return mono if clip.samplerate == rate else soxr.resample(mono, clip.samplerate, rate)


def is_longer(file: NamedFile, seconds: float) -> bool:
    with _clip(file) as clip:
        frames = int(seconds * clip.samplerate)
        return len(clip.read(frames + 1, dtype="float32")) > frames


def _check_image(file: NamedFile, limits: SampleLimits) -> None:
    with _image(file) as image:
        if image.width * image.height > limits.pixels:
            raise invalid(
                f"{shown(file[0])} has {image.width:,} x {image.height:,} pixels, and "
                f"ONNXKILN_MAX_SAMPLE_PIXELS allows {limits.pixels:,}. Scale it down."
            )
        image.draft(None, (1, 1))  # A JPEG is then read whole, but decoded at an eighth.
        image.load()


def _check_clip(file: NamedFile, limits: SampleLimits) -> None:
    import numpy as np

    with _clip(file) as clip:
        frames = 0
        # A header may state no length, or a wrong one.
        while len(block := clip.read(_BLOCK_FRAMES, dtype="float32")):
            frames += len(block)
            if frames > limits.seconds * clip.samplerate:
                raise invalid(
                    f"{shown(file[0])} is longer than the {limits.seconds:g} seconds that "
                    "ONNXKILN_MAX_SAMPLE_SECONDS allows. Cut it into shorter clips."
                )
            if not np.isfinite(block).all():
                raise invalid(f"{shown(file[0])} holds values that are not finite. Remove it.")
        if not frames:
            raise invalid(f"{shown(file[0])} holds no sound. Remove it.")


@contextmanager
def _image(file: NamedFile) -> Iterator[Image]:
    from PIL import Image

    with _decoding(file, "images"), warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # The limit is ours.
        try:
            image = Image.open(io.BytesIO(file[1]), formats=_IMAGE_FORMATS)
        except Image.DecompressionBombError:
            raise invalid(f"{shown(file[0])} has too many pixels. Scale it down.") from None
        with image:
            yield image


@contextmanager
def _clip(file: NamedFile) -> Iterator[SoundFile]:
    import soundfile

    with _decoding(file, "audio"), soundfile.SoundFile(io.BytesIO(file[1])) as clip:
        if clip.samplerate not in _RATES:
            raise invalid(f"{shown(file[0])} states a rate of {clip.samplerate} Hz. Save it again.")
        yield clip


@contextmanager
def _decoding(file: NamedFile, kind: SampleKind) -> Iterator[None]:
    try:
        yield
    except (KilnError, MemoryError):
        raise
    except Exception:  # Each decoder has errors of its own.
        raise invalid(
            f"{shown(file[0] or 'upload')} is damaged, or is not {_READABLE[kind]}. "
            "Convert it to one of these, or remove it."
        ) from None
