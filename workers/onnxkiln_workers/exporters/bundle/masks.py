"""Padding masks of each kind: 1 at a real position, 0 at a padded one."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

Padding = Literal["none", "right", "left", "holes"]
PADDING_WORDS: dict[Padding, str] = {
    "none": "no padding",
    "right": "right padding",
    "left": "left padding",
    "holes": "holes in the mask",
}


def mask_of(lengths: Sequence[int], side: Padding = "right") -> np.ndarray:
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    return (mask[:, ::-1] if side == "left" else mask).astype(np.int64)


def padding_mask(batch: int, length: int, padding: Padding) -> np.ndarray:
    """In a batch the first row is full; the later a row, the more of it is padding."""
    mask = np.ones((batch, length), np.int64)
    for row in range(1 if batch > 1 else 0, batch):
        padded = min(length - 1, round(length * 0.9 * max(row, 0.5) / max(batch - 1, 1)))
        if padding == "right":
            mask[row, length - padded :] = 0
        elif padding == "left":
            mask[row, :padded] = 0
        elif padding == "holes" and length > 2:
            inner = np.random.default_rng(row).permutation(np.arange(1, length - 1))
            mask[row, inner[: max(1, padded // 2)]] = 0
    return mask


def positions_of(mask: np.ndarray) -> np.ndarray:
    """Position ids that count real tokens only, as `generate` makes them."""
    return (mask.cumsum(-1) - 1).clip(0)
