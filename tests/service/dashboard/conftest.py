"""Real Chromium. A test also fails on a console error, a pop-up or a request to another host."""

import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.service.dashboard.staged import staging

# Only a failing test waits this long.
PATIENCE_MS = 120_000
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    found = shutil.which("chromium") or shutil.which("chromium-browser")
    assert found, "These tests need Chromium on PATH: apt-get install chromium"
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found, args=QUIET)


@pytest.fixture
def expected_errors():
    """A test that provokes a console error adds a part of its text here."""
    return []


@pytest.fixture
def page(browser, expected_errors):
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(PATIENCE_MS)
    errors, hosts = [], set()
    context.on("console", lambda line: errors.append(line.text) if line.type == "error" else None)
    context.on("weberror", lambda error: errors.append(str(error.error)))
    context.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
    context.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
    yield context.new_page()
    context.close()
    assert [error for error in errors if not any(part in error for part in expected_errors)] == []
    assert hosts - {None} == {"127.0.0.1"}


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with staging(tmp_path_factory.mktemp("service")) as stage:
        yield stage
