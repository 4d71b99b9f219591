"""What a checkpoint's config and list of files decide, before any weights or model library."""

import re
from dataclasses import dataclass
from typing import Any

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, first_line
from onnxkiln_workers.contract.request import Exporter, OptimizeRequest, check_logits
from onnxkiln_workers.exporters.checkpoint.adapter import (
    Adapter,
    has_adapter,
    read_adapter,
    unmergeable,
)
from onnxkiln_workers.exporters.checkpoint.architectures import (
    FEATURES,
    MISFIT,
    architecture_of,
    check_architecture,
    foreign_preprocessor,
    needs_remote_code,
    own_classes,
)
from onnxkiln_workers.exporters.checkpoint.extra_files import check_extra_files
from onnxkiln_workers.exporters.checkpoint.repository import (
    Repository,
    corrupt,
    invalid_file,
    stays_inside,
)
from onnxkiln_workers.exporters.checkpoint.sentence_stack import (
    Stack,
    choose_stack,
    encoder_folder,
    read_modules,
)
from onnxkiln_workers.exporters.checkpoint.task_choice import choose_task
from onnxkiln_workers.exporters.checkpoint.transformers5.config import translate_config
from onnxkiln_workers.targets import target_for

# In order of preference.
_FORMATS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_INDEX = ".safetensors.index.json"
_VARIANT = re.compile(r"\.(fp32|fp16|bf16)(?=\.)")
_INSTEAD = {
    ".gguf": "It has GGUF files: name the model that they were converted from.",
    ".h5": "It has TensorFlow weights: load them with from_tf=True and save the model again.",
    ".msgpack": "It has Flax weights: load them with from_flax=True and save the model again.",
}
_PREPROCESSORS = {"tokenizer_config.json", "preprocessor_config.json", "processor_config.json"}


@dataclass(frozen=True)
class Weights:
    file: str  # or the index of the shards
    shards: dict[str, str]  # by tensor; empty for a whole file

    @property
    def usual_name(self) -> str:
        whole = "model.safetensors" if ".safetensors" in self.file else "pytorch_model.bin"
        return f"{whole}.index.json" if self.shards else whole

    @property
    def files(self) -> list[str]:
        return sorted(set(self.shards.values())) or [self.file]


@dataclass(frozen=True)
class Inspection:
    # The model that the request names: where its config.json or its adapter lies.
    repository: Repository
    # Where the weights lie. It differs only for an adapter that names its base.
    base: Repository
    # The content of config.json, translated where transformers 4 will read it.
    settings: dict[str, Any]
    task: str
    weights: Weights
    fp32_bytes: int
    adapter: Adapter | None
    # None also where the request names another task than the modules serve.
    stack: Stack | None
    notes: list[str]
    # Whether the model's class is the repository's own, and trusted.
    runs_code: bool
    # The class of a tokenizer or processor that is its own. That one is never loaded.
    own_preprocessor: str | None


