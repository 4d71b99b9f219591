import gc
import os
from contextlib import closing

import pytest

import onnxkiln_workers  # noqa: F401  (switches telemetry off before onnxruntime is imported)
from tests.cuda.marker import pytest_addoption, pytest_runtest_setup  # noqa: F401
from tests.mock_hub import serve_hub
from tests.service.processes import HOME_NAME

# Read when torch is imported. Its idle threads otherwise spin, and starve the other test process.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Read once in a process, by hf_xet. Its own five retries otherwise take a minute for each fault.
os.environ.setdefault("HF_XET_CLIENT_RETRY_MAX_ATTEMPTS", "1")
os.environ.setdefault("HF_XET_CLIENT_RETRY_BASE_DELAY", "1ms")
# As in a producer's process: importing and tracing make millions of objects, and little garbage.
gc.set_threshold(200_000, 20)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Files with wide tests go first, so that no long one is left to run alone at the end."""
    long = {item.path for item in items if item.get_closest_marker("wide")}
    items.sort(key=lambda item: item.path not in long)


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """The stages collect garbage, which takes long among all that earlier tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module")
def every_core():
    """Lifts the limit of one thread that the Makefile sets, for sessions and for new processes."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("OMP_THREAD_LIMIT", "OMP_NUM_THREADS"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def private_benchmark_lock(tmp_path_factory):
    """Tests wait neither for each other nor for real jobs on this host."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONNXKILN_BENCHMARK_LOCK", str(tmp_path_factory.mktemp("lock") / "benchmark"))
        yield


@pytest.fixture(scope="session", autouse=True)
def empty_hub():
    """No test reaches the real Hub; one that needs models names its own."""
    with serve_hub() as hub, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ENDPOINT", hub.url)
        yield


@pytest.fixture(scope="session", autouse=True)
def producer_process():
    """A pipeline that runs in a test's process has its producer there too, which saves importing
    PyTorch for every order. The fixture's value is the function that starts the real process."""
    from onnxkiln_workers.exporters.__main__ import carry_out
    from onnxkiln_workers.pipeline import producer
    from tests.warm_producer import WarmProducer

    real, warm = producer.carry_out, WarmProducer()

    def here_or_apart(order, emit):
        (warm.carry_out if order.producer == "traced" else carry_out)(order, emit)

    with closing(warm), pytest.MonkeyPatch.context() as patch:
        patch.setattr(producer, "carry_out", here_or_apart)
        yield real


@pytest.fixture(scope="session")
def real_servers():
    from tests.servers import servers

    with servers() as up:
        yield up


@pytest.fixture
def shared_backend(real_servers, tmp_path, monkeypatch):
    """A new database on PostgreSQL, and a new prefix on S3. Mark the test `wide`."""
    from tests.backends import on_servers

    with on_servers(real_servers, tmp_path / HOME_NAME, monkeypatch) as backend:
        yield backend


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.wide)])
def backend(request, tmp_path):
    from tests.backends import Backend

    if request.param == "sqlite":
        return Backend(tmp_path / HOME_NAME)
    return request.getfixturevalue("shared_backend")


@pytest.fixture(scope="session")
def plain_export(tmp_path_factory):
    """`plain_export("bert")` gives a zoo model's TorchModel and export. Edit only copies."""
    made = {}

    def export(name, task=None, *, preprocessor=True, **overrides):
        from onnxkiln_workers.exporters.generation.check import add_loader
        from onnxkiln_workers.exporters.optimum.export import export_model
        from onnxkiln_workers.exporters.optimum.torch_model import TorchModel
        from tests.zoo import ZOO, build_model, build_preprocessor

        key = repr((name, task, preprocessor, overrides))
        if key not in made:
            task = task or ZOO[name].task
            model = build_model(name, task=task, **overrides)
            folder = tmp_path_factory.mktemp("export")
            export_model(model, task, folder)
            if model.can_generate():
                add_loader(folder)
            tokenizer = processor = None
            if preprocessor:
                tokenizer = build_preprocessor(name)
                tokenizer.save_pretrained(folder)
                if ZOO[name].family in ("vision", "speech"):
                    tokenizer, processor = getattr(tokenizer, "tokenizer", None), tokenizer
            made[key] = TorchModel(model, task, tokenizer, processor), folder
        return made[key]

    return export
