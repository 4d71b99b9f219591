"""A job is deleted while a route reads its artifact, on a disk and in a bucket."""

import os

import anyio
import pytest
from fastapi import Request
from fastapi.testclient import TestClient

from onnxkiln.api.app import create_app
from onnxkiln.api.jobs import download
from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.jobs.deployment import open_deployment
from onnxkiln_workers.jobs.storage.artifacts import ArtifactStorage
from onnxkiln_workers.jobs.storage.backends import CHUNK_BYTES
from tests.service.processes import assert_problem
from tests.workers.jobs.runs import built, content, hire


@pytest.fixture
def home(backend):
    with open_deployment(backend.settings()) as home:
        hire(home)
        yield home


def test_a_file_that_goes_before_it_is_opened_is_not_found(home, monkeypatch):
    routes = ["/jobs/{}/artifact", "/ui/jobs/{}/graphs/model.onnx", "/ui/jobs/{}/graph"]
    jobs = [built(home, f"a/{number}") for number in range(len(routes))]
    find = ArtifactStorage.find

    def find_and_lose(storage, key):
        found = find(storage, key)
        storage.backend.remove(key)
        return found

    monkeypatch.setattr(ArtifactStorage, "find", find_and_lose)
    client = TestClient(create_app(home))
    answers = [client.get(route.format(job.id)) for route, job in zip(routes, jobs, strict=True)]
    assert_problem(answers[0], 404, "no_artifact")
    for answer in answers:
        assert answer.status_code == 404 and "has been removed" in answer.text


def body_of(response):
    async def read():
        return b"".join([chunk async for chunk in response.body_iterator])

    return anyio.run(read)


def answer(file, *headers):
    return download(Request({"type": "http", "method": "GET", "headers": headers}), file, "a.zip")


def test_a_download_that_has_its_headers_gets_its_body(home):
    job = built(home)
    expected, file = content(home, job), home.jobs.artifact(job.id)
    whole, part = answer(file), answer(file, (b"range", b"bytes=3-"))
    home.jobs.delete(job.id)
    assert home.artifacts.find(file.key) is None
    assert (body_of(whole), body_of(part)) == (expected, expected[3:])


def test_a_long_download_is_whole_from_a_disk_and_fails_from_a_bucket(home, backend, tmp_path):
    expected = os.urandom(CHUNK_BYTES + 1)
    (tmp_path / "file").write_bytes(expected)
    home.artifacts.put("key", tmp_path / "file")
    response = answer(home.artifacts.find("key"))
    home.artifacts.backend.remove("key")
    if backend.servers:
        with pytest.raises(KilnError, match="has been removed"):
            body_of(response)
    else:
        assert body_of(response) == expected
