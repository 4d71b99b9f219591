"""Generated inputs for an unknown graph: several shapes, each kind of padding, each branch.

Declarations leave much open, so each plan comes in several readings, the most telling first.
The first that the original graph takes is the one that is used.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from onnxkiln_workers.exporters.bundle.cases import Feed
from onnxkiln_workers.exporters.bundle.manifest import Input
from onnxkiln_workers.exporters.bundle.masks import PADDING_WORDS, mask_of, padding_mask
from onnxkiln_workers.exporters.inputs.generator import (
    CACHED,
    LONG,
    PADDED,
    SHORTEST,
    SINGLE,
    Content,
    Shape,
    fill,
)
from onnxkiln_workers.exporters.onnx_source.survey import Survey


@dataclass(frozen=True)
class Plan(Shape):
    # The value of every boolean switch, such as a merged decoder's `use_cache_branch`.
    # With it, optional inputs are left empty.
    flag: bool = False
    # Whether axes with different names get different sizes, which shows a pass that confuses them.
    distinct: bool = True
    # In place of `length`, for the axes of images and sounds.
    extent: int | None = None
    # Whether a mask marks the padding rather than the tokens, against what its name suggests.
    inverted: bool = False
    # Whether integers are only 0 and 1, which any table holds.
    tame: bool = False
    # Where numbers lie, if not all over.
    span: tuple[float, float] | None = None
    # The size of each free axis but the batch's, if the graph takes only those of its constants.
    pinned: tuple[int, ...] | None = None
    # The real tokens in each row, in place of `padding`.
    rows: tuple[int, ...] = ()


@dataclass(frozen=True)
class Probe:
    name: str
    feed: Feed
    # Where the real tokens are, for each padded axis that an output may have.
    marks: list[np.ndarray]
    plan: Plan


# For graphs whose tables of positions are shorter than a plan, or that need too much memory.
SHORT_LENGTHS = (29, 7)
SAMPLES_PER_POSITION = 200
SEQUENCE_LENGTH = 3
# Log, Sqrt, Pow, Acos and Atanh give numbers in the first; Acosh in the second.
SPANS = ((0.1, 0.9), (1.1, 1.9))
MAX_PINNED_BATCH, MAX_PINNED_AXES, MAX_PINNED_READINGS = 16, 4, 300


def plans_for(inputs: Sequence[Input]) -> list[Plan]:
    meanings = {item.meaning for item in inputs}
    shapes = (SINGLE, SHORTEST, *PADDED, LONG)
    plans = [Plan(**vars(s)) for s in shapes if "mask" in meanings or s.padding == "none"]
    if "cache" in meanings:
        return [*plans, *(Plan(**vars(shape), flag=True) for shape in CACHED)]
    switched = "flag" in meanings or any(item.is_optional for item in inputs)
    return [replace(plan, flag=flag) for flag in (False, True)[: 1 + switched] for plan in plans]


def readings(plan: Plan, survey: Survey) -> Iterator[Plan]:
    inputs, shapes = survey.inputs, [plan, replace(plan, distinct=False)]
    if any(_is_signal(item) and not is_fixed(item.dims[1:]) for item in inputs):
        shapes += [replace(plan, distinct=False, extent=extent) for extent in survey.extents]
    for length in SHORT_LENGTHS:
        if length < max(plan.length, plan.past):
            short = replace(plan, length=min(plan.length, length), past=min(plan.past, length // 2))
            shapes += [short, replace(short, distinct=False)]
    if plan.batch > 1:
        shapes.append(replace(shapes[-1], batch=1))  # a trace may have baked the batch in
    yield from shapes
    if any(item.meaning == "mask" for item in inputs):
        yield from (replace(shape, inverted=True) for shape in shapes)
    if any(np.dtype(item.dtype).kind in "iu" for item in inputs):
        yield from (replace(shape, tame=True) for shape in shapes)
    if plan.length > 1 and not plan.past:
        yield from _pinned_readings(plan, inputs, survey.fixed_sizes)


def other_values(plan: Plan, inputs: Sequence[Input]) -> Iterator[Plan]:
    """The same shapes again, after they gave NaN."""
    if not plan.inverted and any(item.meaning == "mask" for item in inputs):
        yield replace(plan, inverted=True)
    if any(np.dtype(item.dtype).kind == "f" for item in inputs):
        yield from (replace(plan, span=span) for span in SPANS)


def _pinned_readings(plan: Plan, inputs: Sequence[Input], sizes: Sequence[int]) -> Iterator[Plan]:
    """The last resort: each free axis at the graph's own constants, or at 1."""
    axes: dict[str, int] = {}
    _shapes(plan, inputs, axes)
    batches = [*dict.fromkeys([plan.batch, 1, *(s for s in sizes if s <= MAX_PINNED_BATCH)])]
    lengths = [*dict.fromkeys([*sizes, plan.length, 1])]
    choices = itertools.product(lengths, repeat=min(len(axes), MAX_PINNED_AXES))

    def doubt(pinned: tuple[int, ...]) -> tuple[bool, bool, int]:
        """An axis of 1 broadcasts to anything, and checks least."""
        return 1 in pinned, len(set(pinned)) > 1, sum(map(lengths.index, pinned))

    tries = itertools.product(sorted(choices, key=doubt), batches)
    for pinned, batch in itertools.islice(tries, MAX_PINNED_READINGS):
        length = pinned[0] if pinned else plan.length
        yield replace(plan, batch=batch, length=length, distinct=False, pinned=pinned)


