import os

import pytest

import workers  # noqa: F401  (switches telemetry off before any test imports onnxruntime)

# Read when torch is imported. Its idle threads otherwise spin, and starve the other test process.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(scope="session", autouse=True)
def private_benchmark_lock(tmp_path_factory):
    """Tests wait neither for each other nor for real jobs on this host."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONNXKILN_BENCHMARK_LOCK", str(tmp_path_factory.mktemp("lock") / "benchmark"))
        yield


@pytest.fixture(scope="session")
def plain_export(tmp_path_factory):
    """`plain_export("bert")` gives a zoo model's Subject and export. Edit only copies."""
    made = {}

    def export(name, task=None, *, preprocessor=True, **overrides):
        from tests.zoo import ZOO, build_model, build_preprocessor
        from workers.pipeline.export import export_model
        from workers.tasks.subject import Subject

        key = repr((name, task, preprocessor, overrides))
        if key not in made:
            task = task or ZOO[name].task
            model = build_model(name, task=task, **overrides)
            folder = tmp_path_factory.mktemp("export")
            export_model(model, task, folder)
            tokenizer = processor = None
            if preprocessor:
                tokenizer = build_preprocessor(name)
                tokenizer.save_pretrained(folder)
                if ZOO[name].family in ("vision", "speech"):
                    tokenizer, processor = getattr(tokenizer, "tokenizer", None), tokenizer
            made[key] = Subject(model, task, tokenizer, processor), folder
        return made[key]

    return export
