"""The shapes at which every source is checked, and the values for an input of each meaning."""

from dataclasses import dataclass, field

import numpy as np

from onnxkiln_workers.exporters.bundle.manifest import Input, Meaning
from onnxkiln_workers.exporters.bundle.masks import PADDING_WORDS, Padding, positions_of


@dataclass(frozen=True)
class Shape:
    batch: int
    length: int
    padding: Padding = "none"
    past: int = 0  # the length of the cache


BATCH = 3
SHORTEST, SINGLE = Shape(1, 1), Shape(1, 33)
PADDED = tuple(Shape(BATCH, 77, padding) for padding in PADDING_WORDS)
# Where no config tells the longest input, and no call is known to fill the cache for the next.
LONG = Shape(1, 300)
CACHED = (
    Shape(1, 1, past=9),
    Shape(BATCH, 1, "left", 40),
    Shape(2, 3, past=21),
    Shape(BATCH, 3, "holes", 40),
)

# Of the names that transformers gives to inputs.
MEANINGS: dict[str, Meaning] = {
    "input_ids": "ids",
    "decoder_input_ids": "ids",
    "token_type_ids": "token types",
    "attention_mask": "mask",
    "decoder_attention_mask": "mask",
    "global_attention_mask": "global mask",
    "position_ids": "positions",
    "cache_position": "cache positions",
    "use_cache_branch": "flag",
    "encoder_hidden_states": "encoder states",
    "encoder_attention_mask": "encoder mask",
}
# For ids that reach no table that we can see.
UNKNOWN_TABLE = 100
# So few numbers in a row are more likely scales or temperatures, which must be positive.
MAX_SETTINGS, SETTING_RANGE = 4, (0.3, 0.9)


@dataclass(frozen=True)
class Content:
    """What the inputs of one call share. Whatever it leaves open is drawn at random."""

    mask: np.ndarray | None = None  # of rows by positions, the cache's included
    ids: np.ndarray | None = None
    length: int = 1
    past: int = 0
    flag: bool = False
    # Where numbers lie; None for a normal distribution.
    span: tuple[float, float] | None = None
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))


def fill(item: Input, shape: tuple[int, ...], content: Content) -> np.ndarray:
    dtype = str if item.dtype == "object" else item.dtype
    return np.array(_values(item, shape, content), dtype, order="C")


def _values(item: Input, shape: tuple[int, ...], content: Content) -> np.ndarray:
    meaning, mask, random = item.meaning, content.mask, content.random
    if mask is not None and len(shape) == 2 and shape[0] == len(mask):
        positions, new = positions_of(mask), slice(-shape[1], None)
        if meaning == "mask" and shape == mask.shape:
            return mask
        if meaning == "positions":
            return positions[:, new]
        if meaning == "token types":  # The second half is a second text.
            has_types = (item.table or 0) > 1
            return (mask * (positions * 2 >= mask.sum(-1, keepdims=True)) * has_types)[:, new]
        if meaning == "global mask":
            return (mask * (positions == 0))[:, new]
    if meaning == "flag":
        return np.full(shape, content.flag)
    if meaning == "mask":
        # Every row has both values, so no row is masked whole, whichever of them means "attend".
        values = random.integers(2, size=shape)
        values[..., -1:], values[..., :1] = 0, 1
        return values
    if meaning == "positions":
        steps = content.past + np.arange(shape[-1] if shape else 1)
        return np.broadcast_to(steps, shape or (1,)).reshape(shape)
    if meaning == "lengths":
        return np.linspace(content.length, 1, int(np.prod(shape))).reshape(shape)
    if meaning == "ids" and content.ids is not None:
        return content.ids
    if item.dtype == "object":
        return random.choice(["kiln", "clay", "glaze"], shape)
    if np.dtype(item.dtype).kind in "iu":
        return random.integers(item.table or UNKNOWN_TABLE, size=shape)
    count = np.prod(shape)
    are_settings = count == 1 or (item.dims == (count,) and count <= MAX_SETTINGS)
    if span := content.span or (SETTING_RANGE if are_settings else None):
        return random.uniform(*span, shape)
    return random.normal(size=shape)
