"""Write the LinearAttention that the tracer emits as a Scan over time.

state  = exp(decay) * state + key x value       the delta rule corrects the value first
output = scale * query . state
"""

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass

from onnxkiln_workers.passes.analysis import nodes

KIND = "com.microsoft.LinearAttention"
_DOMAIN = "onnxkiln.recurrence"
_OPERANDS = {"gated": 5, "gated_delta": 6}
_CORRECTION = """
        known = MatMul(k, decayed)
        missing = Sub(v, known)
        new = Mul(missing, b)"""


def write_out_recurrences(model: ir.Model) -> None:
    found = [node for node in model.graph.all_nodes() if nodes.kind(node) == KIND]
    for number, node in enumerate(filter(_is_plain, found)):
        text = _function(name := f"Scan{number}", node, model.opset_imports[""])
        function = ir.serde.deserialize_function(onnx.parser.parse_function(text))
        model.functions[function.identifier()] = function
        node.domain, node.op_type = _DOMAIN, name
        node.attributes.clear()
    if found:
        InlinePass()(model)
        NameFixPass()(model)


def _is_plain(node: ir.Node) -> bool:
    has_all = len(nodes.operands(node)) == _OPERANDS.get(nodes.attribute(node, "update_rule"))
    heads = {nodes.attribute(node, f"{name}_num_heads") for name in ("q", "kv")}
    return has_all and len(heads) == 1 and bool(nodes.attribute(node, "scale"))


def _function(name: str, node: ir.Node, opset: int) -> str:
    """Each step gets rows of (batch, heads, 1, width). The state is (batch, heads, key, value)."""
    steps = "qkvgb"[: len(node.inputs) - 1]
    inputs = [f"{each}_in" for each in steps]
    apart = "\n    ".join(f"{each}_all = Reshape({each}_in, by_head)" for each in steps)
    heads, scale = (nodes.attribute(node, each) for each in ("q_num_heads", "scale"))
    return f"""
<domain: "{_DOMAIN}", opset_import: ["": {opset}]>
{name} ({", ".join([*inputs[:3], "past", *inputs[3:]])}) => (output, present) {{
    by_head = Constant <value = int64[5] {{0, 0, {heads}, 1, -1}}> ()
    {apart}
    present, rows = Scan <
        num_scan_inputs = {len(steps)},
        scan_input_axes = {[1] * len(steps)},
        scan_output_axes = [1],
        body = step (float[?, ?, ?, ?] state, {", ".join(f"float[?, ?, ?, ?] {s}" for s in steps)})
            => (float[?, ?, ?, ?] next, float[?, ?, ?, ?] row) {{
        gates = Transpose <perm = [0, 1, 3, 2]> (g)
        kept = Exp(gates)
        decayed = Mul(state, kept)
        {_CORRECTION if "b" in steps else "new = Identity(v)"}
        column = Transpose <perm = [0, 1, 3, 2]> (k)
        outer = Mul(column, new)
        next = Add(decayed, outer)
        row = MatMul(q, next)
    }}> (past, {", ".join(f"{each}_all" for each in steps)})
    sizes = Shape(v_in)
    joined = Reshape(rows, sizes)
    scale = Constant <value = float {{{scale!r}}}> ()
    output = Mul(joined, scale)
}}"""