def element_count(plan: Plan, inputs: Sequence[Input]) -> int:
    return sum(map(prod, _shapes(plan, inputs, {}).values()))


def probe_of(plan: Plan, inputs: Sequence[Input]) -> Probe:
    shapes = _shapes(plan, inputs, {})
    masks = {
        item.name: _mask(plan, *shapes[item.name])
        for item in inputs
        if item.meaning == "mask" and len(item.dims) == 2 and not _is_square(item)
    }
    own = [mask for name, mask in masks.items() if "encoder" not in name]
    random = np.random.default_rng([plan.batch, plan.length, plan.past, len(plan.padding)])
    length = 1 if plan.tame else plan.length
    content = Content(next(iter(own), None), None, length, plan.past, plan.flag, plan.span, random)

    def tensor(item: Input) -> np.ndarray:
        mask = masks.get(item.name, content.mask if item.meaning != "mask" else None)
        values = fill(item, shapes[item.name], replace(content, mask=mask))
        says_padding = item.name in masks and "padding" in item.name.lower()
        if item.meaning == "mask" and says_padding != plan.inverted:
            return np.array(values == 0, values.dtype)
        return np.array(values % 2) if plan.tame and values.dtype.kind in "iu" else values

    feed: Feed = {}
    for item in inputs:
        if item.is_optional and plan.flag:
            feed[item.name] = None
        elif item.is_sequence:
            feed[item.name] = [tensor(item) for _ in range(SEQUENCE_LENGTH)]
        else:
            feed[item.name] = tensor(item)

    first = main_input(inputs)
    words = [" x ".join(map(str, shapes[first.name])) or "a scalar" if first else "no input"]
    words += [f"on a cache of {plan.past}"] if plan.past else []
    words += [PADDING_WORDS[plan.padding]] if masks else []
    words += [f"{i.name} {str(plan.flag).lower()}" for i in inputs if i.meaning == "flag"]
    words += [f"no {name}" for name, value in feed.items() if value is None]
    marks = [*masks.values(), *(mask[:, plan.past :] for mask in own if plan.past)]
    return Probe(", ".join(words), feed, marks, plan)


def main_input(inputs: Sequence[Input]) -> Input | None:
    return next((item for m in ("ids", "data") for item in inputs if item.meaning == m), None)


