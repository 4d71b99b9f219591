"""Put into the graph the rotary frequencies that transformers chooses by the length.

A dynamic PyTorch model also remembers its longest call. The graph answers as a fresh one does.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from onnxkiln_workers.exporters.pytorch.state import unchanged


def rotary_switches(model: torch.nn.Module) -> set[int]:
    """The greatest lengths at which the trained frequencies hold."""
    return {switch for module in model.modules() for switch in _switches(module).values()}


@contextmanager
def rotary_in_the_graph(model: torch.nn.Module) -> Iterator[None]:
    with ExitStack() as patches:
        for module in filter(_switches, model.modules()):
            patches.enter_context(mock.patch.object(module, "forward", partial(_forward, module)))
        yield


def _kinds(module: Any) -> dict[str | None, str]:
    """By the type of layer, where a module serves several."""
    kinds = getattr(module, "rope_type", None)
    if not hasattr(type(module).forward, "__wrapped__") or not kinds:
        return {}
    return kinds if isinstance(kinds, dict) else {None: kinds}


def _switches(module: Any) -> dict[str | None, int]:
    switches = {}
    for layer_type, kind in _kinds(module).items():
        if kind == "longrope":
            settings = module.config.rope_parameters
            settings = settings[layer_type] if layer_type else settings
            switches[layer_type] = settings["original_max_position_embeddings"]
        elif "dynamic" in kind:
            switches[layer_type] = module.original_max_seq_len
    return switches


def _forward(
    module: Any, x: torch.Tensor, position_ids: torch.Tensor, layer_type: Any = None
) -> Any:
    options = {"layer_type": layer_type} if layer_type else {}
    with unchanged(module):
        if switch := _switches(module).get(layer_type):
            kind, length = _kinds(module)[layer_type], position_ids.max() + 1
            past = switch + 1 if kind == "longrope" else length.clamp(min=switch + 1)
            build: Any = ROPE_INIT_FUNCTIONS[kind]
            long, _ = build(module.config, x.device, seq_len=past, **options)
            prefix = f"{layer_type}_" if layer_type else ""
            trained = getattr(module, f"{prefix}original_inv_freq")
            vars(module)[f"{prefix}inv_freq"] = torch.where(length > switch, long, trained)
            vars(module)["rope_type"] = {layer_type: "default"} if layer_type else "default"
        return type(module).forward(module, x, position_ids, **options)
