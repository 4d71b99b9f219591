"""Load a staged checkpoint in fp32, and refuse it if any weight in use would be random."""

import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PretrainedConfig, PreTrainedModel

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, first_line
from onnxkiln_workers.exporters.checkpoint.architectures import installed_exporter
from onnxkiln_workers.exporters.checkpoint.repository import (
    corrupt,
    invalid_file,
    stays_inside,
    write_json,
)
from onnxkiln_workers.exporters.checkpoint.task_choice import missing_head

# How the model was last run, which is ours to decide. An attention implementation can also name
# code to download, and `transformers_weights` another file to read.
_RUN_SETTINGS = {
    *("_attn_implementation", "attn_implementation", "dtype", "torch_dtype", "torchscript"),
    *("output_attentions", "output_hidden_states", "return_dict", "transformers_weights"),
}
# Checkpoints often leave these out; only training reads them.
_TRAINING_ONLY = ("masked_spec_embed", "mask_token")


@dataclass(frozen=True)
class Leftovers:
    """Where a checkpoint and the class that loaded it differ."""

    unloaded: tuple[str, ...] = ()  # weights for which the class has no place
    random: tuple[str, ...] = ()  # of the class, which the checkpoint lacks


def leftovers_of(model: PreTrainedModel) -> Leftovers:
    return getattr(model, "checkpoint_leftovers", Leftovers())


def is_own_class(model: PreTrainedModel) -> bool:
    """Whether the checkpoint was saved from the class that now holds it."""
    return type(model).__name__ in (model.config.architectures or ())


@contextmanager
def quiet() -> Iterator[None]:
    """The libraries warn of tracing hazards and unused weights, which we check ourselves."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def load_config(
    name: str, settings: dict[str, Any], folder: Path, runs_code: bool = False
) -> PretrainedConfig:
    _refuse_local_backbone(name, settings)
    write_json(path := folder / "config.json", _without_run_settings(settings))
    if runs_code:  # No other file names code.
        path.write_text(json.dumps(_without_run_settings(settings)))
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=runs_code)
    except Exception as error:
        cause = first_line(error).replace(str(folder), name)
        raise invalid_file(name, "config.json", f"is not valid ({cause})") from error


def _refuse_local_backbone(name: str, settings: dict[str, Any]) -> None:
    """transformers and timm take a backbone's name for a path, where there is one."""
    backbone = settings.get("backbone")
    if isinstance(backbone, str):
        path = backbone.removeprefix("local-dir:")
        if path != backbone or not stays_inside(path) or os.path.lexists(path):
            raise invalid_file(name, "config.json", f"names {backbone!r}, outside its folder")
    for inner in settings.values():
        if isinstance(inner, dict):
            _refuse_local_backbone(name, inner)


def _without_run_settings(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {
        key: _without_run_settings(value)
        if key.endswith(("config", "coder")) and isinstance(value, dict)
        else value
        for key, value in settings.items()
        if key not in _RUN_SETTINGS
    }
    # The checkpoint holds its backbone's weights; this would download others first.
    return kept | (
        {"use_pretrained_backbone": False} if kept.get("use_pretrained_backbone") else {}
    )


def load_model(
    name: str,
    folder: Path,
    config: PretrainedConfig,
    task: str,
    model_class: Any,
    *,
    head_from_embeddings: bool = False,
    eager: bool = False,
) -> PreTrainedModel:
    """With SDPA attention where the architecture has it, which is transformers' own default."""
    try:
        model, loaded = model_class.from_pretrained(
            folder,
            config=config,
            torch_dtype=torch.float32,
            weights_only=True,
            **({"attn_implementation": "eager"} if eager else {}),
            local_files_only=True,
            ignore_mismatched_sizes=True,  # They come back in a list, and are refused below.
            output_loading_info=True,
        )
    except MemoryError:
        raise
    except ImportError as error:
        raise KilnError(
            ErrorCode.UNSUPPORTED_ARCHITECTURE,
            f"{name} needs a package that is not installed ({first_line(error)}). Install it "
            "beside onnxkiln.",
        ) from error
    except Exception as error:
        cause = first_line(error).replace(str(folder), name)
        raise invalid_file(name, "config.json", f"describes no loadable model ({cause})") from error

    missing = set(loaded["missing_keys"])
    if head_from_embeddings and hasattr(model, "lm_head"):
        model.lm_head.weight.data = model.get_input_embeddings().weight.data.clone()
        missing.discard("lm_head.weight")
    if mismatched := loaded["mismatched_keys"]:
        key = min(each if isinstance(each, str) else each[0] for each in mismatched)
        raise corrupt(f"In {name}, {key} has another shape than config.json describes")
    _refuse_random_weights(name, model, task, missing)
    model.checkpoint_leftovers = Leftovers(
        tuple(sorted(loaded["unexpected_keys"])), tuple(sorted(missing))
    )
    if model.can_generate() and installed_exporter() == "optimum":
        # Older checkpoints keep generation settings in the config; take those `generate` would.
        model.generation_config = model._prepare_generation_config(None)[0]
    return model.float().eval()


def save_configs(model: PreTrainedModel, folder: Path) -> None:
    """The config and the generation config, as Optimum's loader expects them."""
    config = deepcopy(model.config)
    if model.can_generate():
        # Loading has moved them to the generation config; left here, they would override it.
        if installed_exporter() == "optimum":
            for name in config._get_non_default_generation_parameters():
                setattr(config, name, None)
        # `save_pretrained` would refuse settings that `generate` only warns about.
        write_json(
            folder / "generation_config.json", json.loads(model.generation_config.to_json_string())
        )
    write_json(folder / "config.json", json.loads(config.to_json_string()))


def _refuse_random_weights(name: str, model: PreTrainedModel, task: str, missing: set[str]) -> None:
    weights = dict(model.named_parameters(remove_duplicate=False))
    pooled = task.endswith("classification") or task == "multiple-choice"
    random = sorted(
        key
        for key in missing & set(weights)
        if not key.endswith(_TRAINING_ONLY) and (pooled or "pooler" not in key.split("."))
    )
    if not random:
        return
    body = {id(weight) for weight in model.base_model.parameters()}
    lost = [key for key in random if id(weights[key]) in body and ".pooler." not in key]
    if lost and (len(lost) == len(random) or len(lost) > len(body) / 2):
        raise corrupt(f"{name} lacks {len(lost)} of its architecture's weights, such as {lost[0]}")
    head = next(key for key in random if key not in lost)
    raise missing_head(name, task, f"it lacks {head}")
