"""Find the stacked weights of a mixture of experts, round them, and read their codes.

    before                        after
    MoE(x, logits, up, down)      QMoE(x, logits, up', down')
    Gemm(x, Gather(stack, n))     Gemm(x, GatherBlockQuantized(stack', n))

A stack is [experts, outputs, inputs]. Calibration takes no part: it shows each expert only a few
tokens, and some none.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir
import onnxruntime

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.editing.node_builder import NodeBuilder
from onnxkiln_workers.passes.quantize.lookup import gather_blocks
from onnxkiln_workers.passes.quantize.rounding import BLOCKS, packed, round_matrix
from onnxkiln_workers.targets import Target, since

_LEAST_BLOCK = 16
_BLOCKS_AT_ONCE = 2048  # which stay in the processor's cache
_UP, _UP_BIAS, _DOWN, _DOWN_BIAS = range(2, 6)  # among MoE's inputs


@dataclass(frozen=True, eq=False)
class Experts:
    """The stacks that one operator reads. They are one layer, with one precision."""

    stacks: tuple[ir.Value, ...]
    products: tuple[ir.Node, ...]  # MoE, or the Gather that picks a matrix for a Gemm
    # Why they have to stay as they are.
    obstacle: str | None
    lookups: tuple[ir.Node, ...] = ()  # as a `Weight` may have

    @property
    def value(self) -> ir.Value:
        return self.stacks[0]

    @property
    def count(self) -> int:
        return _shape(self.value)[0]

    @property
    def parameters(self) -> int:
        return sum(int(np.prod(_shape(stack))) for stack in self.stacks)

    @property
    def readers(self) -> tuple[str, ...]:
        return tuple(map(nodes.label, self.products))

    @property
    def name(self) -> str:
        return self.readers[0]


def find_experts(model: ir.Model, target: Target) -> list[Experts]:
    readers: dict[tuple[ir.Value, ...], list[ir.Node]] = defaultdict(list)
    for node in model.graph.all_nodes():
        stacks = tuple(filter(_is_stack, places := _stacks_of(node)))
        if stacks and len(stacks) == len(places):
            readers[stacks].append(node)
    return [
        Experts(stacks, tuple(own), _obstacle(stacks, own, target))
        for stacks, own in readers.items()
    ]


def _stacks_of(node: ir.Node) -> list[ir.Value]:
    if nodes.kind(node) == nodes.MOE:
        return [value for index in (_UP, _DOWN) if (value := node.inputs[index]) is not None]
    if nodes.kind(node) == "Gather" and nodes.attribute(node, "axis", 0) == 0:
        reader = nodes.only_reader(node.outputs[0])
        if reader and nodes.kind(reader) == "Gemm" and nodes.attribute(reader, "transB"):
            return nodes.operands(node)[:1] if reader.inputs[1] is node.outputs[0] else []
    return []


def _is_stack(value: ir.Value) -> bool:
    tensor = value.const_value
    return tensor is not None and tensor.dtype == ir.DataType.FLOAT and len(tensor.shape) == 3


def _shape(stack: ir.Value) -> tuple[int, ...]:
    assert stack.const_value is not None
    return tuple(stack.const_value.shape.numpy())


def _obstacle(stacks: tuple[ir.Value, ...], readers: list[ir.Node], target: Target) -> str | None:
    if not target.quantizes_experts:
        return f"{target.name} has no kernel for quantized experts on fp32 activations."
    if any(stack.is_graph_input() or stack.is_graph_output() for stack in stacks):
        return "It is an input or output of the graph."
    if any(node not in readers for stack in stacks for node in stack.consumers()):
        return "Other nodes share these experts' weights."
    if any(nodes.kind(node) == nodes.MOE and not _is_interleaved_swiglu(node) for node in readers):
        return "QMoE takes only SwiGLU experts with interleaved weights."
    if any(_shape(stack)[2] % _LEAST_BLOCK for stack in stacks):
        return f"Quantized experts need widths that are multiples of {_LEAST_BLOCK}."
    return None


def _is_interleaved_swiglu(node: ir.Node) -> bool:
    form = nodes.attribute(node, "activation_type"), nodes.attribute(node, "swiglu_fusion")
    return form == ("swiglu", 1) and not any(node.inputs[_DOWN_BIAS + 1 :])


@dataclass(frozen=True)
class EncodedExperts:
    bits: int
    block: int
    # For each stack. Zero is the middle code: up to 1.30, QMoE misreads zero points at some sizes.
    codes: tuple[np.ndarray, ...]
    scales: tuple[np.ndarray, ...]


def encode_experts(experts: Experts, bits: int) -> EncodedExperts:
    widths = [_shape(stack)[2] for stack in experts.stacks]
    block = int(np.gcd.reduce([BLOCKS[bits], *widths]))
    # In 1.30, one block in each row of the first stack makes QMoE expect that of the second too.
    if _LEAST_BLOCK < block == widths[0] < widths[-1]:
        block //= 2
    codes, scales = zip(*(_rounded(stack, bits, block) for stack in experts.stacks), strict=True)
    return EncodedExperts(bits, block, codes, scales)


def _rounded(stack: ir.Value, bits: int, block: int) -> tuple[np.ndarray, np.ndarray]:
    assert stack.const_value is not None
    blocks = stack.const_value.numpy().reshape(-1, block)
    codes = np.empty((len(blocks), block * bits // 8), np.uint8)
    scales = np.empty(len(blocks), np.float32)
    for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
        part = slice(start, start + _BLOCKS_AT_ONCE)
        rounded = round_matrix(blocks[part].T, bits, block, centred=True, gram_II=None)
        codes[part], scales[part] = packed(rounded.codes_IO.T, bits), rounded.scales_BO[0]
    rows = _shape(stack)[:2]
    return codes.reshape(*rows, -1), scales.reshape(*rows, -1)


@dataclass
class QuantizedExperts:
    """Their codes are stored once, in the main graph."""

    main: NodeBuilder
    encoded: EncodedExperts
    target: Target

    def read(self, node: ir.Node, builder: NodeBuilder) -> ir.Value:
        bits, block = self.encoded.bits, self.encoded.block
        if nodes.kind(node) == "Gather":
            ((codes, scales),) = self._stored
            return gather_blocks(
                builder, self.target, codes, nodes.operands(node)[1], scales, None, bits, block
            )
        up, down = self._stored
        # Without `accuracy_level`, 4 bits are no faster than 8.
        has_level = int(onnxruntime.__version__.split(".")[1]) >= since.INT8_EXPERTS
        has_level &= self.target.has(since.INT8_EXPERTS)
        return builder.op(
            "com.microsoft.QMoE",
            *node.inputs[:_UP],
            *(*up, nodes.operand(node, _UP_BIAS), *down, nodes.operand(node, _DOWN_BIAS)),
            **node.attributes,
            expert_weight_bits=bits,
            block_size=block,
            accuracy_level=4 if bits == 4 and has_level else None,
        )

    @cached_property
    def _stored(self) -> list[list[ir.Value]]:
        pairs = zip(self.encoded.codes, self.encoded.scales, strict=True)
        return [[self.main.weight(ir.Tensor(array)) for array in pair] for pair in pairs]
