"""Replace the nodes that read a weight by ones that read its codes.

    before          in blocks                 per token
    MatMul(x, W)    MatMulNBits(x / s, W')    r = max |x / s| of each token
                                              MatMulIntegerToFloat(round(127 x / s / r), W') * r
    Gather(W, i)    GatherBlockQuantized      Gather(W', i) * Gather(scales, i)

    as QDQ          DequantizeLinear(QuantizeLinear(x / s)) . DequantizeLinear(W')

W' is s * W, rounded. DynamicQuantizeMatMul would scale the whole batch at once, which costs
accuracy and makes a row's result depend on its neighbours. A table that is also the output head is
stored once, and both nodes read it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.editing.node_builder import NodeBuilder, building
from onnxkiln_workers.passes.quantize.encoding import Encoded
from onnxkiln_workers.passes.quantize.experts import EncodedExperts, Experts, QuantizedExperts
from onnxkiln_workers.passes.quantize.lookup import gather_blocks
from onnxkiln_workers.passes.quantize.rounding import packed
from onnxkiln_workers.passes.quantize.weights import Weight
from onnxkiln_workers.targets import CPU, Target

# The graph input that says which of the switched replacements is on.
SWITCH = "kiln_switch"
# MatMulNBits computes in int8 at this level; at any other it is no faster than fp32.
_INT8_ARITHMETIC = 4
_LEAST_RANGE = 1e-20  # of a token that is all zeros
_FLOAT = ir.DataType.FLOAT
_ROUNDED = {"Gather": (0,), nodes.MOE: (0, 1, 2, 4)}  # operands; a product has two

_Rebuild = Callable[[ir.Node, NodeBuilder], ir.Value]


def quantize(
    model: ir.Model,
    encoded: Mapping[Weight | Experts, Encoded | EncodedExperts],
    switches: Mapping[Weight | Experts, int] | None = None,
    target: Target = CPU,
) -> None:
    """With `switches`, each weight is quantized only in the runs that give its number."""
    with building(model, NodeBuilder) as builders:
        rebuilds = {w: _reading(builders[0], w, codes, target) for w, codes in encoded.items()}
        _replace_readers(builders, rebuilds, switches)


def _reading(
    main: NodeBuilder, weight: Weight | Experts, encoded: Encoded | EncodedExperts, target: Target
) -> _Rebuild:
    if isinstance(encoded, EncodedExperts):
        return QuantizedExperts(main, encoded, target).read
    assert isinstance(weight, Weight)
    return _Quantized(main, weight, encoded, target).read


def imitate_half(model: ir.Model, switches: Mapping[Weight | Experts, int]) -> None:
    """In the runs that give its number, a weight and its activations are rounded to fp16."""
    with building(model, NodeBuilder) as builders:
        _replace_readers(builders, dict.fromkeys(switches, _on_rounded_operands), switches)


def _replace_readers(
    builders: list[NodeBuilder],
    rebuilds: Mapping[Weight | Experts, _Rebuild],
    switches: Mapping[Weight | Experts, int] | None,
) -> None:
    owners = {node: weight for weight in rebuilds for node in (*weight.products, *weight.lookups)}
    for builder in builders:
        for node in filter(
            owners.__contains__, builder.find("MatMul", "Gemm", "Gather", nodes.MOE)
        ):
            rebuild, old = partial(rebuilds[owners[node]], node), node.outputs[0]
            if switches is None:
                new = rebuild(builder)
            else:
                new = switched(builder, node, rebuild, switches[owners[node]])
            new.type, new.shape = old.type, old.shape
            builder.replace(old, new)


def switched(
    builder: NodeBuilder, node: ir.Node, rebuild: Callable[[NodeBuilder], ir.Value], number: int
) -> ir.Value:
    """The rebuilt node's result in the runs that give this number, and else its own."""
    inputs = builder.model.graph.inputs
    if inputs[-1].name != SWITCH:
        inputs.append(ir.val(SWITCH, ir.DataType.INT64, [1]))
    is_on = builder.op("Equal", inputs[-1], builder.ints(number))
    off = builder.subgraph(
        lambda inner: inner.op(nodes.kind(node), *node.inputs, **node.attributes)
    )
    return builder.op("If", is_on, then_branch=builder.subgraph(rebuild), else_branch=off)


def _on_rounded_operands(node: ir.Node, builder: NodeBuilder) -> ir.Value:
    """The node again, with its activations and weights rounded to fp16."""
    operands = list(node.inputs)
    for index in _ROUNDED.get(nodes.kind(node), (0, 1)):
        half = builder.op("Cast", operands[index], to=int(ir.DataType.FLOAT16))
        # The session would drop two Casts that meet.
        same = builder.op("Reshape", half, builder.op("Shape", operands[index]))
        operands[index] = builder.op("Cast", same, to=int(_FLOAT))
    return builder.op(nodes.kind(node), *operands, **node.attributes)


