"""What the CUDA provider's kernels ask of a node, as checks that need no GPU."""

import math

import numpy as np
import onnx
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.pipeline.package.fallbacks import holds_sizes
from tests.cuda.kernels import types_on_cuda
from tests.workers.passes.graphs import run, session

# For the operators that ONNX has no schema for: the type parameter of each input.
PARAMETERS = {
    "com.microsoft.MultiHeadAttention": ["T", "T", "T", "T", "M", "T", "T", "T"],
    "com.microsoft.MatMulNBits": ["T1", "T2", "T1", "T3"],
    "com.microsoft.GatherBlockQuantized": ["T1", "Tind", "T2", "T1"],
}
BIAS = {"MultiHeadAttention": 5, "Attention": 3}
# At or below this, `Attention` takes a key as hidden and may zero its row.
SENTINEL = {np.dtype("float32"): -1e30, np.dtype("float16"): -65504}


def broken_rules(model):
    """A sentence for each node of an `ir.Model` that CUDA would refuse, get wrong or pass on."""
    facts = Facts(model).assuming_equal_dims()
    return [
        f"{nodes.kind(node)} {node.name}: {problem}"
        for node in model.graph.all_nodes()
        for rule in (_kernel, RULES.get(nodes.kind(node)))
        for problem in (rule(facts, node) if rule else ())
    ]


def _kernel(facts, node):
    is_folded = all(facts.of(value).tensor is not None for value in nodes.operands(node))
    if is_folded or all(holds_sizes(facts, value) for value in node.outputs):
        return
    kind = nodes.kind(node)
    types = types_on_cuda(kind, facts.opset)
    if types is None:
        yield f"no kernel at opset {facts.opset}"
        return
    names = PARAMETERS.get(kind) or [
        each.type_str for each in onnx.defs.get_schema(kind, facts.opset).inputs
    ]
    for index, value in enumerate(node.inputs):
        allowed = types.get(names[min(index, len(names) - 1)])
        if value is not None and allowed is not None:
            dtype = facts.dtype(value)
            if dtype is None or dtype.name.lower() not in allowed:
                yield f"no kernel for input {index} in {dtype}"


def _multi_head_attention(facts, node):
    query, key = (facts.shape(value) for value in node.inputs[:2])
    key_mask, bias, past = (nodes.operand(node, index) for index in (4, 5, 6))
    if key_mask is not None:
        yield "a key mask sends it to its unfused kernel"
    if len(key) == 4 and (past is not None or len(node.outputs) > 1):
        yield "keys with their heads first go with no cache"
    if past is not None and len(node.outputs) < 3:
        yield "a past needs a present"
    same_length = past is None and query[1] == key[-2]
    is_vectorised = query[2] // nodes.attribute(node, "num_heads") % 8 == 0
    if bias is not None and is_vectorised and not same_length and query[1] != 1:
        yield "it would read a bias from misaligned rows"
    yield from _bias_shape(facts, node, query[1])


def _attention(facts, node):
    query, key, value = (facts.shape(each) for each in node.inputs[:3])
    past = nodes.operand(node, 4)
    if not len(query) == len(key) == len(value):
        yield "queries, keys and values differ in rank"
    if not nodes.attribute(node, "scale", 1) > 0:
        yield "its scale is not positive"
    if past is not None and len(node.outputs) < 3:
        yield "a past needs a present"
    if nodes.operand(node, 6) is not None and (past is not None or facts.opset < 24):
        yield "key lengths need opset 24, and go with no past"
    heads = nodes.attribute(node, "kv_num_heads", 1)
    if past is not None and any(shape[-1] // heads % 8 for shape in (key, value)):
        yield "it appends to a cache in whole vectors only"
    if past is None and nodes.attribute(node, "is_causal") and query[-2] != key[-2]:
        yield "without a past, causality counts from the first key"
    yield from _bias_shape(facts, node, query[-2])


def _bias_shape(facts, node, tokens):
    bias = nodes.operand(node, BIAS[node.op_type])
    if bias is not None:
        shape = facts.shape(bias)
        if len(shape) != 4 or shape[2] != tokens:
            yield "a bias broadcasts over rows and heads only"
        if facts.dtype(bias) != facts.dtype(node.inputs[0]):
            yield "its bias is of another type"


def _rotary_embedding(facts, node):
    tokens, *tables = (facts.shape(value) for value in node.inputs)
    if len(tables) == 2 and any(table[:2] != tokens[:2] for table in tables):
        yield "without positions, its tables need a row for every token"


def _blocks(node):
    if nodes.attribute(node, "bits") not in (4, 8):
        yield "it takes 4 or 8 bits"
    if nodes.attribute(node, "block_size") not in (16, 32, 64, 128, 256):
        yield "its blocks are powers of two from 16 to 256"


def _matmul_n_bits(facts, node):
    yield from _blocks(node)
    if len(nodes.operands(node)) > 4:
        yield "a group index or a bias leaves its fast kernel, or fails"


def _gather_block_quantized(facts, node):
    """It finds a block's scale and zero point by the flat index, whatever a row's length."""
    yield from _blocks(node)
    bits, block = (nodes.attribute(node, name) for name in ("bits", "block_size"))
    table = facts.shape(node.inputs[0])
    if nodes.attribute(node, "quantize_axis") != len(table) - 1:
        yield "it quantizes along the last axis only"
    if nodes.operand(node, 3) is None:
        yield "its default zero point differs between releases"
    blocks, rest = divmod(table[-1] * 8 // bits, block)
    if rest or blocks * bits % 8:
        yield "a row must hold whole blocks, and whole bytes of zero points"


RULES = {
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
    "Attention": _attention,
    "RotaryEmbedding": _rotary_embedding,
    "com.microsoft.MatMulNBits": _matmul_n_bits,
    "com.microsoft.GatherBlockQuantized": _gather_block_quantized,
}


def unsafe_biases(proto, feeds):
    """The attention biases that would give NaN or zeros on CUDA. None may be made in a branch."""
    model = ir.from_proto(onnx.load_from_string(proto.SerializeToString()))
    readers = {
        bias: node.op_type
        for node in model.graph.all_nodes()
        if node.op_type in BIAS and (bias := nodes.operand(node, BIAS[node.op_type])) is not None
    }
    model.graph.outputs.clear()
    model.graph.outputs.extend(readers)
    if not readers:
        return []
    loaded = session(ir.to_proto(model))
    return [
        bias.name
        for feed in feeds
        for (bias, reader), array in zip(readers.items(), run(loaded, feed), strict=True)
        if (array[np.isfinite(array)] <= SENTINEL[array.dtype]).any()
        or (reader == "MultiHeadAttention" and (array.max(-1) == -math.inf).any())
    ]


def flash_paths(model):
    """The form of each guarded block of a graph, which must have no bias in that branch."""
    model = model if isinstance(model, ir.Model) else ir.from_proto(model)
    forms = []
    for choice in (node for node in model.graph.all_nodes() if node.op_type == "If"):
        block, *others = nodes.attribute(choice, "then_branch")
        if not others and block.op_type in BIAS:
            assert nodes.operand(block, BIAS[block.op_type]) is None
            is_causal = any(nodes.attribute(block, n) for n in ("is_causal", "unidirectional"))
            has_lengths = block.op_type == "Attention" and nodes.operand(block, 6) is not None
            assert not (is_causal and has_lengths), "that aligns each row with its own end"
            forms.append("causal" if is_causal else "key lengths" if has_lengths else "no mask")
    return forms
