"""Inputs in a form that both a source and its graphs can run, and what the source gave."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Annotated, Any

import numpy as np
from pydantic import GetPydanticSchema

from onnxkiln_workers.contract.request import Workload
from onnxkiln_workers.exporters.bundle.agreement import Expected
from onnxkiln_workers.exporters.bundle.manifest import Meaning
from onnxkiln_workers.exporters.bundle.masks import positions_of
from onnxkiln_workers.exporters.bundle.stored import Array

# By a graph's input: a tensor, a sequence of them, or None for an optional that is left empty.
Feed = dict[str, Annotated[Any, GetPydanticSchema(lambda _, of: of(Array | list[Array] | None))]]


@dataclass(frozen=True)
class Decoding:
    """Tokens that a decoder reads in several calls, each on the cache of the calls before it."""

    ids: Array
    mask: Array
    # Where each call ends: (5, 6, 9) is a prefill of five tokens, a step, and three tokens at once.
    ends: tuple[int, ...]

    def spans(self) -> Iterator[tuple[int, int]]:
        return pairwise((0, *self.ends))

    def inputs(self, start: int, end: int) -> dict[Meaning, np.ndarray]:
        return {
            "ids": self.ids[:, start:end].copy(),
            "mask": self.mask[:, :end].copy(),
            "positions": positions_of(self.mask)[:, start:end].copy(),
            "cache positions": np.arange(start, end),
        }


@dataclass(frozen=True)
class Case:
    name: str
    # For the whole model or, before a decoding, for its encoder. Empty for a decoder-only model.
    inputs: Feed = field(default_factory=dict)
    decoding: Decoding | None = None
    # The graph that takes `inputs`, if not the first.
    file: str | None = None
    # The source's names for the inputs that the graph names otherwise.
    source_names: dict[str, str] = field(default_factory=dict)

    def labels(self) -> Iterator[str]:
        """Of its calls, in the report."""
        if self.decoding is None:
            yield self.name
            return
        if self.inputs:
            yield f"{self.name}: encoder"
        for start, end in self.decoding.spans():
            if start == 0:
                yield f"{self.name}: prefill"
            elif end - start == 1:
                yield f"{self.name}: cached steps"
            else:
                yield f"{self.name}: {end - start} new tokens on the cache"


# A line of the report: a case with its kind of call, and an output.
Line = tuple[str, str]


@dataclass(frozen=True)
class Output:
    """What the source gave for one output of one call."""

    line: Line
    expected: Expected | None  # None if the graph has this output, and the source has not
    # Where a difference at padded positions is worth a note: the values there.
    at_padding: Expected | None = None


@dataclass(frozen=True)
class Reference:
    """A parity case. Each of its calls has a label, and outputs by their names in the graph."""

    case: Case
    calls: list[tuple[str, dict[str, Output]]]


@dataclass(frozen=True)
class Load:
    """A workload as inputs."""

    workload: Workload
    cases: list[Case]
    # Whether the calls before the last only fill its cache.
    last_call_only: bool
    items: int
    unit: str