@dataclass
class _Quantized:
    """One weight's codes. They are stored once, in the main graph, whichever branches read them."""

    main: NodeBuilder
    weight: Weight
    encoded: Encoded
    target: Target

    def read(self, node: ir.Node, builder: NodeBuilder) -> ir.Value:
        first, second, *bias = nodes.operands(node)
        in_blocks = self.encoded.format.in_blocks
        if node in self.weight.lookups:
            look_up = self._rows_of_blocks if in_blocks else self._rows_of_integers
            return self._divided(builder, look_up(builder, second))
        multiply = self._times_blocks if in_blocks else self._times_integers
        multiply = self._times_dequantized if self.encoded.format.qdq else multiply
        result = multiply(builder, self._divided(builder, first))
        return builder.op("Add", result, *bias) if bias else result

    def _divided(self, builder: NodeBuilder, x: ir.Value) -> ir.Value:
        divisors = self.encoded.divisors_I
        return x if divisors is None else builder.op("Mul", x, self.main.constant(1 / divisors))

    def _times_blocks(self, builder: NodeBuilder, x: ir.Value) -> ir.Value:
        codes, (inputs, outputs) = self._codes, self.weight.matrix_IO.shape
        if self.weight.lookups:  # The session folds this Reshape when it loads the graph.
            codes = builder.op("Reshape", codes, builder.ints(*self._by_block))
        zeros = [] if self.encoded.centred else [self._zeros]
        return builder.op(
            "com.microsoft.MatMulNBits",
            *(x, codes, self._scales, *zeros),
            K=inputs,
            N=outputs,
            bits=self.encoded.format.bits,
            block_size=self.encoded.block,
            accuracy_level=_INT8_ARITHMETIC,
        )

    def _times_integers(self, builder: NodeBuilder, x: ir.Value) -> ir.Value:
        step, middle = builder.constant(1 / 127, _FLOAT), builder.constant(128, ir.DataType.UINT8)
        below = builder.op("Neg", builder.reduce_last_axis("ReduceMin", x))
        above = builder.reduce_last_axis("ReduceMax", x)
        ranges = builder.op("Max", above, below, builder.constant(_LEAST_RANGE, _FLOAT))
        # Up to onnxruntime 1.31, a reduction of no tokens keeps its axis whole.
        ranges = builder.op("Slice", ranges, *map(builder.ints, (0, 1, -1)))
        tokens = builder.op("QuantizeLinear", builder.op("Div", x, ranges), step, middle)
        codes = self._codes
        if self.weight.lookups:
            codes = builder.op("Transpose", codes, perm=[1, 0])
        operands = tokens, codes, step, self._scales, middle
        product = builder.op("com.microsoft.MatMulIntegerToFloat", *operands)
        return builder.op("Mul", product, ranges)

    def _times_dequantized(self, builder: NodeBuilder, x: ir.Value) -> ir.Value:
        """Symmetric and signed, the one form that TensorRT takes."""
        if self.encoded.peak and self.encoded.format.qdq == "both":
            step = builder.constant(self.encoded.peak / 127, _FLOAT)
            zero = builder.constant(0, ir.DataType.INT8)
            x = builder.op("QuantizeLinear", x, step, zero)
            x = builder.op("DequantizeLinear", x, step, zero)
        codes, (_, outputs) = self._codes, self.weight.matrix_IO.shape
        if self.weight.lookups:
            codes = builder.op("Transpose", codes, perm=[1, 0])
        zeros = self.main.constant(np.zeros(outputs, np.int8))
        matrix = builder.op("DequantizeLinear", codes, self._scales, zeros, axis=1)
        return builder.op("MatMul", x, matrix)

    def _rows_of_integers(self, builder: NodeBuilder, ids: ir.Value) -> ir.Value:
        rows = builder.op("Cast", builder.op("Gather", self._codes, ids), to=int(_FLOAT))
        scales = builder.op("Reshape", self._scales, builder.ints(-1, 1))
        return builder.op("Mul", rows, builder.op("Gather", scales, ids))

    def _rows_of_blocks(self, builder: NodeBuilder, ids: ir.Value) -> ir.Value:
        bits, block = self.encoded.format.bits, self.encoded.block
        # Without them, CUDA's kernel has taken zero and not the middle code in some releases.
        zeros = self._zeros if len(self.encoded.rounded.zeros_BO) * bits % 8 == 0 else None
        rows = gather_blocks(
            builder, self.target, self._codes, ids, self._scales, zeros, bits, block
        )
        if (width := len(self.weight.matrix_IO)) % block == 0:
            return rows
        return builder.op("Slice", rows, *map(builder.ints, (0, width, -1)))

    @cached_property
    def _codes(self) -> ir.Value:
        """In the form that a lookup reads, if there is one."""
        format, rounded, is_table = self.encoded.format, self.encoded.rounded, self.weight.lookups
        if format.in_blocks:
            rows = packed(rounded.codes_IO.T, format.bits)
            return self._store(rows if is_table else rows.reshape(self._by_block))
        signed = (rounded.codes_IO - rounded.zeros_BO.astype(np.int16)).astype(np.int8)
        return self._store(signed.T if is_table else signed)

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
