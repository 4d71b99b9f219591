"""Fetch a checkpoint's weights, and check that they are whole."""

import pickle
import zipfile
from pathlib import Path

import torch
from safetensors import safe_open

from onnxkiln_workers.contract.errors import first_line
from onnxkiln_workers.exporters.checkpoint.inspection import Weights
from onnxkiln_workers.exporters.checkpoint.repository import Repository, corrupt, write_json


def stage_weights(repository: Repository, weights: Weights, folder: Path) -> frozenset[str]:
    """Link the weights into `folder` under the usual names, and return the tensors' names."""
    links = {weights.file: weights.usual_name}
    if weights.shards:
        # Numbered anew, so that no name from the index becomes a path here.
        suffix = Path(weights.usual_name.removesuffix(".index.json")).suffix
        links = {file: f"shard-{i}{suffix}" for i, file in enumerate(weights.files)}
        shards = {tensor: links[shard] for tensor, shard in weights.shards.items()}
        write_json(folder / weights.usual_name, {"metadata": {}, "weight_map": shards})
    found: set[str] = set()
    for file, link in links.items():
        (folder / link).symlink_to(repository.fetch(file).resolve())
        found |= set(read_weights(folder / link, f"{file} in {repository.name}", names_only=True))
    if lost := sorted(set(weights.shards) - found):
        raise corrupt(f"The shards of {repository.name} lack {lost[0]}, which their index lists")
    return frozenset(found)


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
