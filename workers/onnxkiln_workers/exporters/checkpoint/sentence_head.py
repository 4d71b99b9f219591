"""What sentence-transformers does after the encoder: pooling, dense layers and normalisation."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from onnxkiln_workers.contract.errors import first_line
from onnxkiln_workers.exporters.checkpoint.architectures import needs_remote_code
from onnxkiln_workers.exporters.checkpoint.module_files import module_folder
from onnxkiln_workers.exporters.checkpoint.repository import Repository, invalid_file
from onnxkiln_workers.exporters.checkpoint.sentence_stack import Module, Stack, unsupported_module

# Older configs have a flag for each pooling; their outputs are joined in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# Keeps a row with no real token from dividing by zero.
_LEAST_COUNT = 1e-9


def _weighted_mean(hidden: Tensor, weights: Tensor) -> Tensor:
    return (hidden * weights).sum(1) / weights.sum(1).clamp(min=_LEAST_COUNT)


def _pick(hidden: Tensor, scores: Tensor) -> Tensor:
    """Each row's token with the highest score, the first of them if several share it."""
    return hidden.gather(1, scores.argmax(1, keepdim=True).expand(-1, 1, hidden.shape[-1]))[:, 0]


def _positions(mask: Tensor) -> Tensor:
    return torch.ones_like(mask).cumsum(1) * mask


# (hidden [batch, length, width], mask [batch, length, 1]) -> [batch, width]
POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": _pick,
    "max": lambda hidden, mask: hidden.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": lambda hidden, mask: _weighted_mean(hidden, mask) * mask.sum(1).sqrt(),
    "weightedmean": lambda hidden, mask: _weighted_mean(hidden, _positions(mask)),
    "lasttoken": lambda hidden, mask: _pick(hidden, _positions(mask)),
}


class Normalize(torch.nn.Module):
    def forward(self, embedding: Tensor) -> Tensor:
        return torch.nn.functional.normalize(embedding, dim=1)


class SentenceHead(torch.nn.Module):
    def __init__(self, poolings: Sequence[str], layers: Sequence[torch.nn.Module]) -> None:
        super().__init__()
        self.poolings = tuple(poolings)
        self.layers = torch.nn.Sequential(*layers)

    def forward(self, last_hidden_state: Tensor, attention_mask: Tensor) -> Tensor:
        mask = attention_mask.unsqueeze(-1).to(last_hidden_state.dtype)
        pooled = [POOLINGS[name](last_hidden_state, mask) for name in self.poolings]
        return self.layers(torch.cat(pooled, dim=1))


def load_sentence_head(stack: Stack, folder: Path) -> tuple[SentenceHead, list[str]]:
    """From the modules staged in `folder`. Also returns notes."""
    pooling, *later = stack.module_settings
    layers = [
        _layer(stack.repository, module, settings, module_folder(folder, index, module))
        for index, (module, settings) in enumerate(zip(stack.modules[2:], later, strict=True), 2)
        if module.kind != "Dropout"
    ]
    notes = []
    if pooling.get("include_prompt") is False:
        notes.append(
            "The model leaves a prompt's tokens out of its pooling. `sentence_embedding` "
            "pools every unmasked token, so use SentenceTransformer when there is a prompt."
        )
    if stack.settings.get("default_prompt_name"):
        notes.append(
            "The model has a default prompt. For the graph alone, put it before each text."
        )
    if isinstance(width := stack.settings.get("truncate_dim"), int):
        notes.append(f"`encode` keeps the first {width} values of `sentence_embedding`.")
    head = SentenceHead(_poolings(stack.repository, pooling), layers)
    return head.eval().requires_grad_(False), notes


def _poolings(repository: Repository, settings: dict[str, Any]) -> list[str]:
    flagged = [name for flag, name in _POOLING_FLAGS.items() if settings.get(flag)]
    names = settings.get("pooling_mode") or flagged or "mean"
    names = names if isinstance(names, list) else [names]
    if unknown := [name for name in names if str(name) not in POOLINGS]:
        raise unsupported_module(repository, f"the pooling {unknown[0]!r}")
    return names


def _layer(
    source: Repository, module: Module, settings: dict[str, Any], target: Path
) -> torch.nn.Module:
    if module.kind == "Normalize":
        return Normalize()
    layer = torch.nn.Sequential()
    try:
        if module.kind == "LayerNorm":
            layer.add_module("norm", torch.nn.LayerNorm(settings["dimension"]))
        else:
            sizes = settings["in_features"], settings["out_features"]
            layer.add_module("linear", torch.nn.Linear(*sizes, bias=settings.get("bias", True)))
            layer.add_module("activation_function", _activation(source, settings))
        layer.load_state_dict(load_file(target / "model.safetensors"))
    except (KeyError, TypeError, RuntimeError) as error:
        fault = f"does not fit its weights ({first_line(error)})"
        raise invalid_file(source.name, f"{module.path}/config.json", fault) from error
    return layer


def _activation(source: Repository, settings: dict[str, Any]) -> torch.nn.Module:
    """The config names a Python class; only PyTorch's own activations are looked up."""
    path = str(settings.get("activation_function", "torch.nn.Tanh"))
    name = path.rpartition(".")[2]
    if path.startswith("torch.nn.") and name in (*torch.nn.modules.activation.__all__, "Identity"):
        return getattr(torch.nn, name)()
    raise needs_remote_code(source.name, path)
