"""The saved form, and the built-in samples."""

import subprocess
import sys

import pytest

from onnxkiln_workers.samples import (
    Samples,
    built_in,
    from_request,
    id_of,
    load,
    read_uploads,
    save,
)
from tests.workers.samples.draw_pictures import pictures
from tests.workers.samples.files import refusal

KINDS = {"text": 400, "pairs": 100, "images": 90, "audio": 24}


@pytest.mark.parametrize(("kind", "least"), KINDS.items())
def test_the_built_in_samples_are_distinct_valid_and_survive_saving(tmp_path, kind, least):
    samples = built_in(kind)
    assert samples.kind == kind
    assert len({*samples.texts, *(data for _, data in samples.files)}) == len(samples) >= least
    assert samples == (
        from_request(samples.texts) if samples.texts else read_uploads(samples.files)
    )
    assert save(samples, tmp_path / "a.zip") == id_of((tmp_path / "a.zip").read_bytes())
    assert load(tmp_path / "a.zip") == samples


def test_every_slice_of_the_built_in_texts_has_short_and_long_ones():
    words = [len(text.split()) for (text,) in built_in("text").texts]
    for start in range(len(words) - 20):
        assert min(words[start : start + 20]) < 20 and max(words[start : start + 20]) >= 60


def test_the_pictures_are_the_same_each_time():
    assert next(pictures()) == built_in("images").files[0]


def test_an_id_stays_what_it_was():
    """Stored uploads, and the results that may be reused, are found by it."""
    assert id_of(from_request([" café ", "", "b"]).packed())[:16] == "a3d0352da0cdd045"
    assert id_of(Samples("audio", files=(("a.wav", b"1"),)).packed())[:16] == "f491deb8f52b6bbf"


def test_damaged_stored_samples_are_refused(tmp_path):
    (tmp_path / "a.zip").write_bytes(from_request(["one"]).packed().replace(b"one", b"two"))
    with refusal("damaged"):
        load(tmp_path / "a.zip")


def test_reading_texts_loads_no_heavy_library():
    code = "import sys, onnxkiln_workers.samples as s; s.read_uploads([('', b'a')])"
    code += "; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "onnxkiln_workers.samples" in loaded and not {"numpy", "PIL", "soundfile"} & set(loaded)
