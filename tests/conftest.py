import pytest

import workers  # noqa: F401  (switches telemetry off before any test imports onnxruntime)


@pytest.fixture(scope="session", autouse=True)
def private_benchmark_lock(tmp_path_factory):
    """Tests wait neither for each other nor for real jobs on this host."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONNXKILN_BENCHMARK_LOCK", str(tmp_path_factory.mktemp("lock") / "benchmark"))
        yield
