"""Folders, zips and uploads of images and audio."""

import zipfile

import numpy as np
import pytest
from PIL import ExifTags, Image

from onnxkiln_workers.samples import SampleLimits, read_samples, read_uploads
from onnxkiln_workers.samples.media import decode_clip, decode_image
from tests.workers.samples.files import audio_file, grain, image_file, refusal, tone, zipped

RGB, GREY = grain(20, 30, 3), grain(20, 30)
PNG, JPEG, WAV = image_file(RGB), image_file(grain(64, 64, 3), "JPEG"), audio_file(tone())
CLUTTER = (".DS_Store", "cat/Thumbs.db", "__MACOSX/cat/a.PNG", "cat/._a.PNG", ".git/b.png")


def test_a_folder_its_zip_and_its_upload_are_the_same_samples(tmp_path):
    files = {"dog/b.jpeg": JPEG, "cat/a.PNG": PNG, "labels.csv": b"text\na", "README": b"BM"}
    files |= dict.fromkeys(CLUTTER, b"\0\5\26\7")
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    (tmp_path / "cat/loop").symlink_to(tmp_path)
    from_windows = zipped({f"pets/{name}".replace("/", "\\"): data for name, data in files.items()})
    expected = read_samples(tmp_path)
    assert expected.files == (("cat/a.PNG", PNG), ("dog/b.jpeg", JPEG))
    assert expected.labels[0].values == ("cat", "dog")
    assert read_uploads([("pets.ZIP", from_windows)]) == expected
    assert read_uploads(list(files.items())) == expected


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF"])
def test_an_image_is_known_without_a_name(format):
    assert read_uploads([("", image_file(RGB, format))]).kind == "images"


@pytest.mark.parametrize("format", ["WAV", "FLAC", "OGG", "MP3", "AIFF"])
def test_a_clip_is_known_without_a_name(format):
    assert read_uploads([("", audio_file(tone(), format=format))]).kind == "audio"


def with_password(data):
    flags = data.index(b"PK\1\2") + 8
    return data[:flags] + b"\1" + data[flags + 1 :]


REFUSED = {
    "no files": {".DS_Store": b"", "Thumbs.db": b""},
    r"both images \('a.png'\) and audio \('b.wav'\)": {"a.png": PNG, "b.wav": WAV},
    "'b.jpg' is damaged": {"a.png": PNG, "b.jpg": JPEG[: len(JPEG) // 2]},
    "'b.png' is damaged": {"b.png": PNG[: len(PNG) // 2]},
    "'b.HEIC' is damaged, or is not JPEG": {"a.png": PNG, "b.HEIC": b"\0\0\0\x18ftypheic"},
    "'b.m4a' is damaged, or is not WAV": {"a.wav": WAV, "b.m4a": b"\0\0\0\x18ftypM4A "},
    "'a.wav' holds no sound": {"a.wav": audio_file([])},
    "not finite": {"a.wav": audio_file([0, np.nan], subtype="FLOAT")},
    "rate of 1 Hz": {"a.wav": audio_file([0.0, 0.5], 1)},
    "incomplete zip": {"a.zip": zipped({"a.png": PNG})[:-30]},
    "has a password": {"a.zip": with_password(zipped({"a.png": PNG}))},
    "unusual kind": {"a.zip": zipped({"a.png": PNG}, zipfile.ZIP_BZIP2)},
    "'b.zip' is an archive": {"a.zip": zipped({"b.zip": zipped({"a.png": PNG})})},
    "'b.zip' is a zip among other files": {"a.png": PNG, "b.zip": zipped({"c.png": PNG})},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_the_file_and_the_cause(cause):
    with refusal(cause):
        read_uploads(list(REFUSED[cause].items()))


def test_a_missing_path_and_a_broken_link_are_named(tmp_path):
    (tmp_path / "a.png").symlink_to("gone")
    for path, name in ((tmp_path / "nowhere", "nowhere"), (tmp_path, "a.png")):
        with refusal(f"{name}' \\(No such file"):
            read_samples(path)


@pytest.mark.parametrize(
    ("files", "limit", "enough", "variable"),
    [
        ({"a.png": PNG, "b.png": PNG}, "count", 2, "MAX_SAMPLES\\b"),
        ({"a.png": PNG}, "pixels", 600, "30 x 20 pixels.*MAX_SAMPLE_PIXELS"),
        ({"a.wav": audio_file(tone(seconds=3))}, "seconds", 3, "MAX_SAMPLE_SECONDS"),
        ({"a.zip": zipped({"a.txt": "word " * 10_000})}, "bytes", 50_000, "MAX_SAMPLES_BYTES"),
    ],
)
def test_a_limit_holds_exactly_and_is_named(files, limit, enough, variable):
    assert read_uploads(list(files.items()), SampleLimits(**{limit: enough}))
    with refusal(variable):
        read_uploads(list(files.items()), SampleLimits(**{limit: enough - 1}))


def turned():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return image_file(np.rot90(RGB), exif=exif)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (turned(), RGB),
        (image_file(GREY), GREY[..., None]),
        (image_file(GREY.astype(np.uint16) * 257), GREY[..., None]),
        (image_file(GREY.astype(np.float32) / 255, "TIFF"), GREY[..., None]),
        (image_file(np.dstack([RGB, np.full_like(GREY, 255)])), RGB),
        (image_file(np.dstack([RGB, np.zeros_like(GREY)])), 255),
    ],
    ids=["turned", "grey", "16 bits", "floats", "opaque", "transparent"],
)
def test_an_image_is_decoded_as_a_viewer_shows_it(data, expected):
    assert np.array_equal(decode_image(("a", data)), np.broadcast_to(expected, RGB.shape))


@pytest.mark.parametrize("rate", [8_000, 16_000, 44_100])
def test_a_clip_is_mixed_resampled_and_cut(rate):
    stereo = np.stack([1.5 * tone(rate, 1), 0.5 * tone(rate, 1)], axis=1)
    sound = decode_clip(("a", audio_file(stereo, rate, subtype="PCM_24")), 16_000, seconds=0.5)
    assert (sound.dtype, len(sound)) == (np.float32, 8000)
    np.testing.assert_allclose(sound[200:-200], tone()[200:-200], atol=1e-3)
