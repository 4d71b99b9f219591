"""Complex tensors as pairs of real ones, which ONNX has. Some rotary embeddings use them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Complex:
    real: Tensor
    imag: Tensor

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Its presence lets PyTorch hand this to a spelling, in place of a tensor."""
        return NotImplemented

    def __mul__(self, other: Any) -> "Complex":
        if not isinstance(other, Complex):
            return Complex(self.real * other, self.imag * other)
        real = self.real * other.real - self.imag * other.imag
        return Complex(real, self.real * other.imag + self.imag * other.real)

    def __getitem__(self, index: Any) -> "Complex":
        return Complex(self.real[index], self.imag[index])

    def unsqueeze(self, dim: int) -> "Complex":
        return Complex(self.real.unsqueeze(dim), self.imag.unsqueeze(dim))

    def to(self, _device: torch.device) -> "Complex":
        return self

    @property
    def device(self) -> torch.device:
        return self.real.device


SPELLINGS: dict[Any, Callable[..., Any]] = {
    torch.polar: lambda length, angle: Complex(length * angle.cos(), length * angle.sin()),
    torch.view_as_complex: lambda pairs: Complex(pairs[..., 0], pairs[..., 1]),
    torch.view_as_real: lambda x: torch.stack([x.real, x.imag], -1),
}
