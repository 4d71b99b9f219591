"""What modules.json and its settings decide. sentence-transformers is not imported.

That library imports the classes that these files name, and hands their settings to transformers.
So only what is known to be its own, and harmless, gets past here.
"""

import re
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.task_names import canonical_task
from onnxkiln_workers.exporters.checkpoint.architectures import FEATURES, needs_remote_code
from onnxkiln_workers.exporters.checkpoint.repository import Repository, invalid_file, stays_inside

SETTINGS = "config_sentence_transformers.json"
# What a request may call the task of each class, whichever head its encoder has.
_LIBRARY_TASKS = {
    "SentenceTransformer": FEATURES,
    "SparseEncoder": FEATURES,
    "CrossEncoder": "text-classification",
}
_ENCODER_TASKS = {
    "feature-extraction": FEATURES,
    "sequence-classification": "text-classification",
    "fill-mask": "fill-mask",
    "text-generation": "text-generation",
}
# The library's first releases had a class for each architecture, where it now has Transformer.
EARLY_ENCODERS = set("BERT RoBERTa DistilBERT CamemBERT ALBERT XLMRoBERTa XLNet".split())
_ENCODER_SETTINGS = [
    f"sentence_{name}_config.json"
    for name in "bert roberta distilbert camembert albert xlm-roberta xlnet".split()
]
_ENCODERS = {"Transformer", "MLMTransformer", *EARLY_ENCODERS}
_AFTER_POOLING = {"Dense", "Dropout", "LayerNorm", "Normalize"}
_LATER = {"Pooling", "SpladePooling", "SparseAutoEncoder", "LogitScore", *_AFTER_POOLING}
WITH_WEIGHTS = {"Dense", "LayerNorm", "SparseAutoEncoder"}
# Of the arguments for `from_pretrained`. The library ignores the first, and exports are in fp32.
_IGNORED = {"trust_remote_code", "dtype", "torch_dtype"}
_TOKENIZER_ARGUMENTS = {
    *("model_max_length", "padding_side", "truncation_side", "do_lower_case", "use_fast"),
    *("add_prefix_space", "add_bos_token", "add_eos_token", "pad_token"),
}
_ARGUMENTS: dict[str, Set[str]] = {
    **dict.fromkeys(("model_args", "model_kwargs", "config_args", "config_kwargs"), frozenset()),
    **dict.fromkeys(("tokenizer_args", "processor_kwargs"), _TOKENIZER_ARGUMENTS),
}
_ACTIVATION = re.compile(r"torch\.nn\.(modules\.(activation|linear)\.)?[A-Z]\w*")


@dataclass(frozen=True)
class Module:
    name: str
    type: str
    path: str
    # The arguments of `encode` that it is given.
    kwargs: list[str] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


@dataclass(frozen=True)
class Stack:
    repository: Repository
    library: str  # the class that loads it
    task: str  # of its encoder
    modules: list[Module]
    settings: dict[str, Any]
    encoder_settings: dict[str, Any]
    # Of each module after the encoder.
    module_settings: list[dict[str, Any]]

    @property
    def reads_text(self) -> bool:
        modalities = self.encoder_settings.get("modality_config") or ("text",)
        return "text" in modalities or "message" in modalities

    @property
    def has_sentence_head(self) -> bool:
        """Whether its modules also go into the graph."""
        kinds = [module.kind for module in self.modules[1:]]
        features = {
            settings.get(key)
            for settings in self.module_settings
            for key in ("module_input_name", "module_output_name")
        }
        return (
            self.task == FEATURES
            and self.reads_text
            and kinds[:1] == ["Pooling"]
            and set(kinds[1:]) <= _AFTER_POOLING
            and features <= {None, "sentence_embedding"}
        )

    def check_activations(self, config: dict[str, Any]) -> None:
        """Each names a class, which the library imports and calls."""
        early = config.get("sentence_transformers")
        for path in (
            self.settings.get("activation_fn"),
            config.get("sbert_ce_default_activation_function"),
            early.get("activation_fn") if isinstance(early, dict) else None,
            *(
                settings.get("activation_function")
                for module, settings in zip(self.modules[1:], self.module_settings, strict=True)
                if module.kind == "Dense"
            ),
        ):
            if path is not None and not _ACTIVATION.fullmatch(str(path)):
                raise needs_remote_code(self.repository.name, str(path)[:200])


