"""Read a sentence-transformers model's `modules.json`, without importing that library."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, first_line
from onnxkiln_workers.exporters.checkpoint.architectures import needs_remote_code
from onnxkiln_workers.exporters.checkpoint.model_files import write_json
from onnxkiln_workers.exporters.checkpoint.repository import Repository, invalid_file, stays_inside
from onnxkiln_workers.exporters.checkpoint.sentence_head import POOLINGS, Normalize, SentenceHead
from onnxkiln_workers.exporters.checkpoint.weights import choose_weights, read_weights

# Older configs have a flag for each pooling; their outputs are joined in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_AFTER_POOLING = {"Dense", "Dropout", "LayerNorm", "Normalize"}


@dataclass(frozen=True)
class Module:
    name: str
    type: str
    path: str

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


def read_modules(repository: Repository) -> list[Module]:
    """Empty for any other model."""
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


def embeds_sentences(modules: list[Module]) -> bool:
    return any(module.kind == "Pooling" for module in modules)


def stage_sentence_head(
    repository: Repository, modules: list[Module], folder: Path
) -> tuple[SentenceHead, list[str]]:
    """Build the head and write the modules' files into `folder`. Also returns notes."""
    for index, module in enumerate(modules):
        if not module.type.startswith("sentence_transformers."):
            raise needs_remote_code(repository.name, module.type)
        if module.kind not in ({"Transformer"}, {"Pooling"}, _AFTER_POOLING)[min(index, 2)]:
            raise _unsupported(repository, f"the module {module.kind} at position {index}")

    listed = [{"idx": 0, "name": modules[0].name, "path": "", "type": modules[0].type}]
    poolings, layers, notes = [], [], []
    for index, module in enumerate(modules[1:], 1):
        source, target = repository.below(module.path), folder / f"{index}_{module.kind}"
        listed.append({"idx": index, "name": module.name, "path": target.name, "type": module.type})
        settings = {} if module.kind == "Normalize" else source.read_json("config.json")
        # Also where it is empty: a folder with no file would be lost in a zip or on the Hub.
        target.mkdir()
        write_json(target / "config.json", settings)
        if module.kind == "Pooling":
            poolings = _poolings(repository, settings)
            if settings.get("include_prompt") is False:
                notes.append(
                    "The model leaves a prompt's tokens out of its pooling. `sentence_embedding` "
                    "pools every unmasked token, so use SentenceTransformer when there is a prompt."
                )
        elif module.kind != "Dropout":
            layers.append(_layer(source, module, settings, target))
    write_json(folder / "modules.json", listed)
    return SentenceHead(poolings, layers).eval().requires_grad_(False), notes


def _poolings(repository: Repository, settings: dict[str, Any]) -> list[str]:
    flagged = [name for flag, name in _POOLING_FLAGS.items() if settings.get(flag)]
    names = settings.get("pooling_mode") or flagged or "mean"
    names = names if isinstance(names, list) else [names]
    if unknown := [name for name in names if str(name) not in POOLINGS]:
        raise _unsupported(repository, f"the pooling {unknown[0]!r}")
    return names


def _layer(
    source: Repository, module: Module, settings: dict[str, Any], target: Path
) -> torch.nn.Module:
    if module.kind == "Normalize":
        return Normalize()
    for key in ("module_input_name", "module_output_name"):
        if settings.get(key) not in (None, "sentence_embedding"):
            raise _unsupported(source, f"a {module.kind} module with {key} = {settings[key]!r}")
    file = choose_weights(source)
    copy = target / f"source{Path(file).suffix}"  # A cached file's own name has no suffix.
    copy.symlink_to(source.fetch(file).resolve())
    weights = read_weights(copy, f"{module.path}/{file} in {source.name}")
    copy.unlink()
    layer = torch.nn.Sequential()
    try:
        if module.kind == "LayerNorm":
            layer.add_module("norm", torch.nn.LayerNorm(settings["dimension"]))
        else:
            sizes = settings["in_features"], settings["out_features"]
            layer.add_module("linear", torch.nn.Linear(*sizes, bias=settings.get("bias", True)))
            layer.add_module("activation_function", _activation(source, settings))
        layer.load_state_dict(weights)
    except (KeyError, TypeError, RuntimeError) as error:
        fault = f"does not fit its weights ({first_line(error)})"
        raise invalid_file(source.name, f"{module.path}/config.json", fault) from error
    save_file(layer.state_dict(), target / "model.safetensors")
    return layer


def _activation(source: Repository, settings: dict[str, Any]) -> torch.nn.Module:
    """The config names a Python class; only PyTorch's own activations are looked up."""
    path = str(settings.get("activation_function", "torch.nn.Tanh"))
    name = path.rpartition(".")[2]
    if path.startswith("torch.nn.") and name in (*torch.nn.modules.activation.__all__, "Identity"):
        return getattr(torch.nn, name)()
    raise needs_remote_code(source.name, path)


def _unsupported(repository: Repository, what: str) -> KilnError:
    return KilnError(
        ErrorCode.UNSUPPORTED_ARCHITECTURE,
        f"{repository.name} is a sentence-transformers model with {what}, which cannot be "
        "exported. To export its encoder alone, name a copy of its folder without modules.json.",
    )