def inspect_checkpoint(
    whole: Repository,
    request: OptimizeRequest,
    exporter: Exporter = "optimum",
    misfit: bool = False,
) -> Inspection:
    modules = read_modules(whole)
    repository = base = encoder_folder(whole, modules)
    stack = choose_stack(whole, modules, request.task)
    notes = check_extra_files(repository, request.task)
    if len(modules) > 1 and not stack:
        notes.append("The modules in modules.json serve another task, and are not kept.")
    if (adapter := read_adapter(repository)) and not _weights_file(repository):
        base = adapter.open_base()
        notes += check_extra_files(base, request.task)
        if not modules and "modules.json" in base.files:
            notes.append(_without_base_modules(repository, base, request.task))
        if has_adapter(base):
            if not _weights_file(base):
                raise unmergeable(repository.name, f"its base {base.name} is an adapter too")
            notes.append(f"This adapter takes the place of the one that lies in {base.name}.")
    # An adapter's own config has its labels.
    own = _read_config(repository if "config.json" in repository.files else base)
    own |= {MISFIT: True} if misfit else {}
    name = repository.name
    # An adapter's base is another commit than the one that is trusted.
    is_trusted = request.trust_remote_code and exporter == "traced" and not adapter
    check_architecture(base.name, own, exporter, is_trusted)
    if base is not repository and "config.json" in repository.files:
        check_architecture(base.name, _read_config(base), exporter)
    try:
        settings = translate_config(own) if exporter == "optimum" else own
    except (AttributeError, KeyError, TypeError) as error:  # a setting of the wrong type
        raise invalid_file(name, "config.json", f"is not valid ({first_line(error)})") from error
    requested = stack.task if stack else request.task
    architecture = architecture_of(settings, exporter)
    if adapter and (tuned := adapter.tuned_class(architecture, settings, requested)):
        settings["architectures"] = tuned
    if stack:
        stack.check_activations(settings)
    embeds = bool(stack and stack.task == FEATURES)
    task = choose_task(repository, architecture, settings, requested, embeds)
    check_logits(request.logits, task)
    target_for(request).admit(task, settings["model_type"])

    weights = _named_weights(base) or choose_weights(base)
    variant = _VARIANT.search(weights.file)
    dtype = variant[1] if variant else settings.get("dtype") or settings.get("torch_dtype")
    widening = 2 if dtype in ("fp16", "bf16", "float16", "bfloat16") else 1
    fp32_bytes = widening * base.reserve(weights.files)
    if adapter:
        fp32_bytes += repository.reserve([adapter.weights])
    own_preprocessor = check_preprocessors(repository, exporter, is_trusted)
    if base is not repository:
        check_preprocessors(base, exporter)
    return Inspection(
        *(repository, base, settings, task, weights, fp32_bytes, adapter, stack, notes),
        runs_code=bool(own_classes(settings, exporter)),
        own_preprocessor=own_preprocessor,
    )


def check_preprocessors(
    place: Repository, exporter: Exporter, is_trusted: bool = False
) -> str | None:
    """The class of its own that its tokenizer or processor needs. Raises unless that is trusted."""
    for file in sorted(_PREPROCESSORS & place.files):
        if foreign := foreign_preprocessor(place.read_json(file), exporter):
            if not is_trusted:
                raise needs_remote_code(place.name, foreign)
            return foreign
    return None


def has_weights(whole: Repository) -> bool:
    repository = encoder_folder(whole, read_modules(whole))
    return _weights_file(repository) is not None or has_adapter(repository)


def _without_base_modules(adapter: Repository, base: Repository, requested: str | None) -> str:
    """Returns a note. Only who names a task asks for the model without them."""
    if not requested:
        raise KilnError(
            ErrorCode.UNSUPPORTED_ARCHITECTURE,
            f"The adapter in {adapter.place} has no modules.json, but its base {base.name} has "
            "one, whose modules would be lost. To keep them, copy that file, the modules' folders "
            "and the sentence-transformers settings beside the adapter. For the model without "
            "them, name a task.",
        )
    return f"The modules in the modules.json of the base {base.name} are not kept."


def _named_weights(repository: Repository) -> Weights | None:
    """transformers loads the file that the config names, whatever else is there."""
    has_config = "config.json" in repository.files
    file = repository.read_json("config.json").get("transformers_weights") if has_config else None
    if not file:
        return None
    if str(file) not in repository.files or not file.endswith((".safetensors", _INDEX)):
        fault = f"names {str(file)[:200]!r} in transformers_weights, which is none of its weights"
        raise invalid_file(repository.name, "config.json", fault)
    return Weights(file, _weight_map(repository, file) if file.endswith(_INDEX) else {})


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


def _read_config(repository: Repository) -> dict[str, Any]:
    if "config.json" in repository.files:
        return repository.read_json("config.json")
    if "model_index.json" in repository.files:
        fault = "is a diffusers pipeline. Name a transformers model."
    elif inner := sorted(
        f for f in repository.files if f.endswith(("/config.json", "/adapter_config.json"))
    ):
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
