"""Replace the nodes that read a weight by ones that read its codes.

    before          in blocks                 per token
    MatMul(x, W)    MatMulNBits(x / s, W')    r = max |x / s| of each token
                                              MatMulIntegerToFloat(round(127 x / s / r), W') * r
    Gather(W, i)    GatherBlockQuantized      Gather(W', i) * Gather(scales, i)

W' is s * W, rounded. DynamicQuantizeMatMul would scale the whole batch at once, which costs
accuracy and makes a row's result depend on its neighbours. A table that is also the output head is
stored once, and both nodes read it.
"""

from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.quantize.encoding import Encoded, packed
from onnxkiln_workers.passes.quantize.splicing import Splicer
from onnxkiln_workers.passes.quantize.weights import Weight

# MatMulNBits computes in int8 at this level; at any other it is no faster than fp32.
_INT8_ARITHMETIC = 4
_LEAST_RANGE = 1e-20  # of a token that is all zeros


def quantize(
    model: ir.Model, encoded: Mapping[Weight, Encoded], switches: Mapping[Weight, int] | None = None
) -> None:
    """With `switches`, each weight is quantized only in the runs that give its number."""
    splicer = Splicer(model)
    for node, weight in _readers(model, encoded):
        build = _lookup if node in weight.lookups else _product
        switch = None if switches is None else switches[weight]
        splicer.replace(node, partial(build, splicer, node, weight, encoded[weight]), switch)
    splicer.finish()


def imitate_half(model: ir.Model, switches: Mapping[Weight, int]) -> None:
    """In the runs that give its number, a weight and its activations are rounded to fp16."""
    splicer = Splicer(model)

    def rounded(value: ir.Value) -> ir.Value:
        half = splicer.op("Cast", value, to=int(ir.DataType.FLOAT16))
        # The session would drop two Casts that meet.
        same = splicer.op("Reshape", half, splicer.op("Shape", value))
        return splicer.op("Cast", same, to=int(ir.DataType.FLOAT))

    def build(node: ir.Node, floats: int) -> ir.Value:
        operands = nodes.operands(node)
        return splicer.like(node, [*map(rounded, operands[:floats]), *operands[floats:]])

    for node, weight in _readers(model, switches):
        splicer.replace(node, partial(build, node, 1 + (node in weight.products)), switches[weight])
    splicer.finish()


def _readers(model: ir.Model, weights: Iterable[Weight]) -> list[tuple[ir.Node, Weight]]:
    owners = {node: weight for weight in weights for node in (*weight.products, *weight.lookups)}
    return [(node, owners[node]) for node in model.graph.all_nodes() if node in owners]


def _product(splicer: Splicer, node: ir.Node, weight: Weight, encoded: Encoded) -> ir.Value:
    x = _divided(splicer, nodes.operands(node)[0], encoded)
    multiply = _times_blocks if encoded.format.in_blocks else _times_integers
    result = multiply(splicer, x, weight, encoded)
    bias = nodes.operand(node, 2)
    return result if bias is None else splicer.op("Add", result, bias)


def _divided(splicer: Splicer, x: ir.Value, encoded: Encoded) -> ir.Value:
    if (divisors := encoded.divisors_I) is None:
        return x
    factors = splicer.constant(divisors.tobytes(), lambda: 1 / divisors)
    return splicer.shared((x, factors), partial(splicer.op, "Mul", x, factors))


