"""What Optimum can export: which architectures, for which tasks, through which class."""

from typing import Any

import optimum.exporters.onnx.model_configs  # noqa: F401  (registers the architectures)
import transformers
from optimum.exporters.tasks import TasksManager
from packaging.version import Version
from transformers import PretrainedConfig, PreTrainedModel
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.exporters.checkpoint.transformers5 import (
    only_in_version_5,
    saved_by_version_5,
)

FEATURES = "feature-extraction"


def check_architecture(name: str, settings: dict[str, Any]) -> None:
    """Refuse a config.json that no installed class can load, or that Optimum cannot export."""
    model_type = str(settings.get("model_type") or "")
    known = model_type in CONFIG_MAPPING_NAMES
    foreign = [c for c in declared_classes(settings) if not hasattr(transformers, c)]
    if settings.get("auto_map") and (foreign or not known):
        raise needs_remote_code(name, foreign[0] if foreign else model_type)
    if not model_type:
        raise _unsupported(
            f"The config.json of {name} has no model_type, so it is not a transformers model "
            "(timm and diffusers models are not supported). If it is one, add its model_type."
        )
    exporters = _exporters(model_type)
    if (
        not known
        and not exporters
        and (only_in_version_5(model_type) or saved_by_version_5(settings))
    ):
        raise KilnError(
            ErrorCode.NEEDS_TRANSFORMERS_5,
            f"The architecture {model_type!r} of {name} exists only in transformers 5, and "
            "Optimum exports under 4.49 to 4.57. Choose a model of an older architecture.",
        )
    if not exporters:
        raise _unsupported(
            f"Optimum cannot export the architecture {model_type!r} of {name}. Choose another "
            "model, or export this one with torch.onnx.export and run `onnxkiln rewrite` on it."
        )
    oldest = next(iter(exporters.values())).func.MIN_TRANSFORMERS_VERSION
    if not known or (oldest and Version(transformers.__version__) < Version(str(oldest))):
        raise _unsupported(
            f"The architecture {model_type!r} of {name} cannot be exported under the installed "
            f"transformers {transformers.__version__}. Install 4.57, or choose another model."
        )
    if quantization := settings.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise KilnError(
            ErrorCode.NO_WEIGHTS,
            f"The weights of {name} are already quantized ({method or 'quantization_config'}), "
            "which Optimum cannot export. Name the model that they were made from.",
        )


def declared_classes(settings: dict[str, Any]) -> list[str]:
    """The classes that the checkpoint says it was saved from."""
    names = settings.get("architectures")
    return [str(name) for name in names] if isinstance(names, list) else []


def offered_tasks(model_type: str) -> list[str]:
    return sorted({task.removesuffix("-with-past") for task in _exporters(model_type)})


def exported_task(config: PretrainedConfig, task: str) -> str:
    """The task as Optimum is asked for it: with the KV cache wherever the model generates."""
    cached = f"{task}-with-past"
    return cached if task != FEATURES and cached in _exporters(config.model_type) else task


def model_class(config: PretrainedConfig, task: str, embeds_sentences: bool) -> Any:
    if task == FEATURES:
        # A T5 sentence encoder has no decoder, and `AutoModel` would make up a random one.
        encoder = type(config).__name__.removesuffix("Config") + "EncoderModel"
        wanted = embeds_sentences or encoder in (config.architectures or ())
        if wanted and hasattr(transformers, encoder):
            return getattr(transformers, encoder)
    return TasksManager.get_model_class_for_task(
        task, framework="pt", model_type=config.model_type, library="transformers"
    )


def encoder_alone_config(model: PreTrainedModel) -> Any:
    """Optimum's description of a T5 that has no decoder, which it would expect; else None."""
    if not type(model).__name__.endswith("T5EncoderModel"):
        return None
    return _exporters(model.config.model_type)[FEATURES](model.config).with_behavior("encoder")


def needs_remote_code(name: str, what: str) -> KilnError:
    return KilnError(
        ErrorCode.NEEDS_REMOTE_CODE,
        f"{name} needs code from outside transformers ({what}), which is never run here. Choose "
        "a version of the model that transformers supports natively, or export it yourself and "
        "run `onnxkiln rewrite` on the result.",
    )


def _exporters(model_type: str) -> dict[str, Any]:
    if model_type in TasksManager._UNSUPPORTED_CLI_MODEL_TYPE:
        return {}
    return TasksManager._SUPPORTED_MODEL_TYPE.get(model_type, {}).get("onnx", {})


def _unsupported(message: str) -> KilnError:
    return KilnError(ErrorCode.UNSUPPORTED_ARCHITECTURE, message)