def read_modules(repository: Repository) -> list[Module]:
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
        name, kwargs = str(entry.get("name", index)), entry.get("kwargs") or []
        modules.append(Module(name, str(entry["type"]), path, kwargs))
    return modules


def encoder_folder(whole: Repository, modules: list[Module]) -> Repository:
    """Early sentence-transformers models keep their encoder in a folder of its own."""
    return whole.below(modules[0].path) if modules else whole


def choose_stack(whole: Repository, modules: list[Module], requested: str | None) -> Stack | None:
    """None where there are no modules, or the request names a task that they do not serve."""
    if not modules:
        return None
    settings = whole.read_json(SETTINGS) if SETTINGS in whole.files else {}
    library = str(settings.get("model_type", "SentenceTransformer"))
    encoder = encoder_folder(whole, modules)
    found = (encoder.read_json(file) for file in _ENCODER_SETTINGS if file in encoder.files)
    own: dict[str, Any] = next(filter(None, found), {})
    usual = "fill-mask" if modules[0].kind == "MLMTransformer" else "feature-extraction"
    task = _ENCODER_TASKS.get(named := str(own.get("transformer_task", usual)))
    if requested and canonical_task(requested) not in (task, _LIBRARY_TASKS.get(library)):
        return None
    for index, module in enumerate(modules):
        if not module.type.startswith("sentence_transformers."):
            raise needs_remote_code(whole.name, module.type)
        if module.kind not in (_LATER if index else _ENCODERS):
            raise unsupported_module(whole, f"the module {module.kind} at position {index}")
    if library not in _LIBRARY_TASKS:
        raise unsupported_module(whole, f"model_type = {library[:60]!r} in {SETTINGS}")
    if task is None:
        raise unsupported_module(whole, f"transformer_task = {named[:60]!r}")
    later = [_module_settings(whole, module) for module in modules[1:]]
    return Stack(whole, library, task, modules, settings, _checked(whole, own), later)


def unsupported_module(repository: Repository, what: str) -> KilnError:
    return KilnError(
        ErrorCode.UNSUPPORTED_ARCHITECTURE,
        f"{repository.name} is a sentence-transformers model with {what}, which cannot be "
        "exported. To export its encoder alone, name a copy of its folder without modules.json.",
    )


def _module_settings(whole: Repository, module: Module) -> dict[str, Any]:
    if module.kind == "Normalize" and not (
        module.path and "config.json" in whole.below(module.path).files
    ):
        return {}
    return whole.below(module.path).read_json("config.json")


def _checked(whole: Repository, settings: dict[str, Any]) -> dict[str, Any]:
    """The encoder's settings, without those that make no difference."""
    kept = dict(settings)
    if kept.pop("tokenizer_name_or_path", None):
        raise unsupported_module(whole, "another model's tokenizer (tokenizer_name_or_path)")
    for key in _ARGUMENTS.keys() & kept.keys():
        if not isinstance(arguments := kept.pop(key) or {}, dict):
            raise invalid_file(whole.name, _ENCODER_SETTINGS[0], f"has no object as {key}")
        if unknown := sorted(arguments.keys() - _IGNORED - _ARGUMENTS[key]):
            raise unsupported_module(whole, f"{unknown[0][:60]!r} in its encoder's {key}")
        kept[key] = {name: value for name, value in arguments.items() if name not in _IGNORED}
    if not isinstance(modalities := kept.get("modality_config", {}), dict):
        raise invalid_file(whole.name, _ENCODER_SETTINGS[0], "has no object as modality_config")
    for call in modalities.values():
        used = (
            (call.get("method"), call.get("method_output_name")) if isinstance(call, dict) else ()
        )
        if used not in (("forward", "last_hidden_state"), ("forward", "logits")):
            raise unsupported_module(whole, f"{str(call)[:120]} in its modality_config")
    return kept
