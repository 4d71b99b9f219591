"""What sentence-transformers does after the encoder: pooling, dense layers and normalisation."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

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
