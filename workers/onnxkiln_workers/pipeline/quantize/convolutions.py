"""The convolutions' part of a conversion. Their kernels are layers of the plan like any matrix."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.contract.accuracy import Precision
from onnxkiln_workers.targets import Target

Key = tuple[str, str]  # a file, and the name of a kernel in it
# Runs the calibration cases, and gives the values that a function chose, or only their peaks.
Observe = Callable[
    [Callable[[ir.Model, Any], list[ir.Value]], bool], Iterator[tuple[str, ir.Value, np.ndarray]]
]


class Convolutions:
    """None is lowered yet."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def sizes(self, file: str, model: ir.Model) -> dict[Key, tuple[int, bool]]:
        return {}

    def outcomes(
        self, file: str, model: ir.Model, plan: Mapping[Key, Precision]
    ) -> dict[Key, tuple[Precision, str | None]]:
        return {}

    def calibrate(self, plan: Mapping[Key, Precision], observe: Observe) -> None:
        pass

    def lower(
        self,
        file: str,
        model: ir.Model,
        plan: Mapping[Key, Precision],
        numbers: Mapping[Key, int] | None = None,
    ) -> None:
        pass