def _times_blocks(splicer: Splicer, x: ir.Value, weight: Weight, encoded: Encoded) -> ir.Value:
    bits, rounded = encoded.format.bits, encoded.rounded
    inputs, outputs = weight.matrix_IO.shape
    shape = (outputs, len(rounded.scales_BO), encoded.block * bits // 8)
    if weight.lookups:  # The session folds this Reshape when it loads the graph.
        codes = splicer.op("Reshape", _table(splicer, weight, encoded), splicer.small(shape, "i8"))
    else:
        codes = splicer.constant(weight, lambda: packed(rounded.codes_IO.T, bits).reshape(shape))
    operands = [x, codes, _block_scales(splicer, weight, encoded)]
    if not encoded.centred:
        operands.append(_zeros(splicer, weight, encoded))
    return splicer.op(
        "com.microsoft.MatMulNBits",
        *operands,
        K=inputs,
        N=outputs,
        bits=bits,
        block_size=encoded.block,
        accuracy_level=_INT8_ARITHMETIC,
    )


def _times_integers(splicer: Splicer, x: ir.Value, weight: Weight, encoded: Encoded) -> ir.Value:
    step, middle = splicer.small(1 / 127, np.float32), splicer.small(128, np.uint8)

    def per_token() -> tuple[ir.Value, ir.Value]:
        below = splicer.op("Neg", splicer.reduce("ReduceMin", x, -1))
        above = splicer.reduce("ReduceMax", x, -1)
        ranges = splicer.op("Max", above, below, splicer.small(_LEAST_RANGE, np.float32))
        return splicer.op("QuantizeLinear", splicer.op("Div", x, ranges), step, middle), ranges

    tokens, ranges = splicer.shared(x, per_token)
    if weight.lookups:
        codes = splicer.op("Transpose", _table(splicer, weight, encoded), perm=[1, 0])
    else:
        codes = splicer.constant(weight, lambda: _signed(encoded))
    scales = _channel_scales(splicer, weight, encoded)
    product = splicer.op("com.microsoft.MatMulIntegerToFloat", tokens, codes, step, scales, middle)
    return splicer.op("Mul", product, ranges)


def _lookup(splicer: Splicer, node: ir.Node, weight: Weight, encoded: Encoded) -> ir.Value:
    return _divided(splicer, _rows(splicer, nodes.operands(node)[1], weight, encoded), encoded)


def _rows(splicer: Splicer, ids: ir.Value, weight: Weight, encoded: Encoded) -> ir.Value:
    table = _table(splicer, weight, encoded)
    last = splicer.small([-1], np.int64)
    if not encoded.format.in_blocks:
        rows = splicer.op("Cast", splicer.op("Gather", table, ids), to=int(ir.DataType.FLOAT))
        scales = splicer.op(
            "Reshape", _channel_scales(splicer, weight, encoded), splicer.small([-1, 1], "i8")
        )
        return splicer.op("Mul", rows, splicer.op("Gather", scales, ids))
    operands = [table, ids, _block_scales(splicer, weight, encoded)]
    if len(encoded.rounded.zeros_BO) * encoded.format.bits % 8 == 0:
        # Without them, CUDA's kernel has taken zero and not the middle code in some releases.
        operands.append(_zeros(splicer, weight, encoded))
    rows = splicer.op(
        "com.microsoft.GatherBlockQuantized",
        *operands,
        bits=encoded.format.bits,
        block_size=encoded.block,
        gather_axis=0,
        quantize_axis=1,
    )
    if (width := len(weight.matrix_IO)) % encoded.block == 0:
        return rows
    return splicer.op("Slice", rows, splicer.small([0], "i8"), splicer.small([width], "i8"), last)


def _table(splicer: Splicer, weight: Weight, encoded: Encoded) -> ir.Value:
    if encoded.format.in_blocks:
        bits = encoded.format.bits
        return splicer.constant(weight, lambda: packed(encoded.rounded.codes_IO.T, bits))
    return splicer.constant(weight, lambda: _signed(encoded).T)


def _signed(encoded: Encoded) -> np.ndarray:
    return (encoded.rounded.codes_IO - encoded.rounded.zeros_BO.astype(np.int16)).astype(np.int8)


def _zeros(splicer: Splicer, weight: Weight, encoded: Encoded) -> ir.Value:
    bits = encoded.format.bits
    return splicer.constant((weight, "zeros"), lambda: packed(encoded.rounded.zeros_BO.T, bits))


def _block_scales(splicer: Splicer, weight: Weight, encoded: Encoded) -> ir.Value:
    return splicer.constant((weight, "scales"), lambda: encoded.rounded.scales_BO.T)


def _channel_scales(splicer: Splicer, weight: Weight, encoded: Encoded) -> ir.Value:
    return splicer.constant((weight, "scales"), lambda: encoded.rounded.scales_BO[0])
