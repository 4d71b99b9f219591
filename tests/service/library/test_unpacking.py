import hashlib
import json
import stat
import zipfile

import pytest

from onnxkiln.library.unpacking import unpack
from onnxkiln_workers.contract.errors import KilnError

FILES = {"model.onnx": b"graph", "1_Pooling/config.json": b"{}"}


def report_of(files):
    entries = [
        {"path": path, "size_bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        for path, content in files.items()
    ]
    return json.dumps({"files": entries}).encode()


def run(folder, packed, listed):
    with zipfile.ZipFile(folder / "zip", "w") as archive:
        for name, content in ({"report.json": report_of(listed)} | packed).items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (stat.S_IFLNK | 0o4777) << 16
            archive.writestr(entry, content)
    unpack(folder / "zip", report_of(listed), folder / "out")


def test_entries_become_plain_files_whatever_their_mode(tmp_path):
    run(tmp_path, FILES, FILES)
    for path, content in FILES.items():
        file = tmp_path / "out" / path
        assert file.read_bytes() == content and not file.lstat().st_mode & 0o7111


@pytest.mark.parametrize(
    ("packed", "listed", "words"),
    [
        (FILES | {"model.onnx": b"grape"}, FILES, "another SHA-256"),
        (FILES | {"model.onnx": b"graph" * 99}, FILES, "another size"),
        (FILES | {"extra": b""}, FILES, "does not list 'extra'"),
        (FILES, FILES | {"weights": b""}, "lacks 'weights'"),
        (FILES | {"report.json": b"{}"}, FILES, "not the job's report"),
        ({"a": b"", "a/b": b""}, {"a": b"", "a/b": b""}, "one place"),
    ],
)
def test_an_artifact_that_differs_from_its_report_is_refused(tmp_path, packed, listed, words):
    with pytest.raises(KilnError, match=words):
        run(tmp_path, packed, listed)


@pytest.mark.parametrize(
    "name", ["../escaped", "a/../../escaped", "..\\escaped", "{tmp}/escaped", "D:escaped"]
)
def test_no_file_leaves_the_folder_even_if_the_report_lists_it(tmp_path, name):
    files = {name.format(tmp=tmp_path): b"x"}
    with pytest.raises(KilnError, match="not a path inside"):
        run(tmp_path, files, files)
    assert [path.name for path in tmp_path.iterdir()] == ["zip"]


def test_what_is_no_zip_is_refused(tmp_path):
    (tmp_path / "zip").write_text("<html>Sign in</html>")
    with pytest.raises(KilnError, match="cannot be read"):
        unpack(tmp_path / "zip", report_of(FILES), tmp_path / "out")
