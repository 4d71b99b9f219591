"""The convolutions' part of a conversion. Their kernels are layers of the plan like any matrix."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.contract.accuracy import Precision
from onnxkiln_workers.passes.quantize.convolutions.grids import Grids, Peaks, choose_grids
from onnxkiln_workers.passes.quantize.convolutions.kernels import Kernel, find_kernels
from onnxkiln_workers.passes.quantize.convolutions.regions import Regions, data, regions_of
from onnxkiln_workers.passes.quantize.convolutions.rewrite import lower, lower_switched
from onnxkiln_workers.passes.quantize.convolutions.rounding import (
    EncodedKernel,
    Patches,
    encode_kernel,
)
from onnxkiln_workers.pipeline.runtime.progress import counted
from onnxkiln_workers.targets import Target

Key = tuple[str, str]  # a file, and the name of a kernel in it
Plan = Mapping[Key, Precision]
# Runs the calibration cases, and gives the values that a function chose, or only their peaks.
Observe = Callable[
    [Callable[[ir.Model, Any], list[ir.Value]], bool], Iterator[tuple[str, ir.Value, np.ndarray]]
]

_NO_INT4 = "Convolutions have no 4-bit kernel."
_UNSEEN = "No calibration sample gave it finite values, so it has no range."


class Convolutions:
    """Calibrates and rounds once: the ranges of all convolutions serve any part of them."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._keys: set[Key] = set()  # that can be lowered
        self._is_calibrated = False
        self._grids: dict[str, Grids] = {}  # by file
        self._encoded: dict[Key, EncodedKernel] = {}

    def sizes(self, file: str, model: ir.Model) -> dict[Key, tuple[int, bool]]:
        """In parameters of a layer after the last one: an early kernel is small, but much read."""
        kernels = [each for each in find_kernels(model, self._target) if each.obstacle is None]
        fewest = min((kernel.positions for kernel in kernels), default=1)
        sizes = {_key(file, kernel): (round(kernel.work / fewest), True) for kernel in kernels}
        self._keys |= sizes.keys()
        return sizes

    def outcomes(
        self, file: str, model: ir.Model, plan: Plan
    ) -> dict[Key, tuple[Precision, str | None]]:
        """Each kernel's precision, and the reason if it is not the planned one."""
        outcomes: dict[Key, tuple[Precision, str | None]] = {}
        for kernel in find_kernels(model, self._target):
            planned = plan.get(key := _key(file, kernel), "fp32")
            if planned == "fp32" or key not in self._encoded:
                outcomes[key] = "fp32", kernel.obstacle or _UNSEEN
            else:
                outcomes[key] = "int8", _NO_INT4 if planned == "int4" else None
        return outcomes

    def calibrate(self, plan: Plan, observe: Observe) -> None:
        if self._is_calibrated or not self._keys & plan.keys():
            return
        self._is_calibrated = True
        watchers: dict[ir.Value, _Watcher] = {}

        def choose(model: ir.Model, _: object) -> list[ir.Value]:
            kernels = [each for each in find_kernels(model, self._target) if each.obstacle is None]
            watcher = _Watcher(model.graph, kernels)
            watchers.update(dict.fromkeys(values := watcher.watch(), watcher))
            return values

        files: dict[str, _Watcher] = {}
        for file, value, elements in observe(choose, False):
            files.setdefault(file, watchers[value]).add(value, elements)
        for file, watcher in files.items():
            self._round(file, watcher)

    def lower(
        self, file: str, model: ir.Model, plan: Plan, numbers: Mapping[Key, int] | None = None
    ) -> None:
        """With `numbers`, each kernel is lowered only in the runs that give its number."""
        if file not in self._grids:
            return
        keys = {kernel.node: _key(file, kernel) for kernel in find_kernels(model, self._target)}
        keys = {node: key for node, key in keys.items() if plan.get(key, "fp32") != "fp32"}
        if numbers is None:
            lower(model, {n: self._encoded[key] for n, key in keys.items()}, self._grids[file])
        else:
            switches = {node: (self._encoded[key], numbers[key]) for node, key in keys.items()}
            lower_switched(model, switches, self._grids[file])

    def _round(self, file: str, seen: "_Watcher") -> None:
        if len(seen.peaks) < len(seen.regions.values):  # They stay in fp32.
            return
        signed = not self._target.has_own_operators
        grids = self._grids[file] = choose_grids(seen.graph, seen.regions, seen.peaks, signed)
        for kernel in counted(seen.kernels, "rounding convolution"):
            node = kernel.node
            around = grids[data(node)[0].name], grids[node.outputs[0].name]
            self._encoded[_key(file, kernel)] = encode_kernel(node, *around, seen.patches.pop(node))


@dataclass
class _Watcher:
    """What calibration sees in one graph. A value arrives flat, after its shape."""

    graph: ir.Graph
    kernels: list[Kernel]
    regions: Regions = field(init=False)
    peaks: dict[str | None, Peaks] = field(default_factory=dict)
    patches: dict[ir.Node, Patches] = field(default_factory=dict)
    _shapes: set[ir.Value] = field(default_factory=set)
    _last_shape: tuple[int, ...] = ()

    def watch(self) -> list[ir.Value]:
        self.patches = {kernel.node: Patches(kernel.node) for kernel in self.kernels}
        regions = self.regions = regions_of(self.graph, self.patches)
        watched: list[ir.Value] = []
        for value in regions.values:
            shape = ir.node("Shape", [value])
            as_floats = ir.node("Cast", shape.outputs, {"to": int(ir.DataType.FLOAT)})
            for node in (shape, as_floats):
                node.name = node.outputs[0].name = f"watched {node.op_type} of {value.name}"
                self.graph.append(node)
            self._shapes.add(as_floats.outputs[0])
            watched += [as_floats.outputs[0], value]
        return watched

    def add(self, value: ir.Value, elements: np.ndarray) -> None:
        if value in self._shapes:
            self._last_shape = tuple(elements.astype(int))
        elif elements.size and np.isfinite(elements).all():
            x = elements.reshape(self._last_shape)
            self.peaks.setdefault(value.name, Peaks(x.shape[1])).add(x)
            for node in self.patches.keys() & value.consumers():
                self.patches[node].add(x)


def _key(file: str, kernel: Kernel) -> Key:
    return file, str(kernel.value.name)
