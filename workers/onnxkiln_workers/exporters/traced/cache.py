"""A model's cache as a graph's inputs and outputs.

transformers' layers count their length in Python, forget what has left a window, and update
states in place. The trace would freeze all three, so it gets layers that do none of them.
"""

from collections.abc import Iterator, Mapping
from copy import copy
from typing import Any

import torch
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer

from onnxkiln_workers.exporters.inputs.layout import PAST

Tensors = dict[str, torch.Tensor]
_library: Any = cache_utils  # Type checks see transformers 4, which has no layers with states.


class UnknownCache(Exception):
    """It holds more than keys, values and states of a fixed size."""


class _Keys(DynamicLayer):
    """It keeps every key. A window is the mask's to apply."""

    keys: Any
    values: Any

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        if self.keys is not None and self.values is not None:
            keys, values = torch.cat([self.keys, keys], -2), torch.cat([self.values, values], -2)
        self.keys, self.values, self.is_initialized = keys, values, True
        return keys, values

    def get_seq_length(self) -> Any:
        return 0 if self.keys is None else self.keys.shape[2]


class _States(_library.LinearAttentionLayer):
    """Zeros stand for no history, so the first call is one like any other."""

    past_length: Any = 0

    def update_conv_state(
        self, new: torch.Tensor, state_idx: int = 0, conv_kernel_size: int | None = None, **_: Any
    ) -> torch.Tensor:
        if (old := self.conv_states[state_idx]) is None:
            self.conv_kernel_size[state_idx] = conv_kernel_size or new.shape[-1]
            old = new.new_zeros((*new.shape[:-1], self.conv_kernel_size[state_idx]))
        whole = torch.cat([old, new], -1)
        self.conv_states[state_idx] = whole[..., -self.conv_kernel_size[state_idx] :]
        return whole

    def update_recurrent_state(self, new: torch.Tensor, state_idx: int = 0, **_: Any) -> Any:
        self.recurrent_states[state_idx] = new
        return new

    def get_seq_length(self) -> Any:
        return self.past_length


class _KeysAndStates(_Keys, _States):
    pass


_STAND_INS = {
    "DynamicLayer": _Keys,
    "DynamicSlidingWindowLayer": _Keys,
    "LinearAttentionLayer": _States,
    "LinearAttentionAndFullAttentionLayer": _KeysAndStates,
    "LinearAttentionAndSlidingWindowAttentionLayer": _KeysAndStates,
}
_STATES = {"conv": "conv_states", "recurrent": "recurrent_states"}


def has_states(cache: Any) -> bool:
    layers = getattr(cache, "layers", ())
    return any(isinstance(layer, _library.LinearAttentionLayer) for layer in layers)


def cache_like(
    own: Any, tensors: Mapping[str, torch.Tensor], past_length: Any, part: str = ""
) -> Any:
    """With the layers of a cache that the model made, and these tensors, named as inputs.

    `part` is `encoder.` or `decoder.` for a half of an encoder-decoder's cache.
    """
    if type(own) is not DynamicCache:
        raise UnknownCache(type(own).__name__)
    cache = copy(own)
    cache.layers = [_emptied(layer, past_length) for layer in own.layers]
    for name, layer, holder, key in _slots(cache, part):
        if (tensor := tensors.get(name)) is None:
            continue
        holder[key] = tensor
        if isinstance(key, str):
            layer.is_initialized = True
        elif holder is layer.conv_states:
            layer.is_conv_states_initialized[key] = layer.has_previous_state[key] = True
        else:
            layer.is_recurrent_states_initialized[key] = layer.has_previous_state[key] = True
    return cache


def tensors_in(cache: Any, part: str = "") -> Tensors:
    """Named as inputs. A layer that reads another's keys holds none."""
    slots = _slots(cache, part)
    return {name: holder[key] for name, _, holder, key in slots if holder[key] is not None}


def _emptied(own: Any, past_length: Any) -> Any:
    if (kind := type(own).__name__) == "DummyLayer":
        return own
    if kind not in _STAND_INS:
        raise UnknownCache(kind)
    layer: Any = object.__new__(_STAND_INS[kind])
    vars(layer).update(vars(own), is_sliding=getattr(own, "is_sliding", False))
    if isinstance(layer, _Keys):
        DynamicLayer.__init__(layer)
    if isinstance(layer, _States):
        _library.LinearAttentionLayer.__init__(layer, number_of_states=own.number_of_states)
        layer.conv_kernel_size, layer.past_length = dict(own.conv_kernel_size), past_length
    return layer


def _slots(cache: Any, part: str) -> Iterator[tuple[str, Any, Any, str | int]]:
    """Each place for a tensor: its name, its layer, and the dictionary and key that hold it."""
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, _Keys):
            yield f"{PAST}{index}.{part}key", layer, vars(layer), "keys"
            yield f"{PAST}{index}.{part}value", layer, vars(layer), "values"
        if isinstance(layer, _States):
            for kind, attribute in _STATES.items():
                for number in (states := getattr(layer, attribute)):
                    yield (
                        f"past_{kind}.{index}{f'.{number}' if number else ''}",
                        layer,
                        states,
                        number,
                    )
