import os
import zipfile

import pytest

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.jobs.deployment import open_deployment
from onnxkiln_workers.jobs.storage.backends import Bucket, StorageError
from tests.relay import relay_to

LARGE = 20 << 20  # More than one part of an upload.


@pytest.fixture
def stored(backend):
    with open_deployment(backend.settings()) as home:
        yield home.artifacts


@pytest.mark.parametrize("size", [0, 1000, LARGE])
def test_a_file_comes_back_whole_or_in_part_until_it_is_removed(stored, backend, tmp_path, size):
    content = os.urandom(size)
    (tmp_path / "file").write_bytes(content)
    stored.put("key", tmp_path / "file")
    found = stored.find("key")
    found.save(tmp_path / "copy")
    assert (found.size, (tmp_path / "copy").read_bytes() == content) == (size, True)
    chunks = list(found.stream(size // 3, size // 3 * 2))
    assert b"".join(chunks) == content[size // 3 : size // 3 * 2]
    assert max(map(len, chunks), default=0) <= 4 << 20
    for _ in range(2):
        stored.backend.remove("key")
    assert (stored.find("key"), backend.stored()) == (None, [])


def test_an_entry_of_a_stored_zip_is_read_in_place(stored, tmp_path):
    with zipfile.ZipFile(tmp_path / "file", "w") as packed:
        packed.writestr("weights", os.urandom(1 << 20))
        packed.writestr("config", "{}")
    stored.put("key", tmp_path / "file")
    with stored.find("key").open() as file, zipfile.ZipFile(file) as packed:
        assert packed.read("config") == b"{}"


def keys_in(home):
    """With the marks, which `stored` leaves out."""
    backend = home.artifacts.backend
    if isinstance(backend, Bucket):
        return [found["path"] for found in backend._reader.list().collect()]
    return [file.name for file in backend.path.iterdir()]


@pytest.mark.wide
def test_an_upload_that_is_broken_off_leaves_nothing(shared_backend, tmp_path):
    (tmp_path / "file").write_bytes(bytes(LARGE))
    answers = iter([1, 0])
    with open_deployment(shared_backend.settings()) as home, pytest.raises(ZeroDivisionError):
        home.artifacts.put("key", tmp_path / "file", lambda: 1 / next(answers))
    assert shared_backend.stored() == []


@pytest.mark.wide
@pytest.mark.parametrize("first_in_folder", [False, True])
def test_a_process_with_another_storage_than_its_databases_is_refused(
    shared_backend, tmp_path, first_in_folder
):
    first = shared_backend.settings(**{"storage_url": None} if first_in_folder else {})
    for _ in range(2):
        with open_deployment(first) as home:
            (mark,) = keys_in(home)
    other = shared_backend.settings(storage_url=None, home=tmp_path / "other machine")
    with (
        pytest.raises(KilnError, match=f"lacks the file {mark}") as refusal,
        open_deployment(other),
    ):
        pass
    assert refusal.value.code == "storage_unusable"
    assert list((other.home / "artifacts").iterdir()) == []
    (other.home / "artifacts" / mark).touch()  # As the message advises.
    with open_deployment(other) as home:
        assert keys_in(home) == [mark]


@pytest.mark.wide
def test_a_bucket_serves_beside_sqlite(shared_backend, tmp_path):
    (tmp_path / "file").touch()
    with open_deployment(shared_backend.settings(database_url=None)) as home:
        home.artifacts.put("key", tmp_path / "file")
        assert keys_in(home) == shared_backend.stored() == ["key"]


@pytest.mark.wide
def test_wrong_credentials_stop_the_start_and_are_not_quoted(shared_backend, monkeypatch, caplog):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hush-hush")
    with pytest.raises(KilnError, match="SignatureDoesNotMatch") as refusal:
        open_deployment(shared_backend.settings()).__enter__()
    assert refusal.value.code == "storage_unusable"
    assert "hush" not in refusal.value.message + caplog.text


@pytest.mark.parametrize("endpoint", ["127.0.0.1:8333", "http://a:hush@127.0.0.1", "http://", ""])
def test_a_wrong_endpoint_is_refused_by_name(monkeypatch, endpoint):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "kiln")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "kiln")
    with pytest.raises(KilnError, match="AWS_ENDPOINT_URL_S3 is wrong") as refusal:
        Bucket("s3://kiln")
    assert "hush" not in refusal.value.message


@pytest.mark.wide
def test_a_bucket_that_goes_away_during_a_read_is_an_outage(shared_backend, tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(bytes(LARGE))
    # The relay runs on threads of this process, so a read that kept the interpreter would hang.
    with relay_to(shared_backend.servers.storage_port) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.port}")
        with open_deployment(shared_backend.settings()) as home:
            home.artifacts.put("key", tmp_path / "file")
            chunks = home.artifacts.find("key").stream()
            assert len(next(chunks)) == 4 << 20
            with relay.cut(), pytest.raises(StorageError) as outage:
                list(chunks)
    assert not outage.value.lasting
