"""From calibration, the 256 levels at which each value of a region is held.

An integer kernel takes one step for a whole tensor. So each channel is first divided by a factor of
its own, which costs nothing inside a region: the kernels on both sides take it in.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.quantize.convolutions.regions import (
    Regions,
    ceiling,
    channel_shapes,
    data,
    kernel_of,
)

# Every channel gets room beyond its peak: twice what one sample added to the others' peak, at this
# quantile of the channels. That is little for edges and colours, which any picture shows, and much
# in the last layers, whose channels wait for an object that calibration may not have had.
_ROOM, _ROOM_QUANTILE = 2, 0.9
# As in SmoothQuant. The activations' part is larger here, since GPTQ looks after the weights.
_ACTIVATIONS_PART = 0.75
_QUIETEST, _DEAD = 0.05, 1e-3  # shares of the usual channel, and of the loudest
_TINY = 1e-12


class Peaks:
    """In each channel, how far the two farthest samples went below zero, and above it."""

    def __init__(self, channels: int) -> None:
        self._two = np.zeros((2, 2, channels), np.float32)

    def add(self, x: np.ndarray) -> None:
        x_NCP = x.reshape(*x.shape[:2], -1)
        peaks = np.stack([-x_NCP.min(-1), x_NCP.max(-1)], 1)
        self._two = np.sort(np.concatenate([self._two, peaks]), 0)[-2:]

    def expected(self) -> np.ndarray:
        """For either side and each channel, how far new samples may go."""
        reach = self._two[1].copy()
        for side, second in zip(reach, self._two[0], strict=True):
            if (live := side > _DEAD * side.max()).any():
                side += _ROOM * np.quantile((side - second)[live], _ROOM_QUANTILE)
        return reach


@dataclass(frozen=True, eq=False)
class Grid:
    """A value is about `(codes - zero) * step * divisors`."""

    divisors: np.ndarray  # for each channel, in a shape that broadcasts
    step: np.float32
    zero: np.uint8 | np.int8


Grids = Mapping[str | None, Grid]  # by a value's name


def choose_grids(
    graph: ir.Graph, regions: Regions, seen: Mapping[str | None, Peaks], signed: bool
) -> Grids:
    """They also suit any part of the regions. `signed` is the one form that TensorRT takes."""
    shapes = channel_shapes(graph)
    grids: dict[str | None, Grid] = {}
    for group in regions.sharing_channels():
        reach = {v: seen[v.name].expected() for v in group if v not in regions.rectified}
        readers = [node for node in regions.convolutions if data(node)[0] in group]
        divisors = _divisors(list(reach.values()), readers)
        ceilings = {value: ceiling(value.producer()) or np.inf for value in reach}
        for value, most in ceilings.items():
            if most < np.inf:  # The highest code is to do its work, in every channel.
                top = max((reach[value][1] / divisors).max(), _TINY)
                divisors = np.minimum(divisors * top, most)
        for value in reach:
            below, above = (reach[value] / divisors).max(1)
            above = min(above, ceilings[value] / divisors.max())
            grids[value.name] = _grid(divisors.reshape(shapes[value]), below, above, signed)
    for value, result in reversed(list(regions.rectified.items())):
        grids[value.name] = grids[result.name]
    for node in regions.links:
        if nodes.kind(node) in ("MaxPool", "Pad"):  # These only move codes.
            grids[node.outputs[0].name] = grids[data(node)[0].name]
    return grids


def _divisors(reaches: Sequence[np.ndarray], readers: Sequence[ir.Node]) -> np.ndarray:
    loudness = _relative(np.max([each.max(0) / max(each.max(), _TINY) for each in reaches], 0))
    mixing = [kernel_of(node) for node in readers if nodes.attribute(node, "group", 1) == 1]
    if not mixing:  # A depthwise kernel has a scale for each channel anyway.
        return loudness
    weights = np.zeros_like(loudness)
    for kernel in mixing:
        squares_OI = np.square(kernel).reshape(*kernel.shape[:2], -1).sum(-1)
        weights += (squares_OI / (squares_OI.sum(1, keepdims=True) + _TINY**2)).sum(0)
    return loudness**_ACTIVATIONS_PART / _relative(np.sqrt(weights)) ** (1 - _ACTIVATIONS_PART)


def _relative(sizes: np.ndarray) -> np.ndarray:
    """Training leaves many channels dead, and those do not count towards the usual."""
    live = sizes[sizes > _DEAD * sizes.max()]
    return np.maximum(sizes / (np.median(live) if len(live) else 1), _QUIETEST)


def _grid(divisors: np.ndarray, below: float, above: float, signed: bool) -> Grid:
    divisors = divisors.astype(np.float32)
    if signed:
        return Grid(divisors, np.float32(max(below, above, _TINY) / 127), np.int8(0))
    step = max(below + above, _TINY) / 255
    return Grid(divisors, np.float32(step), np.uint8(round(below / step)))
