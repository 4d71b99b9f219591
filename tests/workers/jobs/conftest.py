import pytest

from tests.mock_hub import serve_hub
from workers.jobs.home import open_home


@pytest.fixture
def home(backend, tmp_path):
    with open_home(backend.settings(model_roots=[tmp_path])) as home:
        yield home


@pytest.fixture
def hub(monkeypatch):
    with serve_hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        yield hub
