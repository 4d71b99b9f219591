"""Write architectures.json from the installed Optimum and transformers 4.57."""

import json
from pathlib import Path

import optimum.exporters.onnx.model_configs  # noqa: F401  (registers the architectures)
from optimum.exporters.tasks import TasksManager
from transformers import CONFIG_MAPPING
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from onnxkiln_workers.contract.task_names import TASKS
from onnxkiln_workers.exporters.checkpoint import architectures


def installed_table():
    return {model_type: _entry(model_type) for model_type in sorted(CONFIG_MAPPING_NAMES)}


def _entry(model_type):
    exporters = TasksManager._SUPPORTED_MODEL_TYPE.get(model_type, {}).get("onnx")
    if not exporters or model_type in TasksManager._UNSUPPORTED_CLI_MODEL_TYPE:
        return {}
    entry = {
        "tasks": sorted(exporters),
        "oldest_transformers": str(next(iter(exporters.values())).func.MIN_TRANSFORMERS_VERSION),
        "classes": {task: names for task in TASKS if (names := _classes(model_type, task))},
    }
    # It matters only where the decoder could be exported alone.
    if "text-generation" in exporters and CONFIG_MAPPING[model_type]().is_encoder_decoder:
        entry["is_encoder_decoder"] = True
    return entry


def _classes(model_type, task):
    loaded = TasksManager._TRANSFORMERS_TASKS_TO_MODEL_MAPPINGS.get(task, {}).get(model_type, ())
    custom = TasksManager._CUSTOM_CLASSES.get(("pt", model_type, task), ())[1:]
    return sorted({*([loaded] if isinstance(loaded, str) else loaded), *custom})


if __name__ == "__main__":
    rows = [f'"{name}": {json.dumps(entry)}' for name, entry in installed_table().items()]
    Path(architectures.__file__).with_suffix(".json").write_text("{\n" + ",\n".join(rows) + "\n}\n")
