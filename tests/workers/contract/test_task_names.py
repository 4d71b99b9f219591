import pytest

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.task_names import TASKS, canonical_task


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("summarization", "text2text-generation"),
        ("translation_en_to_de", "text2text-generation"),
        ("text-generation-with-past", "text-generation"),
        ("sentence-similarity", "feature-extraction"),
        ("text-ranking", "text-classification"),
        (" Token Classification ", "token-classification"),
    ],
)
def test_a_task_is_known_by_any_of_its_names(name, task):
    assert canonical_task(name) == task


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("text-generaton", "Did you mean 'text-generation'"),
        ("text-to-image", "Use one of"),
        ("", "Use"),
    ],
)
def test_an_unknown_task_is_refused_with_advice(name, advice):
    with pytest.raises(KilnError, match=advice) as caught:
        canonical_task(name)
    assert caught.value.code == ErrorCode.UNSUPPORTED_TASK


def test_the_tasks_and_synonyms_are_optimums():
    import optimum.exporters.onnx.model_configs  # noqa: F401
    from optimum.exporters.tasks import TasksManager

    exported = {
        TasksManager.map_from_synonym(task).removesuffix("-with-past")
        for exporters in TasksManager._SUPPORTED_MODEL_TYPE.values()
        for task in exporters["onnx"]
    }
    assert exported == set(TASKS)
    for name, task in TasksManager._SYNONYM_TASK_MAP.items():
        if task in TASKS:
            assert canonical_task(name) == task
