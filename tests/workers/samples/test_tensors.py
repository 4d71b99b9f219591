"""Tensors by input name, in .npz files."""

import io

import numpy as np
import pytest

from onnxkiln_workers.samples import (
    SampleLimits,
    Samples,
    arrays_of,
    load,
    read_samples,
    read_uploads,
    save,
)
from tests.workers.samples.files import grain, image_file, refusal, zipped

ARRAYS = {
    "input_ids": np.arange(6).reshape(2, 3),
    "onnx::Add/0": np.array(0.5, np.float16),
    "mask": np.array([True, False]),
    "words": np.array(["café", ""]),
    "past.0": np.zeros((1, 0, 4), np.float32),
}


def written(write=np.savez, *unnamed, **arrays):
    write(buffer := io.BytesIO(), *unnamed, **arrays)
    return buffer.getvalue()


NPZ, NPY = written(**ARRAYS), written(np.save, np.arange(4))


@pytest.mark.parametrize("name", ["a.npz", "A.NPZ", "", "a.zip"])
@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_the_arrays_come_back_as_they_were_saved(tmp_path, name, write):
    save(read_uploads([(name, written(write, **ARRAYS))]), tmp_path / "stored")
    samples = load(tmp_path / "stored")
    assert (samples.kind, len(samples)) == ("tensors", 1)
    found = arrays_of(samples.files[0])
    assert list(found) == list(ARRAYS)
    for key, array in ARRAYS.items():
        np.testing.assert_array_equal(found[key], array, strict=True)


def test_another_byte_order_or_layout_becomes_the_machines():
    stored = np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    (found,) = arrays_of(("a.npz", written(x=stored))).values()
    assert found.data.c_contiguous and found.tobytes() == np.arange(6, dtype=np.float32).tobytes()


def test_a_folder_its_zip_and_its_upload_are_the_same_samples(tmp_path):
    files = {"b.npz": NPZ, "a.npz": written(np.savez_compressed, **ARRAYS), "README": b"text"}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    expected = Samples("tensors", files=(("a.npz", files["a.npz"]), ("b.npz", NPZ)))
    assert read_samples(tmp_path) == read_uploads(list(files.items())) == expected
    assert read_uploads([("all.zip", zipped(files))]) == expected


def test_labels_beside_images_are_left_out():
    assert read_uploads([("a.png", image_file(grain(4, 4))), ("labels.npz", NPZ)]).kind == "images"


REFUSED = {
    "'x' in 'a.npz' .* Python objects": {"a.npz": written(x=np.array([[1], [2, 3]], object))},
    "'x' in 'a.npz' is damaged": {"a.npz": zipped({"x.npy": NPY[:-1]})},
    "'y' in 'a.npz' is damaged": {"a.npz": zipped({"y.npy": NPY.replace(b"(4,)", b"(9,)")})},
    "type that no graph takes": {"a.npz": written(x=np.zeros(2, "i4,f4"))},
    "holds no array": {"a.npz": written()},
    "'a.npy' is one array .*savez": {"a.npy": NPY},
    "'a.npz' is a damaged or incomplete": {"a.npz": NPZ[:-30]},
    "'b.npz' holds 'y', and 'a.npz' holds 'x'": {"a.npz": written(x=1), "b.npz": written(y=1)},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_the_file_and_the_cause(cause):
    with refusal(cause):
        read_uploads(list(REFUSED[cause].items()))


def test_the_limit_holds_for_all_files_together_unpacked():
    zeros = np.zeros(10_000)
    files = [(name, written(np.savez_compressed, x=zeros)) for name in ("a.npz", "b.npz")]
    enough = 2 * len(written(np.save, zeros))
    assert len(read_uploads(files, SampleLimits(bytes=enough))) == 2
    with refusal("MAX_SAMPLES_BYTES"):
        read_uploads(files, SampleLimits(bytes=enough - 1))
