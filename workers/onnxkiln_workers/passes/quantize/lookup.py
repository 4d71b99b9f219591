"""Read rows of a table whose last axis is quantized in blocks, around the middle code."""

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.editing.node_builder import NodeBuilder
from onnxkiln_workers.targets import Target, since


def gather_blocks(
    builder: NodeBuilder,
    target: Target,
    codes: ir.Value,
    rows: ir.Value,
    scales: ir.Value,
    zeros: ir.Value | None,
    bits: int,
    block: int,
) -> ir.Value:
    assert codes.const_value is not None
    *inner, width = codes.const_value.shape.numpy()[1:]
    if target.has_own(since.BLOCK_LOOKUP):
        return builder.op(
            "com.microsoft.GatherBlockQuantized",
            *(codes, rows, scales, *([zeros] if zeros else [])),
            bits=bits,
            block_size=block,
            gather_axis=0,
            quantize_axis=len(inner) + 1,
        )

    def shaped(value: ir.Value, *last: int) -> ir.Value:
        sizes = builder.op("Concat", builder.op("Shape", rows), builder.ints(*inner, *last), axis=0)
        return builder.op("Reshape", value, sizes)

    # What each byte stands for: its codes, the lowest bits first.
    meanings = (np.arange(256)[:, None] >> np.arange(0, 8, bits)) % 2**bits - 2 ** (bits - 1)
    stored = builder.op("Cast", builder.op("Gather", codes, rows), to=int(ir.DataType.INT32))
    numbers = builder.op("Gather", builder.constant(meanings, ir.DataType.FLOAT), stored)
    blocks = width * 8 // bits // block
    steps = shaped(builder.op("Gather", scales, rows), blocks, 1)
    return shaped(builder.op("Mul", shaped(numbers, blocks, block), steps), blocks * block)
