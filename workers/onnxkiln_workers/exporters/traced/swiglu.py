"""Find out by trial whether a gate is one that onnxruntime's MoE computes.

gate, linear = min(gate, limit), clip(linear, -limit, limit)
result = gate * sigmoid(alpha * gate) * (linear + beta)
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# The numbers are read off at a gate of 1, and rounded to what a config would say.
_DECIMALS = 4
_HUGE = 2.0**40
_SCALES = (0.01, 0.3, 1.0, 3.0, 10.0, 100.0, 1e4)
_TOLERANCE = 1e-5  # GELU and its sigmoid approximation differ by 2e-2.


@dataclass(frozen=True)
class SwiGLU:
    alpha: float
    beta: float
    limit: float
    # Whether gates and linear parts alternate, or else fill a half each.
    is_interleaved: bool

    def __call__(self, gate: Tensor, linear: Tensor) -> Tensor:
        gate, linear = gate.clamp(max=self.limit), linear.clamp(-self.limit, self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (linear + self.beta)

    def interleaved(self, stack: Tensor) -> Tensor:
        """[experts, outputs, ...] in the one order that the CPU's kernel takes."""
        if self.is_interleaved:
            return stack
        # With plain numbers for sizes, the exporter folds this into the weights.
        experts, outputs, *rest = map(int, stack.shape)
        halves = stack.reshape(experts, 2, outputs // 2, *rest)
        return halves.transpose(1, 2).reshape(experts, outputs, *rest)


def as_swiglu(gate: Callable[[Tensor], Tensor], inputs: int) -> SwiGLU | None:
    """`gate` takes [tokens, inputs] to half that width."""
    with torch.no_grad():
        return _fitted(gate, inputs // 2, False) or _fitted(gate, inputs // 2, True)


def _fitted(
    function: Callable[[Tensor], Tensor], width: int, is_interleaved: bool
) -> SwiGLU | None:
    def answer(gate: Tensor, linear: Tensor) -> Tensor:
        return function(torch.stack([gate, linear], 2 if is_interleaved else 1).flatten(1))

    ones = torch.ones(1, width)
    at_zero, at_one, at_huge = (float(answer(ones, ones * x)[0, 0]) for x in (0, 1, _HUGE))
    slope = at_one - at_zero
    if not 0 < slope < 1:
        return None
    alpha, beta = math.log(slope / (1 - slope)), at_zero / slope
    limit = at_huge / slope - beta
    limit = math.inf if limit > _HUGE / 2 else float(f"{limit:.{_DECIMALS + 1}g}")
    found = SwiGLU(round(alpha, _DECIMALS), round(beta, _DECIMALS), limit, is_interleaved)

    noise = torch.randn(2, 16, len(_SCALES), width, generator=torch.Generator().manual_seed(0))
    gate, linear = (noise * torch.tensor(_SCALES)[:, None]).flatten(1, 2)
    agrees = torch.allclose(answer(gate, linear), found(gate, linear), _TOLERANCE, _TOLERANCE)
    return found if agrees else None
