"""Stage the files of a sentence-transformers model's modules, which go into the artifact."""

from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from onnxkiln_workers.exporters.checkpoint.inspection import choose_weights
from onnxkiln_workers.exporters.checkpoint.repository import Repository, write_json
from onnxkiln_workers.exporters.checkpoint.sentence_stack import (
    EARLY_ENCODERS,
    SETTINGS,
    WITH_WEIGHTS,
    Module,
    Stack,
)
from onnxkiln_workers.exporters.checkpoint.weights import read_weights


def stage_modules(stack: Stack, folder: Path) -> None:
    """With the encoder at the top, and with no pickle."""
    for path in folder.glob("sentence_*_config.json"):
        path.unlink()
    for file, settings in (
        ("sentence_bert_config.json", stack.encoder_settings),
        (SETTINGS, stack.settings),
    ):
        if settings:
            write_json(folder / file, settings)
    listed = [_entry(0, stack.modules[0], "")]
    for index, module in enumerate(stack.modules[1:], 1):
        target = module_folder(folder, index, module)
        listed.append(_entry(index, module, target.name))
        target.mkdir()
        # Also where it is empty: a folder with no file would be lost in a zip or on the Hub.
        write_json(target / "config.json", stack.module_settings[index - 1])
        if module.kind in WITH_WEIGHTS:
            _stage_weights(stack.repository.below(module.path), target)
    write_json(folder / "modules.json", listed)


def module_folder(folder: Path, index: int, module: Module) -> Path:
    return folder / f"{index}_{module.kind}"


def _entry(index: int, module: Module, path: str) -> dict[str, Any]:
    is_early = module.kind in EARLY_ENCODERS
    kind = "sentence_transformers.models.Transformer" if is_early else module.type
    entry = {"idx": index, "name": module.name, "path": path, "type": kind}
    return entry | ({"kwargs": module.kwargs} if module.kwargs else {})


def _stage_weights(source: Repository, target: Path) -> None:
    file = choose_weights(source).file
    link = target / f"source{Path(file).suffix}"  # A cached file's own name has no suffix.
    link.symlink_to(source.fetch(file).resolve())
    weights = read_weights(link, f"{source.prefix}{file} in {source.name}")
    link.unlink()
    tensors = {name: t.clone().contiguous() for name, t in weights.items() if t is not None}
    save_file(tensors, target / "model.safetensors")
