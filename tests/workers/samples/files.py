"""Small files of samples, made in memory."""

import io
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest
import soundfile
from PIL import Image

from onnxkiln_workers.contract.errors import KilnError


@contextmanager
def refusal(cause):
    with pytest.raises(KilnError, match=cause) as caught:
        yield
    assert caught.value.code == "invalid_samples"


def zipped(files, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return buffer.getvalue()


def grain(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def image_file(pixels, format="PNG", **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, format, **options)
    return buffer.getvalue()


def tone(rate=16_000, seconds=0.5, pitch=440):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(int(rate * seconds)) / rate)


def audio_file(sound, rate=16_000, format="WAV", **options):
    buffer = io.BytesIO()
    soundfile.write(buffer, sound, rate, format=format, **options)
    return buffer.getvalue()
