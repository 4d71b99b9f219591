"""What each exporter takes: which architectures, for which tasks. No model library is imported."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata, resources, util
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.request import Exporter
from onnxkiln_workers.exporters.checkpoint.transformers5.catalog import classes_by_type
from onnxkiln_workers.exporters.checkpoint.transformers5.environment import TRANSFORMERS, prepare

FEATURES = "feature-extraction"
# Set in a config whose weights did not fit transformers' class of the same name.
MISFIT = "_needs_own_code"
_AUTO_TASKS = {
    "AutoModel": FEATURES,
    "AutoModelForCausalLM": "text-generation",
    "AutoModelForCTC": "automatic-speech-recognition",
    "AutoModelForImageClassification": "image-classification",
    "AutoModelForMaskedLM": "fill-mask",
    "AutoModelForQuestionAnswering": "question-answering",
    "AutoModelForSeq2SeqLM": "text2text-generation",
    "AutoModelForSequenceClassification": "text-classification",
    "AutoModelForTokenClassification": "token-classification",
}


@dataclass(frozen=True)
class Architecture:
    # Optimum's names, so also those with `-with-past`. None, if it cannot export this one.
    tasks: list[str] = field(default_factory=list)
    oldest_transformers: str = "0"
    # A task -> the classes that are saved for it.
    classes: dict[str, list[str]] = field(default_factory=dict)
    is_encoder_decoder: bool = False


@cache
def installed_exporter() -> Exporter:
    """The one that this process's transformers serves."""
    return "traced" if Version(metadata.version("transformers")).major > 4 else "optimum"


@cache
def architectures(exporter: Exporter = "optimum") -> dict[str, Architecture]:
    """By model type. Optimum's are those of transformers 4.57; `make docs` writes that table."""
    if exporter == "traced":
        return {
            model_type: Architecture([*classes], "0", classes, "text2text-generation" in classes)
            for model_type, classes in classes_by_type().items()
        }
    table = json.loads(resources.files(__package__).joinpath("architectures.json").read_bytes())
    return {model_type: Architecture(**entry) for model_type, entry in table.items()}


def architecture_of(settings: dict[str, Any], exporter: Exporter) -> Architecture:
    """Of a checked config. One with code of its own offers what its auto_map lists."""
    if own := own_classes(settings, exporter):
        classes = {task: [name.rpartition(".")[2]] for task, name in own.items()}
        return Architecture([*classes], classes=classes)
    return architectures(exporter)[settings["model_type"]]


def own_classes(settings: dict[str, Any], exporter: Exporter) -> dict[str, str]:
    """For each task, its class in the repository's code; none where transformers' own serve."""
    listed = settings.get("auto_map")
    if not isinstance(listed, dict) or not _foreign_class(settings, exporter):
        return {}
    return {task: str(listed[auto]) for auto, task in _AUTO_TASKS.items() if auto in listed}


def check_architecture(
    name: str, settings: dict[str, Any], exporter: Exporter, is_trusted: bool = False
) -> None:
    """Refuse a config.json that this exporter cannot take."""
    model_type = str(settings.get("model_type") or "")
    if not model_type and not settings.get("auto_map"):
        raise _unsupported(
            f"The config.json of {name} has no model_type, so it is not a transformers model "
            "(timm and diffusers models are not supported). If it is one, add its model_type."
        )
    if quantization := settings.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise KilnError(
            ErrorCode.NO_WEIGHTS,
            f"The weights of {name} are already quantized ({method or 'quantization_config'}), "
            "which cannot be exported. Name the model that they were made from.",
        )
    if foreign := _foreign_class(settings, exporter):
        if not (is_trusted and model_type and own_classes(settings, exporter)):
            raise needs_remote_code(name, foreign)
        return _check_own_code(name, settings)
    found = architectures(exporter).get(model_type)
    if not found and exporter == "traced" and _saved_by_a_later_release(settings):
        raise KilnError(
            ErrorCode.NEEDS_TRANSFORMERS_5,
            f"The architecture {model_type!r} of {name} is newer than transformers {TRANSFORMERS}, "
            "under which models are traced. Export it yourself, and name the .onnx file.",
        )
    if not found or not found.tasks:
        cause = "Optimum cannot export"
        if exporter == "traced":
            cause = f"transformers {TRANSFORMERS} has no class that reads text, images or sound for"
        raise _unsupported(
            f"{cause} the architecture {model_type!r} of {name}. Choose another "
            "model, or export this one with torch.onnx.export and name the .onnx file."
        )
    if Version(installed := metadata.version("transformers")) < Version(found.oldest_transformers):
        raise _unsupported(
            f"The architecture {model_type!r} of {name} cannot be exported under the installed "
            f"transformers {installed}. Install 4.57, or choose another model."
        )


