"""What Optimum can export: which architectures, for which tasks, through which class."""

import optimum.exporters.onnx.model_configs  # noqa: F401  (registers the architectures)
from optimum.exporters.tasks import TasksManager
from transformers import PretrainedConfig


def exported_task(config: PretrainedConfig, task: str) -> str:
    """The task as Optimum is asked for it: with the KV cache wherever the model generates."""
    offered = TasksManager._SUPPORTED_MODEL_TYPE[config.model_type]["onnx"]
    cached = f"{task}-with-past"
    return cached if task != "feature-extraction" and cached in offered else task
