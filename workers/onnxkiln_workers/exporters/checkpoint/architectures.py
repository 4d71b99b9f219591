"""What Optimum can export: which architectures, for which tasks. No model library is imported."""

import json
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata, resources, util
from pathlib import Path
from typing import Any

from packaging.version import Version

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.exporters.checkpoint.transformers5.config import (
    only_in_version_5,
    saved_by_version_5,
)

FEATURES = "feature-extraction"


@dataclass(frozen=True)
class Architecture:
    # Optimum's names, so also those with `-with-past`. None, if it cannot export this one.
    tasks: list[str] = field(default_factory=list)
    oldest_transformers: str = "0"
    # A task -> the classes that are saved for it.
    classes: dict[str, list[str]] = field(default_factory=dict)
    is_encoder_decoder: bool = False


@cache
def architectures() -> dict[str, Architecture]:
    """Those of transformers 4.57, by model type. `make docs` writes the table."""
    table = json.loads(resources.files(__package__).joinpath("architectures.json").read_bytes())
    return {model_type: Architecture(**entry) for model_type, entry in table.items()}


def check_architecture(name: str, settings: dict[str, Any]) -> None:
    """Refuse a config.json that no installed class can load, or that Optimum cannot export."""
    model_type = str(settings.get("model_type") or "")
    found = architectures().get(model_type)
    if settings.get("auto_map"):
        foreign = next((c for c in declared_classes(settings) if not _in_transformers(c)), None)
        if foreign or not found:
            raise needs_remote_code(name, foreign or model_type)
    if not model_type:
        raise _unsupported(
            f"The config.json of {name} has no model_type, so it is not a transformers model "
            "(timm and diffusers models are not supported). If it is one, add its model_type."
        )
    if not found and (only_in_version_5(model_type) or saved_by_version_5(settings)):
        raise KilnError(
            ErrorCode.NEEDS_TRANSFORMERS_5,
            f"The architecture {model_type!r} of {name} exists only in transformers 5, and "
            "Optimum exports under 4.49 to 4.57. Choose a model of an older architecture.",
        )
    if not found or not found.tasks:
        raise _unsupported(
            f"Optimum cannot export the architecture {model_type!r} of {name}. Choose another "
            "model, or export this one with torch.onnx.export and name the .onnx file."
        )
    if Version(installed := metadata.version("transformers")) < Version(found.oldest_transformers):
        raise _unsupported(
            f"The architecture {model_type!r} of {name} cannot be exported under the installed "
            f"transformers {installed}. Install 4.57, or choose another model."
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


def exported_task(model_type: str, task: str) -> str:
    """The task as Optimum is asked for it: with the KV cache wherever the model generates."""
    cached = f"{task}-with-past"
    return cached if task != FEATURES and cached in architectures()[model_type].tasks else task


def check_preprocessor_class(name: str, settings: dict[str, Any]) -> None:
    for key in ("tokenizer_class", "image_processor_type", "feature_extractor_type"):
        if settings.get("auto_map") and settings.get(key) and not _in_transformers(settings[key]):
            raise needs_remote_code(name, settings[key])


def needs_remote_code(name: str, what: str) -> KilnError:
    return KilnError(
        ErrorCode.NEEDS_REMOTE_CODE,
        f"{name} needs code from outside transformers ({what}), which is never run here. Choose "
        "a version of the model that transformers supports natively, or export it yourself and "
        "name the .onnx file.",
    )


def _in_transformers(class_name: str) -> bool:
    """Read from the installed release's source: importing it imports PyTorch."""
    spec = util.find_spec("transformers")
    assert spec is not None and spec.origin is not None
    definition = f"\nclass {class_name}(".encode(errors="replace")
    return any(definition in file.read_bytes() for file in Path(spec.origin).parent.rglob("*.py"))


def _unsupported(message: str) -> KilnError:
    return KilnError(ErrorCode.UNSUPPORTED_ARCHITECTURE, message)
