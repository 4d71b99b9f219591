"""The oldest onnxruntime that runs a graph rightly; and keeping older ones from loading it.

Most releases refuse a graph that is too new for them. A few load it and give wrong numbers, so
such a graph gets a local function that those cannot load. It takes no part in any result.
`tests/runtimes` holds each rule here against the releases themselves.
"""

from collections.abc import Iterator
from functools import cache

import onnx
import onnx_ir as ir

from onnxkiln_workers.contract.targets import OLDEST_RELEASE
from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.passes.editing.prune import discard
from onnxkiln_workers.targets import since

DOMAIN = "onnxkiln"
# No opset is new in these releases, so the function tries a kernel, on constants.
_TRIALS = {
    # It does not exist before.
    since.BLOCKS_OF_8_BITS: f"""
        x = Constant <value = float[1, 16] {{{", ".join("0" * 16)}}}> ()
        codes = Constant <value = uint8[1, 1, 16] {{{", ".join("0" * 16)}}}> ()
        scale = Constant <value = float[1] {{1}}> ()
        y = com.microsoft.MatMulNBits
            <K = 16, N = 1, bits = 8, block_size = 16, accuracy_level = 4> (x, codes, scale)
    """,
    # If the second key leaks through the mask, the index is out of range, and the session meets
    # that as it folds constants.
    since.CAP_BEFORE_MASK: """
        q = Constant <value = float[1, 1, 1, 1] {0}> ()
        v = Constant <value = float[1, 1, 2, 1] {0, 100}> ()
        mask = Constant <value = float[1, 2] {0, -1e9}> ()
        one = Constant <value = float[1] {0}> ()
        leak = Attention <softcap = 1.0> (q, v, v, mask)
        index = Cast <to = 7> (leak)
        y = Gather(one, index)
    """,
}


def oldest_release(model: ir.Model) -> int:
    opset = model.opset_imports.get("", 1)
    found = [
        *(release for version, release in since.OPSETS.items() if opset >= version),
        *(release for version, release in since.IR_VERSIONS.items() if model.ir_version >= version),
        *(int(name.rpartition("_")[2]) for own, name, _ in model.functions if own == DOMAIN),
    ]
    for node in model.graph.all_nodes():
        kind = nodes.kind(node)
        if kind == "QuantizeLinear" and opset >= 23:
            found.append(since.MODERN_OPSET)
        elif kind == "com.microsoft.GatherBlockQuantized" and "bits" in node.attributes:
            found.append(since.BLOCK_LOOKUP)
        elif kind == "com.microsoft.MatMulNBits" and nodes.attribute(node, "bits") == 8:
            found.append(since.BLOCKS_OF_8_BITS)
        elif kind == "com.microsoft.LinearAttention":
            found.append(since.LINEAR_ATTENTION)
        elif kind == "com.microsoft.QMoE" and "accuracy_level" in node.attributes:
            found.append(since.INT8_EXPERTS)
    return max(found, default=OLDEST_RELEASE)


def right_from(model: ir.Model) -> int:
    """Where it is later than `oldest_release`, those between load the graph and are wrong."""
    return max([oldest_release(model), *_right_from(model)])


def bar_wrong_releases(model: ir.Model) -> None:
    remove_bar(model)
    if (needed := right_from(model)) == oldest_release(model):
        return
    name = f"NeedsOnnxruntime_1_{needed}"
    if needed in _TRIALS:
        text = f'<domain: "{DOMAIN}"> {name} () => (y) {{{_TRIALS[needed]}}}'
        function = onnx.parser.parse_function(text)
        function.opset_import.extend(
            onnx.helper.make_opsetid(*each) for each in model.opset_imports.items()
        )
        model.graph.append(ir.node(name, [], domain=DOMAIN, outputs=[ir.val(name)], name=name))
        model.opset_imports[DOMAIN] = 1
    else:
        opset = min(version for version, release in since.OPSETS.items() if release >= needed)
        imports = [onnx.helper.make_opsetid("", opset)]
        function = onnx.helper.make_function(DOMAIN, name, [], [], [], imports)
    model.functions[DOMAIN, name, ""] = ir.serde.deserialize_function(function)
    model.ir_version = max(model.ir_version, 8)  # the first with functions


def remove_bar(model: ir.Model) -> None:
    for node in [node for node in model.graph if node.domain == DOMAIN]:
        discard(node)
    for key in [key for key in model.functions if key[0] == DOMAIN]:
        del model.functions[key]
    model.opset_imports.pop(DOMAIN, None)


def _right_from(model: ir.Model) -> Iterator[int]:
    blocks = [node for node in model.graph.all_nodes() if nodes.kind(node) in nodes.ATTENTION]
    facts = cache(lambda: Facts(model))

    def heads(node: ir.Node, index: int) -> object:
        return (facts().shape(node.inputs[index]) or (None, None))[1]

    for node in model.graph.all_nodes():
        if nodes.kind(node) in (nodes.MOE, "com.microsoft.QMoE"):
            # The CPU's kernels came between 1.23.0 and 1.23.2. Before 1.25, QMoE misreads 4-bit
            # weights where an expert is half as wide as the model.
            yield since.EXPERTS if nodes.attribute(node, "expert_weight_bits") == 4 else 24
    for node in blocks:
        at = nodes.ATTENTION[nodes.kind(node)].bias
        has_bias = nodes.operand(node, at) is not None
        if node.domain:
            # Up to 1.21.0 it reads past the end of a bias that all heads share, after one row.
            if has_bias and heads(node, at) != nodes.attribute(node, "num_heads"):
                yield since.SHARED_BIAS
            continue
        counts = [nodes.attribute(node, f"{name}_num_heads") for name in ("q", "kv")]
        queries, keys = counts if all(counts) else (heads(node, 0), heads(node, 1))
        if keys not in (1, queries):  # 1.23.0 pairs the heads wrongly.
            yield since.MODERN_OPSET
        if has_bias and nodes.attribute(node, "softcap"):
            yield since.CAP_BEFORE_MASK