def counts_rows(item: Input) -> bool:
    """Whether its first axis is a batch, as far as the declaration tells."""
    name = str(item.dims[0]).lower() if item.dims else ""
    return (
        "batch" in name
        or item.meaning == "lengths"
        or (len(item.dims) > 1 and not _is_length(name))
    )


def _mask(plan: Plan, batch: int, length: int) -> np.ndarray:
    if (len(plan.rows), plan.length + plan.past) != (batch, length):
        return padding_mask(batch, length, plan.padding)
    return np.pad(mask_of(plan.rows), [(0, 0), (plan.past, 0)], constant_values=1)


def _shapes(
    plan: Plan, inputs: Sequence[Input], lengths: dict[str, int]
) -> dict[str, tuple[int, ...]]:
    """`lengths` is given the free axes that have no known meaning, each with its number."""
    sizes: dict[str, int] = {}

    def size_of(item: Input, axis: int, symbol: str) -> int:
        if "batch" in symbol or (axis == 0 and counts_rows(item)):
            return plan.batch
        if "encoder" in symbol or ("encoder" in item.name and not _is_signal(item)):
            return plan.length + 11 * plan.distinct
        if "past" in symbol or (item.meaning == "cache" and axis == _time_axis(item)):
            return plan.past
        if "channel" in symbol:
            return 3
        if item.meaning == "lengths":
            return plan.batch
        if plan.extent and _is_signal(item):
            return plan.extent
        if item.is_sound and plan.pinned is None:
            return (plan.length + 2) * SAMPLES_PER_POSITION
        index = lengths.setdefault(symbol or str(axis), len(lengths))
        if plan.pinned:
            return plan.pinned[min(index, len(plan.pinned) - 1)]
        return plan.length + 3 * plan.distinct * index

    def resolve(item: Input, axis: int, declared: int | str | None) -> int:
        if isinstance(declared, int):
            return declared
        if declared is None:
            return size_of(item, axis, "")
        total = 0
        for term in re.split(r"\s*\+\s*", declared):
            product = 1
            for factor in re.split(r"\s*\*\s*", term):
                if not factor.isdigit() and factor not in sizes:
                    sizes[factor] = size_of(item, axis, factor.lower())
                product *= int(factor) if factor.isdigit() else sizes[factor]
            total += product
        return total

    # Token ids first: theirs is the length that the plan names.
    ordered = sorted(inputs, key=lambda item: ("ids", "data", item.meaning).index(item.meaning))
    shapes = {s.name: tuple(resolve(s, *axis) for axis in enumerate(s.dims)) for s in ordered}

    caches = [item for item in inputs if item.meaning == "cache" and "encoder" not in item.name]
    tokens = [item for item in ordered if item.meaning != "cache" and "encoder" not in item.name]
    if caches and tokens and len(tokens[0].dims) > 1:
        # Whatever a mask's axis is called, it spans the cache and the new tokens.
        total = shapes[caches[0].name][_time_axis(caches[0])] + shapes[tokens[0].name][1]
        for item in tokens:
            if item.meaning == "mask" and not is_fixed(item.dims[-1:]):
                shapes[item.name] = (*shapes[item.name][:-1], total)
    return shapes


def _time_axis(item: Input) -> int:
    """A cache's axis of positions: the last but one, unless only another is dynamic."""
    open_axes = [axis for axis, size in enumerate(item.dims) if axis and not isinstance(size, int)]
    usual = len(item.dims) - 2
    return usual if usual in open_axes or not open_axes else open_axes[-1]


def _is_length(symbol: str) -> bool:
    return "seq" in symbol or "len" in symbol


def _is_signal(item: Input) -> bool:
    return item.meaning == "data" and len(item.dims) > 1 and "hidden" not in item.name


def _is_square(item: Input) -> bool:
    """A mask of queries by keys, not of rows by keys."""
    return item.dims[0] == item.dims[1] and item.dims[0] not in (None, 1)


def is_fixed(dims: Sequence[int | str | None]) -> bool:
    return all(isinstance(size, int) for size in dims)
