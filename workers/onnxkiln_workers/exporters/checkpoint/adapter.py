"""What a PEFT adapter's config decides: whether it can be merged, and into which class."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.task_names import canonical_task
from onnxkiln_workers.exporters.checkpoint.architectures import (
    FEATURES,
    Architecture,
    declared_classes,
)
from onnxkiln_workers.exporters.checkpoint.repository import Repository, invalid_file

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# Each is a fixed change to a layer's weights. A learned prompt, for one, is not.
_MERGEABLE = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR")
_UNMERGEABLE_SETTINGS = {
    "alora_invocation_tokens": "applies only after certain tokens",
    "arrow_config": "chooses among adapters for each token",
    "layer_replication": "adds layers to its base",
    "megatron_config": "is for Megatron's layers",
}
# With any other, peft changes the base by data that the adapter does not hold.
_REPEATABLE_START = re.compile(
    r"true|false|none|gaussian|eva|orthogonal|olora|pissa(_niter_\d\d?)?"
)
_TASKS = {
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
    "QUESTION_ANS": "question-answering",
    "CAUSAL_LM": "text-generation",
    "SEQ_2_SEQ_LM": "text2text-generation",
    "FEATURE_EXTRACTION": FEATURES,
}


@dataclass(frozen=True)
class Adapter:
    repository: Repository
    settings: dict[str, Any]
    weights: str

    @property
    def kind(self) -> str:
        return str(self.settings["peft_type"])

    @property
    def task(self) -> str | None:
        return _TASKS.get(str(self.settings.get("task_type")))

    def open_base(self) -> Repository:
        named, revision = (
            self.settings.get("base_model_name_or_path"),
            self.settings.get("revision"),
        )
        name, bases = self.repository.name, self.repository.bases
        if not named or not isinstance(named, str) or bases is None:
            raise KilnError(
                ErrorCode.NO_WEIGHTS,
                f"{name} is an adapter, and its {CONFIG} names no base. Set "
                "base_model_name_or_path there, or put the base's files beside it.",
            )
        return bases.open(name, named, str(revision) if revision else None)

    def tuned_class(
        self, architecture: Architecture, base: dict[str, Any], requested: str | None
    ) -> list[str]:
        """`architectures` for the merged model: a base is often saved with another head."""
        classes, saved_as = architecture.classes, declared_classes(base)
        mapping = self.settings.get("auto_mapping")
        named = str(mapping.get("base_model_class")) if isinstance(mapping, dict) else ""
        if named.endswith("EncoderModel") or any(named in names for names in classes.values()):
            return [named]
        task = self.task
        if task is None and requested and self.settings.get("modules_to_save"):
            with suppress(KilnError):  # `choose_task` says what is wrong with it.
                task = canonical_task(requested)
        offered = classes.get(task or "", [])
        if task == FEATURES and any(name.endswith("EncoderModel") for name in saved_as):
            return saved_as
        return [name for name in saved_as if name in offered] or offered[:1] or saved_as


def has_adapter(repository: Repository) -> bool:
    return not repository.files.isdisjoint(WEIGHTS)


def read_adapter(repository: Repository) -> Adapter | None:
    name = repository.name
    weights = next((file for file in WEIGHTS if file in repository.files), None)
    if CONFIG not in repository.files:
        if weights:
            raise invalid_file(name, weights, f"is an adapter's, and there is no {CONFIG}")
        return None
    if weights is None:
        raise KilnError(
            ErrorCode.NO_WEIGHTS,
            f"{repository.place} has an {CONFIG}, but no {WEIGHTS[0]} or {WEIGHTS[1]}. Add the "
            f"adapter's weights, or remove {CONFIG} if it is merged already.",
        )
    settings = repository.read_json(CONFIG)
    if (kind := settings.get("peft_type")) not in _MERGEABLE:
        cause = f"its peft_type is {str(kind)[:60]}, and none of {', '.join(_MERGEABLE)}"
        raise unmergeable(name, cause)
    for key, effect in _UNMERGEABLE_SETTINGS.items():
        if settings.get(key):
            raise unmergeable(name, f"with {key}, it {effect}")
    if not _REPEATABLE_START.fullmatch(start := str(settings.get("init_lora_weights")).lower()):
        raise unmergeable(name, f"init_lora_weights = {start[:60]!r} changed its base in training")
    return Adapter(repository, settings, weights)


def unmergeable(name: str, cause: str) -> KilnError:
    return KilnError(
        ErrorCode.UNSUPPORTED_ARCHITECTURE,
        f"The adapter in {name} ({CONFIG}) cannot be merged: {cause}. Save the tuned model whole, "
        "or export it yourself and name the .onnx file.",
    )
