"""Generated inputs for an unknown graph: several shapes, each kind of padding, each branch.

Declarations leave much open, so each plan comes in several readings, the most telling first.
The first that the original graph takes is the one that is used.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxkiln_workers.exporters.bundle.agreement import Tensors
from onnxkiln_workers.exporters.bundle.masks import (
    PADDING_WORDS,
    Padding,
    padding_mask,
    positions_of,
)
from onnxkiln_workers.exporters.onnx_source.input_roles import Slot


@dataclass(frozen=True)
class Plan:
    batch: int
    length: int
    # The length of a cache, in a graph that has one.
    past: int
    padding: Padding
    # The value of every boolean switch, such as a merged decoder's `use_cache_branch`.
    flag: bool = False
    # Whether axes with different names get different sizes, which shows a pass that confuses them.
    distinct: bool = True
    # In place of `length`, for the axes of images and sounds.
    extent: int | None = None
    # Whether a mask marks the padding rather than the tokens, against what its name suggests.
    inverted: bool = False
    # Whether integers are only 0 and 1, which any table holds.
    tame: bool = False
    # Whether the sizes come from the graph's own constants, because it takes no others.
    traced: bool = False
    # In place of `length`, for every named axis but the first: a target beside a source.
    second_length: int | None = None


@dataclass(frozen=True)
class Probe:
    name: str
    feed: Tensors
    # Where the real tokens are, for each padded axis that an output may have.
    marks: list[np.ndarray]
    traced: bool


PLANS = (
    Plan(1, 33, 0, "none"),
    Plan(1, 1, 0, "none"),
    *(Plan(3, 77, 0, padding) for padding in PADDING_WORDS),
    Plan(1, 300, 0, "none"),
)
CACHED_PLANS = (
    Plan(1, 1, 9, "none"),
    Plan(3, 1, 40, "left"),
    Plan(2, 3, 21, "none"),
    Plan(3, 3, 40, "holes"),
)
# For graphs whose tables of positions are shorter than a plan.
SHORT_LENGTHS = (29, 7)
SAMPLES_PER_POSITION = 200
MAX_TRACED_BATCH = 16


def plans_for(slots: Sequence[Slot]) -> list[Plan]:
    roles = {slot.role for slot in slots}
    plans = [plan for plan in PLANS if "mask" in roles or plan.padding == "none"]
    if "cache" in roles:
        return [*plans, *(replace(plan, flag=True) for plan in CACHED_PLANS)]
    return [replace(p, flag=flag) for flag in (False, True)[: 1 + ("flag" in roles)] for p in plans]


def readings(plan: Plan, slots: Sequence[Slot], extents: Sequence[int]) -> Iterator[Plan]:
    shapes = [plan, replace(plan, distinct=False)]
    if any(_is_signal(slot) and not _fixed(slot.dims[1:]) for slot in slots):
        shapes += [replace(plan, distinct=False, extent=extent) for extent in extents]
    for length in SHORT_LENGTHS:
        if length < max(plan.length, plan.past):
            short = replace(plan, length=min(plan.length, length), past=min(plan.past, length // 2))
            shapes += [short, replace(short, distinct=False)]
    if plan.batch > 1:
        shapes.append(replace(shapes[-1], batch=1))  # a trace may have baked the batch in
    yield from shapes
    if any(slot.role == "mask" for slot in slots):
        yield from (replace(shape, inverted=True) for shape in shapes)
    if any(slot.dtype.kind in "iu" for slot in slots):
        yield from (replace(shape, tame=True) for shape in shapes)


def traced_readings(plan: Plan, slots: Sequence[Slot], sizes: Sequence[int]) -> Iterator[Plan]:
    """The last resort, for a graph whose trace fixed a length or a batch; see `traced_sizes`."""
    if plan.length == 1 or plan.past:
        return
    batches = [plan.batch, 1, *(size for size in sizes if size <= MAX_TRACED_BATCH)]
    lengths = [*sizes, plan.length]
    pairs = [(length, length) for length in lengths]
    if sum(slot.role in ("ids", "data") for slot in slots) > 1:
        pairs += itertools.permutations(lengths, 2)
    for batch, (length, second) in itertools.product(dict.fromkeys(batches), pairs):
        yield replace(
            plan, batch=batch, length=length, second_length=second, distinct=False, traced=True
        )


def probe_of(plan: Plan, slots: Sequence[Slot]) -> Probe:
    random = np.random.default_rng([plan.batch, plan.length, plan.past, len(plan.padding)])
    shapes = _shapes(plan, slots)
    masks = {
        slot.name: padding_mask(shapes[slot.name][0], shapes[slot.name][1], plan.padding)
        for slot in slots
        if slot.role == "mask" and len(slot.dims) == 2 and not _is_square(slot)
    }
    own = [mask for name, mask in masks.items() if "encoder" not in name]
    feed = {}
    for slot in slots:
        shape = shapes[slot.name]
        if slot.name in masks:
            marks_padding = ("padding" in slot.name.lower()) != plan.inverted
            values = masks[slot.name] != marks_padding
        else:
            values = _values(slot, shape, plan, own[0] if own else None, random)
        feed[slot.name] = np.array(values, order="C").astype(slot.dtype)

    first = next((s for role in ("ids", "data") for s in slots if s.role == role), None)
    words = [" x ".join(map(str, shapes[first.name])) or "a scalar" if first else "no input"]
    words += [f"on a cache of {plan.past}"] if plan.past else []
    words += [PADDING_WORDS[plan.padding]] if masks else []
    words += [f"{s.name} {str(plan.flag).lower()}" for s in slots if s.role == "flag"]
    marks = [*masks.values(), *(mask[:, plan.past :] for mask in own if plan.past)]
    return Probe(", ".join(words), feed, marks, plan.traced)


def _shapes(plan: Plan, slots: Sequence[Slot]) -> dict[str, tuple[int, ...]]:
    sizes: dict[str, int] = {}
    lengths: dict[str, int] = {}

    def size_of(slot: Slot, axis: int, symbol: str) -> int:
        if "batch" in symbol or (axis == 0 and len(slot.dims) > 1 and not _is_length(symbol)):
            return plan.batch
        if "encoder" in symbol or ("encoder" in slot.name and not _is_signal(slot)):
            return plan.length + 11 * plan.distinct
        if "past" in symbol or (slot.role == "cache" and axis == _time_axis(slot)):
            return plan.past
        if "channel" in symbol:
            return 3
        if slot.role == "lengths":
            return plan.batch
        if plan.extent and _is_signal(slot):
            return plan.extent
        if slot.is_sound:
            return (plan.length + 2) * SAMPLES_PER_POSITION
        index = lengths.setdefault(symbol, len(lengths))
        return (index and plan.second_length) or plan.length + 3 * plan.distinct * index

    def resolve(slot: Slot, axis: int, declared: int | str | None) -> int:
        if isinstance(declared, int):
            return declared
        if declared is None:
            return size_of(slot, axis, "")
        total = 0
        for term in re.split(r"\s*\+\s*", declared):
            product = 1
            for factor in re.split(r"\s*\*\s*", term):
                if not factor.isdigit() and factor not in sizes:
                    sizes[factor] = size_of(slot, axis, factor.lower())
                product *= int(factor) if factor.isdigit() else sizes[factor]
            total += product
        return total

    # Token ids first: theirs is the length that the plan names.
    ordered = sorted(slots, key=lambda slot: ("ids", "data", slot.role).index(slot.role))
    shapes = {s.name: tuple(resolve(s, *item) for item in enumerate(s.dims)) for s in ordered}

    caches = [slot for slot in slots if slot.role == "cache" and "encoder" not in slot.name]
    tokens = [slot for slot in ordered if slot.role != "cache" and "encoder" not in slot.name]
    if caches and tokens and len(tokens[0].dims) > 1:
        # Whatever a mask's axis is called, it spans the cache and the new tokens.
        total = shapes[caches[0].name][_time_axis(caches[0])] + shapes[tokens[0].name][1]
        for slot in tokens:
            if slot.role == "mask" and not _fixed(slot.dims[-1:]):
                shapes[slot.name] = (*shapes[slot.name][:-1], total)
    return shapes


def _values(
    slot: Slot,
    shape: tuple[int, ...],
    plan: Plan,
    mask: np.ndarray | None,
    random: np.random.Generator,
) -> np.ndarray:
    if slot.role == "flag":
        return np.full(shape, plan.flag)
    if slot.role == "mask":
        # Every row has both values, so no row is masked whole, whichever of them means "attend".
        values = random.integers(2, size=shape)
        values[..., -1:], values[..., :1] = plan.inverted, not plan.inverted
        return values
    if slot.dtype.kind == "O":
        return random.choice(["kiln", "clay", "glaze"], shape)
    if slot.dtype.kind not in "iu":
        # A lone number is more likely a scale or a temperature, which must be positive.
        return random.normal(size=shape) if np.prod(shape) > 1 else random.uniform(0.3, 0.9, shape)
    if plan.tame:
        return np.ones(shape) if slot.role == "lengths" else random.integers(2, size=shape)
    if slot.role == "positions":
        length = shape[-1] if shape else 1
        if mask is not None and len(shape) == 2 and shape[0] == len(mask):
            return positions_of(mask)[:, -length:]
        return np.broadcast_to(plan.past + np.arange(length), shape or (1,)).reshape(shape)
    if slot.role == "lengths":
        return np.linspace(plan.length, 1, int(np.prod(shape))).reshape(shape)
    return random.integers(slot.table if slot.role == "ids" else 128, size=shape)


def _time_axis(slot: Slot) -> int:
    """A cache's axis of positions: the last but one, unless only another is dynamic."""
    open_axes = [axis for axis, size in enumerate(slot.dims) if axis and not isinstance(size, int)]
    usual = len(slot.dims) - 2
    return usual if usual in open_axes or not open_axes else open_axes[-1]


def _is_length(symbol: str) -> bool:
    return "seq" in symbol or "len" in symbol


def _is_signal(slot: Slot) -> bool:
    return slot.role == "data" and len(slot.dims) > 1 and "hidden" not in slot.name


def _is_square(slot: Slot) -> bool:
    """A mask of queries by keys, not of rows by keys."""
    return slot.dims[0] == slot.dims[1] and slot.dims[0] not in (None, 1)


def _fixed(dims: Sequence[int | str | None]) -> bool:
    return all(isinstance(size, int) for size in dims)
