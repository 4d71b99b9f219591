"""Round a convolution's kernel: a matrix on patches of its input, with a scale for each output."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.quantize.convolutions.grids import Grid
from onnxkiln_workers.passes.quantize.convolutions.regions import constant, kernel_of
from onnxkiln_workers.passes.quantize.encoding import PORTABLE_BITS
from onnxkiln_workers.passes.quantize.rounding import round_matrix

# Of each sample. More did not make ResNet-50 more exact.
_PATCHES = 256
# GPTQ's time grows with the cube of a patch, and calibration has too few of the large ones.
_LARGEST_GPTQ_PATCH = 1200
_LARGEST_BIAS = 2**29  # It is summed with the products in 32 bits.
_LEAST_SCALE = 1e-12


class Patches:
    """What calibration saw under one convolution's window."""

    def __init__(self, node: ir.Node) -> None:
        _, inputs, *self._window = kernel_of(node).shape
        self._pads = np.reshape(nodes.attribute(node, "pads", [0, 0] * len(self._window)), (2, -1))
        self._dilations = nodes.attribute(node, "dilations", [1] * len(self._window))
        groups = nodes.attribute(node, "group", 1)
        size = groups * inputs * int(np.prod(self._window))
        self.count, self.sum_I = 0, np.zeros(size)
        uses_gptq = groups == 1 and size <= _LARGEST_GPTQ_PATCH
        self.gram_II = np.zeros((size, size), np.float32) if uses_gptq else None

    def add(self, x: np.ndarray) -> None:
        spans = (np.array(self._window) - 1) * self._dilations + 1
        before, after = self._pads
        after = np.maximum(after, spans - before - x.shape[2:])  # where `auto_pad` pads
        x = np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)])
        windows = sliding_window_view(x, tuple(spans), tuple(range(2, x.ndim)))
        taps = (slice(None, None, each) for each in [1] * x.ndim + [*self._dilations])
        windows = np.moveaxis(windows[tuple(taps)], 1, x.ndim - 1)
        places = windows.shape[: x.ndim - 1]
        chosen = np.random.default_rng(self.count).permutation(np.prod(places))[: _PATCHES * len(x)]
        rows_TI = windows[np.unravel_index(chosen, places)].reshape(len(chosen), -1)
        self.count += len(rows_TI)
        self.sum_I += rows_TI.sum(0)
        if self.gram_II is not None:
            self.gram_II += rows_TI.T @ rows_TI


@dataclass(frozen=True)
class EncodedKernel:
    codes: np.ndarray  # int8, in the kernel's shape
    scales_O: np.ndarray
    bias_O: np.ndarray  # int32
    bias_scales_O: np.ndarray


def encode_kernel(node: ir.Node, before: Grid, after: Grid, seen: Patches) -> EncodedKernel:
    kernel, groups = kernel_of(node), nodes.attribute(node, "group", 1)
    divisors_I = np.repeat(before.divisors.ravel(), kernel[0, 0].size)
    divisors_O = after.divisors.ravel()
    exact_GOI = kernel.reshape(groups, len(kernel) // groups, -1) * divisors_I.reshape(
        groups, 1, -1
    )
    exact_OI = exact_GOI.reshape(len(kernel), -1) / divisors_O[:, None]
    if kernel.shape[:2] == (groups, 1) and groups > 1:  # Depthwise kernels add in 32 bits.
        scales_O = np.maximum(np.abs(exact_OI).max(1) / 127, _LEAST_SCALE)
        rounded_OI = exact_OI
    else:
        gram = None if seen.gram_II is None else seen.gram_II / np.outer(divisors_I, divisors_I)
        result = round_matrix(exact_OI.T, PORTABLE_BITS, exact_OI.shape[1], True, gram)
        rounded_OI = ((result.codes_IO - result.zeros_BO) * result.scales_BO).T
        # A kernel of zeros has any scale, but its bias is still rounded by it.
        scales_O = np.where(rounded_OI.any(1), np.abs(result.scales_BO[0]), _LEAST_SCALE)

    bias = constant(nodes.operand(node, 2))
    bias_O = np.zeros_like(divisors_O) if bias is None else bias / divisors_O
    scales_O = np.maximum(scales_O, np.abs(bias_O) / before.step / _LARGEST_BIAS).astype(np.float32)
    codes_OI = np.rint(rounded_OI / scales_O[:, None])
    # Bias correction: inputs lie to one side of zero, so the rounding errors do not average out.
    errors_GOI = (exact_OI - codes_OI * scales_O[:, None]).reshape(exact_GOI.shape)
    mean_GI = (seen.sum_I / max(seen.count, 1) / divisors_I).reshape(groups, -1)
    bias_O = bias_O + np.einsum("goi,gi->go", errors_GOI, mean_GI).ravel()
    bias_scales_O = scales_O * before.step
    return EncodedKernel(
        codes_OI.astype(np.int8).reshape(kernel.shape),
        scales_O,
        np.rint(bias_O / bias_scales_O).astype(np.int32),
        bias_scales_O,
    )
