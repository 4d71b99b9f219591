"""Return an output for the last token alone. This changes its shape, so it is no pass.

`skip-unread-tokens` then moves the choice back through the output head.
"""

import onnx_ir as ir

from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.passes.editing.builder import editing
from onnxkiln_workers.passes.tokens.rows import TOKENS


def keep_last_token(model: ir.Model, name: str) -> None:
    (output,) = (value for value in model.graph.outputs if value.name == name)
    with editing(Facts(model)) as (builder, *_):
        builder.anchor = output.producer()
        last = builder.op("Gather", output, builder.ints(-1), axis=TOKENS)
        builder.replace_output(output, last)
    # Optimum's IO binding sizes its buffers from the declared shape.
    if last.shape is not None:
        last.shape = ir.Shape(
            [1 if axis == TOKENS else size for axis, size in enumerate(last.shape)]
        )
    output.shape = None
