"""Build and save the zoo's models.

At transformers' own initialisation attention is nearly uniform and biases are zero, which hides a
wrong scale or mask. These weights keep activations near 1 and spread the scores over several units.
"""

import zlib
from pathlib import Path

import torch
from transformers.pytorch_utils import Conv1D

from tests.zoo.preprocessors import build_preprocessor
from tests.zoo.table import ZOO


def build_model(name, *, task=None, attention=None, **overrides):
    """The model in eval mode; `overrides` go to its config."""
    entry = ZOO[name]
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = entry.auto_class(task).from_config(
            entry.config(**overrides), attn_implementation=attention or entry.attentions[0]
        )
        draw_weights(model, entry.gain)
    return model.eval()


def save_model(name, folder, *, task=None, preprocessor=True, **overrides):
    build_model(name, task=task, **overrides).save_pretrained(folder)
    if preprocessor:
        build_preprocessor(name).save_pretrained(folder)
    return Path(folder)


def draw_weights(model, gain):
    for name, weight in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        # Some checkpoints leave sinusoidal tables out, and weight norm sets its own scale.
        if "Sinusoidal" in type(owner).__name__ or "parametrizations" in name:
            continue
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim <= 1:
            weight.add_(0.1 * noise)
        elif isinstance(owner, Conv1D):
            weight.copy_(noise * gain / weight.shape[0] ** 0.5)
        elif isinstance(owner, torch.nn.Linear | torch.nn.Conv1d | torch.nn.Conv2d):
            weight.copy_(noise * gain / weight[0].numel() ** 0.5)
        else:
            weight.copy_(0.3 * noise)
