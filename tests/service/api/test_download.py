from datetime import UTC, datetime

import pytest
from fastapi import FastAPI, Request
from fastapi.testclient import TestClient

from onnxkiln.api.jobs import download
from onnxkiln_workers.jobs.storage.backends import Folder, StoredFile

CONTENT = b"0123456789"
TAG, DATE = '"key"', "Thu, 01 Jan 2026 00:00:00 GMT"


@pytest.fixture
def client(tmp_path):
    (tmp_path / "key").write_bytes(CONTENT)
    file = StoredFile(Folder(tmp_path), "key", len(CONTENT), datetime(2026, 1, 1, tzinfo=UTC))
    app = FastAPI()

    @app.api_route("/", methods=["GET", "HEAD"])
    def route(request: Request):
        return download(request, file, "a.zip")

    return TestClient(app)


@pytest.mark.parametrize(
    ("headers", "status", "content", "content_range"),
    [
        ({}, 200, CONTENT, None),
        ({"Range": "bytes=7-"}, 206, b"789", "bytes 7-9/10"),
        ({"Range": "bytes=2-2"}, 206, b"2", "bytes 2-2/10"),
        ({"Range": "bytes=8-99"}, 206, b"89", "bytes 8-9/10"),
        ({"Range": "bytes=-2"}, 206, b"89", "bytes 8-9/10"),
        ({"Range": "bytes=-99"}, 206, CONTENT, "bytes 0-9/10"),
        ({"Range": "bytes=4-5, 1-2, 50-"}, 206, b"12345", "bytes 1-5/10"),
        ({"Range": "bytes=7-", "If-Range": TAG}, 206, b"789", "bytes 7-9/10"),
        ({"Range": "bytes=7-", "If-Range": DATE}, 206, b"789", "bytes 7-9/10"),
        ({"Range": "bytes=7-", "If-Range": '"another"'}, 200, CONTENT, None),
    ],
)
def test_the_answer_is_the_part_that_was_asked_for(client, headers, status, content, content_range):
    response, head = client.get("/", headers=headers), client.head("/", headers=headers)
    assert (response.status_code, response.content) == (status, content)
    assert response.headers.get("content-range") == content_range
    assert response.headers["content-length"] == str(len(content))
    assert (response.headers["etag"], response.headers["last-modified"]) == (TAG, DATE)
    assert (head.headers, head.content) == (response.headers, b"")


@pytest.mark.parametrize(
    ("asked", "status"),
    [
        *[(asked, 416) for asked in ("bytes=10-", "bytes=-0", f"bytes={'9' * 25}-")],
        *[(asked, 400) for asked in ("bytes=5-2", "bytes=-", "bytes=a-", "items=1-", "bytes", "")],
    ],
)
def test_a_range_outside_the_file_is_refused(client, asked, status):
    response = client.get("/", headers={"Range": asked})
    assert (response.status_code, response.json()["code"]) == (status, "malformed_request")
    assert response.headers.get("content-range") == ("bytes */10" if status == 416 else None)


def test_a_client_that_has_the_file_is_told_so(client):
    response = client.get("/", headers={"If-None-Match": TAG})
    assert (response.status_code, response.content) == (304, b"")
