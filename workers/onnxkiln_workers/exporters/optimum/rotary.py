"""Put into the graph the rotary frequencies that transformers chooses in Python, by the length.

    longrope   Where(max(positions) >= switch, the long frequencies, the short ones)
    dynamic    Where(max(positions) >= switch, those for that length, the trained ones)

A dynamic PyTorch model also remembers its longest call. The graph answers as a fresh one does.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from onnxkiln_workers.exporters.pytorch.state import unchanged


def has_rotary(model: torch.nn.Module) -> bool:
    return any("Rotary" in type(module).__name__ for module in model.modules())


def rotary_switches(model: torch.nn.Module) -> set[int]:
    """The greatest lengths at which the trained frequencies hold."""
    return {switch for _, switch, _ in _switching(model)}


@contextmanager
def rotary_in_the_graph(model: torch.nn.Module) -> Iterator[None]:
    switching = list(_switching(model))
    for module, switch, long in switching:
        module.forward = partial(_forward, module, switch, long)
    try:
        yield
    finally:
        for module, _, _ in switching:
            del module.forward


def _switching(model: torch.nn.Module) -> Iterator[tuple[Any, int, torch.Tensor]]:
    """Each module that changes its frequencies, with its switch and those just past it."""
    module: Any
    for module in model.modules():
        kind = getattr(module, "rope_type", None)
        if not isinstance(kind, str) or not (kind == "longrope" or "dynamic" in kind):
            continue
        switch = module.config.max_position_embeddings
        if kind == "longrope":
            switch = getattr(module.config, "original_max_position_embeddings", switch)
        with unchanged(module):
            module(torch.zeros(1), torch.tensor([[switch]]))
            long = module.inv_freq
        # Under transformers 4.49, most architectures never take the long factors.
        if not torch.equal(long, module.inv_freq):
            yield module, switch, long


def _forward(
    module: Any, switch: int, long: torch.Tensor, x: torch.Tensor, position_ids: torch.Tensor
) -> Any:
    length = position_ids.max() + 1
    if module.rope_type != "longrope":
        past = length.clamp(min=switch + 1)
        long, _ = module.rope_init_fn(module.config, x.device, seq_len=past)
    with unchanged(module):
        frequencies = torch.where(length > switch, long, module.inv_freq)
        vars(module).update(rope_type="default", inv_freq=frequencies)
        return type(module).forward(module, x, position_ids)