def _saved_by_a_later_release(settings: dict[str, Any]) -> bool:
    with suppress(InvalidVersion):
        return Version(str(settings.get("transformers_version"))) > Version(TRANSFORMERS)
    return False


def _foreign_class(settings: dict[str, Any], exporter: Exporter) -> str | None:
    """What a config with code of its own needs from outside transformers."""
    if not settings.get("auto_map"):
        return None
    if settings.get(MISFIT):
        return "its own class"
    lacking = (name for name in declared_classes(settings) if not _in_transformers(name, exporter))
    model_type = str(settings.get("model_type") or "its own class")
    return next(lacking, None if model_type in architectures(exporter) else model_type)


def _check_own_code(name: str, settings: dict[str, Any]) -> None:
    """Trust is for one commit, and another repository's code can change under it."""
    if elsewhere := next((str(c) for c in settings["auto_map"].values() if "--" in str(c)), None):
        raise KilnError(
            ErrorCode.NEEDS_REMOTE_CODE,
            f"{name} takes code from another repository ({elsewhere[:200]}), which is never run. "
            "Copy that code beside its weights, and remove that repository's name from auto_map.",
        )


def declared_classes(settings: dict[str, Any]) -> list[str]:
    """The classes that the checkpoint says it was saved from."""
    names = settings.get("architectures")
    return [str(name) for name in names] if isinstance(names, list) else []


def exported_task(model_type: str, task: str) -> str:
    """The task as Optimum is asked for it: with the KV cache wherever the model generates."""
    cached = f"{task}-with-past"
    return cached if task != FEATURES and cached in architectures()[model_type].tasks else task


def foreign_preprocessor(settings: dict[str, Any], exporter: Exporter) -> str | None:
    """The class that a tokenizer's or processor's settings need from outside transformers."""
    keys = ("tokenizer_class", "image_processor_type", "feature_extractor_type")
    named = (str(settings[key]) for key in keys if settings.get("auto_map") and settings.get(key))
    return next((name for name in named if not _in_transformers(name, exporter)), None)


def needs_remote_code(name: str, what: str) -> KilnError:
    return KilnError(
        ErrorCode.NEEDS_REMOTE_CODE,
        f"{name} needs code from outside transformers ({what}), which was not run. If you trust "
        "it, add --trust-remote-code (trust_remote_code in a request). Otherwise choose a version "
        "of the model that transformers supports natively, or name an .onnx file of it.",
    )


@cache
def _in_transformers(class_name: str, exporter: Exporter) -> bool:
    """Read from that release's source: importing it imports PyTorch."""
    spec = util.find_spec("transformers")
    assert spec is not None and spec.origin is not None
    root = prepare() / "transformers" if exporter == "traced" else Path(spec.origin).parent
    definition = f"\nclass {class_name}(".encode(errors="replace")
    return any(definition in file.read_bytes() for file in root.rglob("*.py"))


def _unsupported(message: str) -> KilnError:
    return KilnError(ErrorCode.UNSUPPORTED_ARCHITECTURE, message)
