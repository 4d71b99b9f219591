"""What is emitted for CUDA keeps to its kernels' rules, and still computes the same on a CPU."""

import math

import onnx
import onnx_ir as ir
import pytest
import torch

from onnxkiln_workers.passes.editing import opset
from onnxkiln_workers.targets import CPU, CUDA
from tests.cuda import kernels
from tests.cuda.rules import broken_rules, unsafe_biases
from tests.workers.passes import blocks as b
from tests.workers.passes.graphs import apply, normal, rewrite, trace
from tests.workers.passes.half.conversion import halved
from tests.workers.passes.test_attention_masks import MASKS

STANDARD = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})


def masked(case, kv_heads=b.HEADS, after=b.guard):
    edit = MASKS[case][0]
    return b.export(lambda x, m: b.attend(*b.qkv(x, kv_heads), lambda s: edit(s, m), after))


@pytest.mark.parametrize("kv_heads", [b.HEADS, 1])
@pytest.mark.parametrize(
    "case",
    [
        *("padding", "padding at -inf", "padding, subtracted", "padding at -10,000", "causal"),
        *("causal and padding", "both at -inf", "both, one after the other", "ALiBi"),
    ],
)
def test_each_mask_reaches_the_operator_in_a_form_that_cuda_takes(case, kv_heads):
    result, report = rewrite(masked(case, kv_heads), b.FEEDS, target=CUDA)
    assert report.attention[0].fused
    for model in (result, halved(result, target=CUDA)[0]):
        assert broken_rules(ir.from_proto(model)) == []
        assert unsafe_biases(model, b.FEEDS) == []


def cached(size, hidden=b.LOWEST, shapes=b.CACHED_SHAPES, window=None):
    """A block on a cache, with heads of this size, and feeds for it."""

    def block(x, mask, past_k, past_v):
        q, k, v = (each[..., :size] for each in b.qkv(x))
        k, v = torch.cat([past_k, k], 2), torch.cat([past_v, v], 2)

        def edit(scores):
            visible = (b.ahead(scores) <= 0) & b.keys_of(mask)
            visible = visible & (b.ahead(scores) > -window) if window else visible
            return scores + b.additive(visible, hidden)

        return b.attend(q, k, v, edit, b.guard).reshape(*x.shape[:2], b.HEADS * size), k, v

    def feed(*shape):
        whole = b.cached_feed(*shape)
        return whole | {name: whole[name][..., :size].copy() for name in ("past_k", "past_v")}

    model = trace(block, b.CACHED_AXES, feed(2, 3, 4), outputs=b.CACHED_OUTPUTS)
    return model, [feed(*shape) for shape in shapes]


@pytest.mark.parametrize("hidden", [b.LOWEST, -math.inf])
@pytest.mark.parametrize(
    ("size", "operator", "cache"),
    [(8, "Attention", "appended"), (6, "com.microsoft.MultiHeadAttention", "none")],
)
def test_a_cache_goes_where_cuda_handles_it(size, operator, cache, hidden):
    model, feeds = cached(size, hidden)
    result, report = rewrite(model, feeds, target=CUDA)
    assert (report.attention[0].operator, report.attention[0].cache) == (operator, cache)
    assert broken_rules(ir.from_proto(result)) == []
    assert unsafe_biases(result, feeds) == []


def test_the_rules_refuse_what_is_emitted_for_the_cpu():
    (problem,) = broken_rules(ir.from_proto(apply(masked("padding"))[0]))
    assert "key mask" in problem
    assert unsafe_biases(apply(masked("causal and padding", 1))[0], b.FEEDS)
    assert unsafe_biases(apply(masked("a window of 4"))[0], b.FEEDS)


def test_the_opset_is_not_raised_where_a_node_would_lose_its_kernel():
    def pooled(x):
        x = torch.nn.functional.max_pool1d(x, 2)
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

    feed = {"x": normal(2, 3, 16)}
    model = trace(pooled, {"x": "b s -"}, feed)
    (problem,) = broken_rules(ir.from_proto(apply(model)[0]))
    assert "MaxPool" in problem
    assert broken_rules(ir.from_proto(rewrite(model, [feed], target=CUDA)[0])) == []


def has_kernel(kind, version, dtype):
    types = onnx.defs.has(kind, version) and kernels.types_on_cuda(kind, version)
    return bool(types) and any(dtype in allowed for allowed in types.values())


def test_the_operators_that_lose_their_kernel_are_all_listed():
    lost = {
        kind
        for kind in STANDARD
        for old in range(opset.OLDEST, opset.MODERN)
        if has_kernel(kind, old, "float") and not has_kernel(kind, opset.MODERN, "float")
        if not onnx.defs.get_schema(kind, opset.MODERN).deprecated
    }
    assert lost | CPU.old_opsets_only == CUDA.old_opsets_only


def test_the_operators_without_an_fp16_kernel_are_all_listed():
    fp32_only = {
        kind
        for kind in STANDARD
        for version in range(12, opset.MODERN + 1)
        if has_kernel(kind, version, "float") and not has_kernel(kind, version, "float16")
        if "tensor(float16)" in onnx.defs.get_schema(kind, version).inputs[0].types
    }
    assert fp32_only == CUDA.without_fp16
