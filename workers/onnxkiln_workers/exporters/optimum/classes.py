"""The class that loads a checkpoint under transformers 4, and the attention that it runs with."""

from typing import Any

import optimum.exporters.onnx.model_configs  # noqa: F401  (registers the architectures)
import transformers
from optimum.exporters.tasks import TasksManager
from transformers import PretrainedConfig, PreTrainedModel

from onnxkiln_workers.exporters.checkpoint.architectures import FEATURES
from onnxkiln_workers.exporters.checkpoint.transformers5.config import saved_by_version_5


def model_class(config: PretrainedConfig, task: str, embeds_sentences: bool) -> Any:
    if task == FEATURES:
        # A T5 sentence encoder has no decoder, and `AutoModel` would make up a random one.
        encoder = type(config).__name__.removesuffix("Config") + "EncoderModel"
        wanted = embeds_sentences or encoder in (config.architectures or ())
        if wanted and hasattr(transformers, encoder):
            return getattr(transformers, encoder)
        # `AutoModel` would leave out what a class such as `...ModelWithProjection` adds to it.
        body = type(config).__name__.removesuffix("Config") + "Model"
        for name in config.architectures or ():
            if str(name).startswith(f"{body}With") and hasattr(transformers, name):
                return getattr(transformers, name)
    return TasksManager.get_model_class_for_task(
        task, framework="pt", model_type=config.model_type, library="transformers"
    )


def encoder_alone_config(model: PreTrainedModel) -> Any:
    """Optimum's description of a T5 that has no decoder, which it would expect; else None."""
    if not type(model).__name__.endswith("T5EncoderModel"):
        return None
    exporters = TasksManager._SUPPORTED_MODEL_TYPE[model.config.model_type]["onnx"]
    return exporters[FEATURES](model.config).with_behavior("encoder")


def caps_attention(config: PretrainedConfig) -> bool:
    """Version 4's SDPA leaves this soft cap out; version 5 applies it."""
    return config.model_type == "gemma2" and config.attn_logit_softcapping is not None


def needs_eager(config: PretrainedConfig, settings: dict[str, Any]) -> bool:
    """Whether SDPA would compute another model than the one that `settings` were saved from."""
    asked = "eager" in (settings.get("attn_implementation"), settings.get("_attn_implementation"))
    return caps_attention(config) and (asked or saved_by_version_5(settings))
