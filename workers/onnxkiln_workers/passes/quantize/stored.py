"""A weight's codes in a graph, and the nodes that read them.

    before          in blocks                 per token
    MatMul(x, W)    MatMulNBits(x / s, W')    r = max |x / s| of each token
                                              MatMulIntegerToFloat(round(127 x / s / r), W') * r
    Gather(W, i)    GatherBlockQuantized      Gather(W', i) * Gather(scales, i)

    static          MatMulIntegerToFloat(QuantizeLinear(x / s), W', bias)
    as QDQ          DequantizeLinear(QuantizeLinear(x / s)) . DequantizeLinear(W')

W' is s * W, rounded. DynamicQuantizeMatMul would scale the whole batch at once, which costs
accuracy and makes a row's result depend on its neighbours. A table that is also the output head is
stored once, and both nodes read it.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.editing.node_builder import NodeBuilder
from onnxkiln_workers.passes.quantize.encoding import Encoded
from onnxkiln_workers.passes.quantize.lookup import gather_blocks
from onnxkiln_workers.passes.quantize.rescoring import rescored
from onnxkiln_workers.passes.quantize.rounding import packed
from onnxkiln_workers.targets import Target

# MatMulNBits computes in int8 at this level; at any other it is no faster than fp32.
_INT8_ARITHMETIC = 4
_LEAST_RANGE = 1e-20  # of a token that is all zeros
_FLOAT, _UINT8 = ir.DataType.FLOAT, ir.DataType.UINT8


@dataclass
class Stored:
    """The codes are stored once, in the main graph, whichever branches read them."""

    main: NodeBuilder
    encoded: Encoded
    inputs: int  # of the matrix
    is_table: bool  # whether its rows are looked up
    target: Target

    def times(self, builder: NodeBuilder, x: ir.Value, bias: ir.Value | None) -> ir.Value:
        x, format = self._divided(builder, x), self.encoded.format
        if self.encoded.is_static:
            return self._times_static(builder, x, bias)
        multiply = self._times_blocks if format.in_blocks else self._times_integers
        result = (self._times_dequantized if format.qdq else multiply)(builder, x)
        if format.is_rescored:
            result = rescored(builder, result, x, lambda ids: self._rows(builder, ids))
        return result if bias is None else builder.op("Add", result, bias)

    def look_up(self, builder: NodeBuilder, ids: ir.Value) -> ir.Value:
        return self._divided(builder, self._rows(builder, ids))

    def _divided(self, builder: NodeBuilder, x: ir.Value) -> ir.Value:
        divisors = self.encoded.divisors_I
        return x if divisors is None else builder.op("Mul", x, self.main.constant(1 / divisors))

    def _times_blocks(self, builder: NodeBuilder, x: ir.Value) -> ir.Value:
        codes = self._codes
        if self.is_table:  # The session folds this Reshape when it loads the graph.
            codes = builder.op("Reshape", codes, builder.ints(*self._by_block))
        zeros = [] if self.encoded.centred else [self._zeros]
        return builder.op(
            "com.microsoft.MatMulNBits",
            *(x, codes, self._scales, *zeros),
            K=self.inputs,
            N=self.encoded.outputs,
            bits=self.encoded.format.bits,
            block_size=self.encoded.block,
            accuracy_level=_INT8_ARITHMETIC,
        )

    def _times_integers(self, builder: NodeBuilder, x: ir.Value) -> ir.Value:
        step, middle = builder.constant(1 / 127, _FLOAT), builder.constant(128, _UINT8)
        below = builder.op("Neg", builder.reduce_last_axis("ReduceMin", x))
        above = builder.reduce_last_axis("ReduceMax", x)
        ranges = builder.op("Max", above, below, builder.constant(_LEAST_RANGE, _FLOAT))
        # Up to onnxruntime 1.31, a reduction of no tokens keeps its axis whole.
        ranges = builder.op("Slice", ranges, *map(builder.ints, (0, 1, -1)))
        product = self._in_integers(builder, builder.op("Div", x, ranges), step, middle)
        return builder.op("Mul", product, ranges)

    def _times_static(self, builder: NodeBuilder, x: ir.Value, bias: ir.Value | None) -> ir.Value:
        assert self.encoded.span is not None
        step, zero = self.encoded.span.step, self.encoded.span.zero
        grid = builder.constant(step, _FLOAT), builder.constant(zero, _UINT8)
        if bias is None or bias.shape == ir.Shape([self.encoded.outputs]):
            return self._in_integers(builder, x, *grid, bias)
        return builder.op("Add", self._in_integers(builder, x, *grid), bias)

    def _in_integers(
        self,
        builder: NodeBuilder,
        x: ir.Value,
        step: ir.Value,
        zero: ir.Value,
        bias: ir.Value | None = None,
    ) -> ir.Value:
        tokens = builder.op("QuantizeLinear", x, step, zero)
        operands = tokens, self._matrix(builder), step, self._scales, zero
        added = () if bias is None else (None, bias)
        return builder.op("com.microsoft.MatMulIntegerToFloat", *operands, *added)

    def _times_dequantized(self, builder: NodeBuilder, x: ir.Value) -> ir.Value:
        """Symmetric and signed, the one form that TensorRT takes."""
        if (span := self.encoded.span) and span.peak and self.encoded.format.qdq == "both":
            step = builder.constant(span.peak / 127, _FLOAT)
            zero = builder.constant(0, ir.DataType.INT8)
            x = builder.op("QuantizeLinear", x, step, zero)
            x = builder.op("DequantizeLinear", x, step, zero)
        zeros = self.main.constant(np.zeros(self.encoded.outputs, np.int8))
        matrix = builder.op("DequantizeLinear", self._matrix(builder), self._scales, zeros, axis=1)
        return builder.op("MatMul", x, matrix)

    def _matrix(self, builder: NodeBuilder) -> ir.Value:
        return builder.op("Transpose", self._codes, perm=[1, 0]) if self.is_table else self._codes

    def _rows(self, builder: NodeBuilder, ids: ir.Value) -> ir.Value:
        if not self.encoded.format.in_blocks:
            rows = builder.op("Cast", builder.op("Gather", self._codes, ids), to=int(_FLOAT))
            scales = builder.op("Reshape", self._scales, builder.ints(-1, 1))
            return builder.op("Mul", rows, builder.op("Gather", scales, ids))
        rows = self._rows_of_blocks(builder, ids)
        if self._remainder is None:
            return rows
        return builder.op("Add", rows, self._remainder._rows_of_blocks(builder, ids))

    def _rows_of_blocks(self, builder: NodeBuilder, ids: ir.Value) -> ir.Value:
        bits, block = self.encoded.format.bits, self.encoded.block
        # Without them, CUDA's kernel has taken zero and not the middle code in some releases.
        zeros = self._zeros if len(self.encoded.rounded.zeros_BO) * bits % 8 == 0 else None
        rows = gather_blocks(
            builder, self.target, self._codes, ids, self._scales, zeros, bits, block
        )
        if self.inputs % block == 0:
            return rows
        return builder.op("Slice", rows, *map(builder.ints, (0, self.inputs, -1)))

    @cached_property
    def _remainder(self) -> "Stored | None":
        if (remainder := self.encoded.remainder) is None:
            return None
        return Stored(self.main, remainder, self.inputs, True, self.target)

    @cached_property
    def _codes(self) -> ir.Value:
        """In the form that a lookup reads, if there is one."""
        format, rounded = self.encoded.format, self.encoded.rounded
        if format.in_blocks:
            rows = packed(rounded.codes_IO.T, format.bits)
            return self._store(rows if self.is_table else rows.reshape(self._by_block))
        signed = (rounded.codes_IO - rounded.zeros_BO.astype(np.int16)).astype(np.int8)
        return self._store(signed.T if self.is_table else signed)

    @cached_property
    def _scales(self) -> ir.Value:
        scales = self.encoded.rounded.scales_BO
        return self._store(scales.T if self.encoded.format.in_blocks else scales[0])

    @cached_property
    def _zeros(self) -> ir.Value:
        return self._store(packed(self.encoded.rounded.zeros_BO.T, self.encoded.format.bits))

    @property
    def _by_block(self) -> tuple[int, int, int]:
        blocks, outputs = self.encoded.rounded.scales_BO.shape
        return outputs, blocks, self.encoded.block * self.encoded.format.bits // 8

    def _store(self, array: np.ndarray) -> ir.Value:
        return self.main.weight(ir.Tensor(np.ascontiguousarray(array)))
