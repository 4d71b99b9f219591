"""What a checkpoint's config and list of files decide, before any weights or model library."""

import re
from dataclasses import dataclass
from typing import Any

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, first_line
from onnxkiln_workers.contract.request import OptimizeRequest, check_logits
from onnxkiln_workers.exporters.checkpoint.architectures import (
    FEATURES,
    check_architecture,
    check_preprocessor_class,
    needs_remote_code,
)
from onnxkiln_workers.exporters.checkpoint.repository import (
    Repository,
    corrupt,
    invalid_file,
    stays_inside,
)
from onnxkiln_workers.exporters.checkpoint.task_choice import choose_task
from onnxkiln_workers.exporters.checkpoint.transformers5.config import translate_config

# In order of preference.
_FORMATS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_VARIANT = re.compile(r"\.(fp32|fp16|bf16)(?=\.)")
_INSTEAD = {
    "adapter_config.json": "It is a PEFT adapter: merge it into its base model and save that.",
    ".gguf": "It has GGUF files: name the model that they were converted from.",
    ".h5": "It has TensorFlow weights: load them with from_tf=True and save the model again.",
    ".msgpack": "It has Flax weights: load them with from_flax=True and save the model again.",
}
_AFTER_POOLING = {"Dense", "Dropout", "LayerNorm", "Normalize"}
_PREPROCESSORS = {"tokenizer_config.json", "preprocessor_config.json", "processor_config.json"}


@dataclass(frozen=True)
class Module:
    name: str
    type: str
    path: str

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


@dataclass(frozen=True)
class Weights:
    file: str  # or the index of the shards
    shards: dict[str, str]  # by tensor; empty for a whole file

    @property
    def usual_name(self) -> str:
        return _VARIANT.sub("", self.file)

    @property
    def files(self) -> list[str]:
        return sorted(set(self.shards.values())) or [self.file]


@dataclass(frozen=True)
class Inspection:
    # Where config.json lies.
    repository: Repository
    # Its content, translated for transformers 4.
    settings: dict[str, Any]
    task: str
    weights: Weights
    fp32_bytes: int
    modules: list[Module]
    has_sentence_head: bool


def inspect_checkpoint(whole: Repository, request: OptimizeRequest) -> Inspection:
    modules = _read_modules(whole)
    repository = _encoder_folder(whole, modules)
    name, settings = repository.name, _read_config(repository)
    check_architecture(name, settings)
    try:
        settings = translate_config(settings)
    except (AttributeError, KeyError, TypeError) as error:  # a setting of the wrong type
        raise invalid_file(name, "config.json", f"is not valid ({first_line(error)})") from error
    embeds = any(module.kind == "Pooling" for module in modules)
    task = choose_task(repository, settings, request.task, embeds)
    check_logits(request.logits, task)
    if has_head := embeds and task == FEATURES:
        _check_modules(whole, modules)

    weights = choose_weights(repository)
    variant = _VARIANT.search(weights.file)
    dtype = variant[1] if variant else settings.get("dtype") or settings.get("torch_dtype")
    widening = 2 if dtype in ("fp16", "bf16", "float16", "bfloat16") else 1
    fp32_bytes = widening * repository.reserve(weights.files)
    for file in sorted(_PREPROCESSORS & repository.files):
        check_preprocessor_class(name, repository.read_json(file))
    return Inspection(repository, settings, task, weights, fp32_bytes, modules, has_head)


def has_weights(whole: Repository) -> bool:
    return _weights_file(_encoder_folder(whole, _read_modules(whole))) is not None


def choose_weights(repository: Repository) -> Weights:
    if file := _weights_file(repository):
        return Weights(file, _weight_map(repository, file) if file.endswith(".json") else {})
    hints = (
        hint for end, hint in _INSTEAD.items() if any(f.endswith(end) for f in repository.files)
    )
    raise KilnError(
        ErrorCode.NO_WEIGHTS,
        f"{repository.place} has no model.safetensors or pytorch_model.bin, whole or in shards. "
        + next(hints, "Name a model saved with save_pretrained, or an ONNX graph."),
    )


def _read_modules(repository: Repository) -> list[Module]:
    """A sentence-transformers model's; empty for any other."""
    if "modules.json" not in repository.files:
        return []
    modules = []
    for index, entry in enumerate(repository.read_json("modules.json", list)):
        if not isinstance(entry, dict) or "type" not in entry:
            raise invalid_file(repository.name, "modules.json", "lists a module with no type")
        if not stays_inside(path := str(entry.get("path") or "")):
            raise invalid_file(
                repository.name, "modules.json", f"names {path!r}, outside its folder"
            )
        modules.append(Module(str(entry.get("name", index)), str(entry["type"]), path))
    return modules


def _check_modules(repository: Repository, modules: list[Module]) -> None:
    for index, module in enumerate(modules):
        if not module.type.startswith("sentence_transformers."):
            raise needs_remote_code(repository.name, module.type)
        if module.kind not in ({"Transformer"}, {"Pooling"}, _AFTER_POOLING)[min(index, 2)]:
            raise unsupported_module(repository, f"the module {module.kind} at position {index}")


def unsupported_module(repository: Repository, what: str) -> KilnError:
    return KilnError(
        ErrorCode.UNSUPPORTED_ARCHITECTURE,
        f"{repository.name} is a sentence-transformers model with {what}, which cannot be "
        "exported. To export its encoder alone, name a copy of its folder without modules.json.",
    )


def _encoder_folder(whole: Repository, modules: list[Module]) -> Repository:
    """Early sentence-transformers models keep their encoder in a folder of its own."""
    return whole.below(modules[0].path) if modules else whole


def _read_config(repository: Repository) -> dict[str, Any]:
    if "config.json" in repository.files:
        return repository.read_json("config.json")
    if "model_index.json" in repository.files:
        fault = "is a diffusers pipeline. Name a transformers model."
    elif inner := sorted(f for f in repository.files if f.endswith("/config.json")):
        fault = (
            f"has no config.json at its top, but has {repository.prefix}{inner[0]}. Name a folder "
            "like that one with --subfolder (subfolder in a request)."
        )
    else:
        choose_weights(repository)  # Where it has none either, that error says more.
        fault = "has no config.json. Name a transformers model saved with save_pretrained."
    raise KilnError(ErrorCode.UNSUPPORTED_ARCHITECTURE, f"{repository.place} {fault}")


def _weights_file(repository: Repository) -> str | None:
    # `model.fp16.safetensors` serves only where there is no `model.safetensors`.
    variants = {_VARIANT.sub("", file): file for file in sorted(repository.files)}
    name = next((name for name in _FORMATS if name in variants), "")
    return name if name in repository.files else variants.get(name)


def _weight_map(repository: Repository, index: str) -> dict[str, str]:
    tensors = repository.read_json(index).get("weight_map")
    if not tensors or not isinstance(tensors, dict):
        raise invalid_file(repository.name, index, "has no weight_map")
    for shard in tensors.values():
        if not isinstance(shard, str) or not stays_inside(shard):
            raise invalid_file(repository.name, index, f"names {shard!r}, outside its folder")
        if shard not in repository.files:
            raise corrupt(f"{repository.name} lacks the shard {shard}")
    return tensors
