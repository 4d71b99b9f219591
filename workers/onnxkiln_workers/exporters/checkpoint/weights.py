"""Choose one format of a checkpoint's weights, fetch it, and check that it is whole."""

import pickle
import re
import zipfile
from pathlib import Path

import torch
from safetensors import safe_open

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, first_line
from onnxkiln_workers.exporters.checkpoint.model_files import write_json
from onnxkiln_workers.exporters.checkpoint.repository import Repository, invalid_file, stays_inside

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
    ".onnx": "It has ONNX files: `onnxkiln rewrite` optimizes those.",
    ".h5": "It has TensorFlow weights: load them with from_tf=True and save the model again.",
    ".msgpack": "It has Flax weights: load them with from_flax=True and save the model again.",
}


def choose_weights(repository: Repository) -> str:
    """The weights file, or the index of the shards."""
    # `model.fp16.safetensors` serves only where there is no `model.safetensors`.
    variants = {_VARIANT.sub("", file): file for file in sorted(repository.files)}
    for name in _FORMATS:
        if name in repository.files:
            return name
        if name in variants:
            return variants[name]
    hints = (
        hint for end, hint in _INSTEAD.items() if any(f.endswith(end) for f in repository.files)
    )
    raise KilnError(
        ErrorCode.NO_WEIGHTS,
        f"{repository.name} has no model.safetensors or pytorch_model.bin, whole or in shards. "
        + next(hints, "Name a model saved with save_pretrained."),
    )


def stage_weights(repository: Repository, chosen: str, folder: Path) -> frozenset[str]:
    """Link the weights into `folder` under the usual names, and return the tensors' names."""
    name = _VARIANT.sub("", chosen)
    links = {chosen: name}
    if name.endswith(".index.json"):
        tensors = _weight_map(repository, chosen)
        # Numbered anew, so that no name from the index becomes a path here.
        suffix = Path(name.removesuffix(".index.json")).suffix
        links = {s: f"shard-{i}{suffix}" for i, s in enumerate(sorted(set(tensors.values())))}
        shards = {tensor: links[shard] for tensor, shard in tensors.items()}
        write_json(folder / name, {"metadata": {}, "weight_map": shards})
    repository.reserve(links)
    found: set[str] = set()
    for file, link in links.items():
        (folder / link).symlink_to(repository.fetch(file).resolve())
        found |= set(read_weights(folder / link, f"{file} in {repository.name}", names_only=True))
    if name.endswith(".index.json") and (lost := sorted(set(tensors) - found)):
        raise corrupt(f"The shards of {repository.name} lack {lost[0]}, which their index lists")
    return frozenset(found)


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


def read_weights(
    path: Path, label: str, names_only: bool = False
) -> dict[str, torch.Tensor | None]:
    """A pickle is read as weights only, so it can run no code."""
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise corrupt(f"{label} is a Git LFS pointer", "Run `git lfs pull` in its folder.")
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as stored:
                names = stored.keys()
                return {name: None if names_only else stored.get_tensor(name) for name in names}
        mapped = zipfile.is_zipfile(path)
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=mapped))
    except pickle.UnpicklingError as error:
        raise corrupt(
            f"{label} is damaged, or is a pickle of more than weights, which is never run",
            "Save the model again with save_pretrained.",
        ) from error
    except MemoryError:
        raise
    except Exception as error:
        raise corrupt(f"{label} is truncated or damaged ({first_line(error)})") from error


def corrupt(fault: str, advice: str = "Copy, upload or save the model again.") -> KilnError:
    return KilnError(ErrorCode.CORRUPT_WEIGHTS, f"{fault}. {advice}")
