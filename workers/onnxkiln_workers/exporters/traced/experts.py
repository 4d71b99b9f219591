"""Experts in a form that can be traced."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor


@contextmanager
def experts_in_the_graph(model: torch.nn.Module) -> Iterator[None]:
    with ExitStack() as patches:
        for module in model.modules():
            if hasattr(module, "has_gate") and hasattr(module, "is_transposed"):
                patches.enter_context(mock.patch.object(module, "forward", partial(_every, module)))
        yield


def _every(module: Any, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Each expert reads every token, and those that were not chosen weigh nothing."""

    def project(x: Tensor, name: str) -> Tensor:
        weight = getattr(module, name)
        x = x @ (weight if module.is_transposed else weight.transpose(1, 2))
        return x + getattr(module, f"{name}_bias")[:, None] if module.has_bias else x

    inner = project(hidden, "gate_up_proj" if module.has_gate else "up_proj")
    inner = module._apply_gate(inner) if module.has_gate else module.act_fn(inner)
    chosen = top_k_index == torch.arange(int(module.down_proj.shape[0]))[:, None, None]
    return (project(inner, "down_proj") * (chosen * top_k_weights).sum(2, keepdim=True)).sum(0)
