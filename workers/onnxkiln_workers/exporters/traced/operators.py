"""PyTorch functions that the exporter lacks or writes wrongly, spelled with others."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from onnxkiln_workers.exporters.traced import complex_numbers

_SPELLINGS: dict[Any, Callable[..., Any]] = {**complex_numbers.SPELLINGS}


class Respelled(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _SPELLINGS.get(func, func)(*args, **(kwargs or {}))


def _spells(name: str) -> Callable[[Callable[..., Any]], None]:
    """As a function and as a method."""

    def register(spelling: Callable[..., Any]) -> None:
        for owner in (torch, Tensor, functional, torch.special):
            if hasattr(owner, name):
                _SPELLINGS[getattr(owner, name)] = spelling

    return register


@_spells("permute")
def _permute(x: Tensor, *order: Any, dims: Sequence[int] = ()) -> Tensor:
    """Negative axes go into the graph as they are, where they are invalid."""
    axes = dims or (order if isinstance(order[0], int) else order[0])
    return x.permute([axis % x.ndim for axis in axes])


@_spells("repeat_interleave")
def _repeat_interleave(x: Tensor, repeats: Any, dim: int | None = None, **rest: Any) -> Tensor:
    if dim is None or not isinstance(repeats, int):
        return x.repeat_interleave(repeats, dim if dim is None else dim % x.ndim, **rest)
    dim %= x.ndim
    sizes = [repeats if axis == dim + 1 else -1 for axis in range(x.ndim + 1)]
    return x.unsqueeze(dim + 1).expand(sizes).flatten(dim, dim + 1)


@_spells("tensor_split")
def _tensor_split(x: Tensor, indices_or_sections: Any, dim: int = 0) -> Sequence[Tensor]:
    if not isinstance(indices_or_sections, list | tuple):
        return x.tensor_split(indices_or_sections, dim)
    starts, ends = (None, *indices_or_sections), (*indices_or_sections, None)
    before = (slice(None),) * (dim % x.ndim)
    return [x[(*before, slice(*span))] for span in zip(starts, ends, strict=True)]


@_spells("rms_norm")
def _rms_norm(
    x: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: Any = None
) -> Tensor:
    mean = x.pow(2).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    scaled = x * torch.rsqrt(mean + (torch.finfo(x.dtype).eps if eps is None else eps))
    return scaled if weight is None else weight * scaled


@_spells("expm1")
def _expm1(x: Tensor) -> Tensor:
    """Near 0, subtracting 1 from the exponential would lose the digits."""
    return torch.tanh(x / 2) * (x.exp() + 1)


@_spells("diff")
def _diff(
    x: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Any = None
) -> Tensor:
    x = torch.cat([part for part in (prepend, x, append) if part is not None], dim)
    before = (slice(None),) * (dim % x.ndim)
    for _ in range(n):
        x = x[(*before, slice(1, None))] - x[(*before, slice(-1))]
    return x


@_spells("cumsum")
def _cumsum(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """PyTorch counts booleans; ONNX does not take them."""
    return (x.long() if x.dtype == torch.bool else x).cumsum(dim, dtype=dtype)


@_spells("scatter_")
def _scatter_(x: Tensor, dim: int, index: Tensor, *source: Any, **named: Any) -> Tensor:
    """The tracer has no such operator for a Python boolean."""
    if source and isinstance(source[0], bool):
        source = ((torch.zeros_like(index) + int(source[0])).to(x.dtype),)
    return x.scatter_(dim, index, *source, **named)


class _Antialiased(torch.autograd.Function):
    @staticmethod
    def symbolic(graph: Any, x: Any, sizes: Any, mode: str) -> Any:
        absent = graph.op("Constant", value_t=torch.empty(0))
        return graph.op(
            *("Resize", x, absent, absent, sizes),
            mode_s=mode.removeprefix("bi"),
            antialias_i=1,
            cubic_coeff_a_f=-0.5,
            exclude_outside_i=1,
        )

    @staticmethod
    def forward(_: Any, x: Tensor, sizes: Tensor, mode: str) -> Tensor:
        return functional.interpolate(x, sizes.tolist()[2:], mode=mode, antialias=True)


@_spells("interpolate")
def _interpolate(x: Tensor, size: Any = None, **rest: Any) -> Tensor:
    if not rest.get("antialias") or rest.get("align_corners") or not isinstance(size, Sequence):
        return functional.interpolate(x, size, **rest)
    sizes = torch.stack([torch.as_tensor(each) for each in (*x.shape[:2], *size)])
    return _Antialiased.apply(x, sizes, rest["mode"])


def _unfold(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """The exporter's needs a fixed length."""
    places = torch.arange(0, x.shape[dimension] - size + 1, step)[:, None] + torch.arange(size)
    axis = dimension % x.ndim
    windows = x[(*(slice(None),) * axis, places)]
    return windows.permute([*range(axis + 1), *range(axis + 2, x.ndim + 1), axis + 1])


_SPELLINGS[Tensor.unfold] = _unfold  # The function of that name is another operator.
