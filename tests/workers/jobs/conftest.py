import pytest

from onnxkiln_workers.jobs.deployment import open_deployment
from tests.mock_hub import serve_hub


@pytest.fixture
def home(backend, tmp_path):
    with open_deployment(backend.settings(model_roots=[tmp_path])) as home:
        yield home


@pytest.fixture
def hub(monkeypatch):
    with serve_hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        yield hub
