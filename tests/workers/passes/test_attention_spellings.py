"""However a graph spells a block, it becomes one operator with the same outputs."""

import math

import numpy as np
import onnx
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.workers.passes import blocks as b
from tests.workers.passes.blocks import HEADS, SIZE, WIDTH, attend, merge, project, qkv, split
from tests.workers.passes.graphs import apply, nodes_of, normal, parse, rewrite, trace

SCALE = 1 / math.sqrt(SIZE)


def sdpa(x, mask):
    return merge(scaled_dot_product_attention(*qkv(x)))


def scale_on_query_and_key(x, mask):
    q, k, v = qkv(x)
    return merge(((q * 0.7) @ (k.transpose(-1, -2) * (SCALE / 0.7))).softmax(-1) @ v)


def scale_before_the_split(x, mask):
    q, k, v = split(project(x, 0) * SCALE), *qkv(x)[1:]
    return merge((q @ k.permute(0, 1, 3, 2)).softmax(-1) @ v)


def key_transposed_through_reshapes(x, mask):
    q, k, v = qkv(x)
    flat = k.reshape(-1, k.shape[2], k.shape[3]).transpose(1, 2)
    turned = flat.reshape(k.shape[0], k.shape[1], k.shape[3], k.shape[2])
    return merge((q @ turned * SCALE).softmax(-1) @ v)


def heads_folded_into_the_batch(x, mask):
    batch, length = x.shape[:2]
    q, k, v = (each.reshape(batch * HEADS, -1, SIZE) for each in qkv(x))
    scores = (torch.bmm(q, k.transpose(1, 2)) * SCALE).view(batch, HEADS, length, length)
    weights = (scores + b.additive(b.keys_of(mask))).view(-1, length, length).softmax(-1)
    return merge(torch.bmm(weights, v).view(batch, HEADS, length, SIZE))


def tokens_before_the_batch(x, mask):
    batch, length = x.shape[:2]
    q, k, v = (
        project(x.transpose(0, 1), seed).view(length, batch * HEADS, SIZE).transpose(0, 1)
        for seed in range(3)
    )
    mixed = (q @ k.transpose(1, 2) * SCALE).softmax(-1) @ v
    return mixed.transpose(0, 1).reshape(length, batch, WIDTH)


def packed_by_split(x, mask):
    return attend(*map(split, project(x, 0, 3 * WIDTH).split(WIDTH, -1)))


def packed_by_permute(x, mask):
    packed = project(x, 0, 3 * WIDTH).view(x.shape[0], x.shape[1], 3, HEADS, SIZE)
    return attend(*packed.permute(2, 0, 3, 1, 4).unbind(0))


def einsum(x, mask):
    q, k, v = (project(x, seed).view(x.shape[0], -1, HEADS, SIZE) for seed in range(3))
    weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) * SCALE).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v).flatten(2)


def maximum_subtracted(x, mask):
    return attend(*qkv(x), lambda scores: scores - scores.amax(-1, keepdim=True))


def guard_without_a_mask(x, mask):
    return attend(*qkv(x), after=b.guard)


def result_left_in_heads(x, mask):
    q, k, v = qkv(x)
    return (q @ k.transpose(-1, -2) * SCALE).softmax(-1) @ v


def narrower_values(x, mask):
    v = project(x, 2, HEADS * 2).view(x.shape[0], -1, HEADS, 2).transpose(1, 2)
    return attend(*qkv(x)[:2], v)


def learned_queries(x, mask):
    return attend(torch.from_numpy(normal(1, HEADS, 3, SIZE)), *qkv(x)[1:])


def norm_on_query_and_key(x, mask):
    q, k, v = qkv(x)
    return attend(
        *(each * torch.rsqrt(each.pow(2).mean(-1, keepdim=True) + 1e-6) for each in (q, k)), v
    )


SPELLINGS = [
    sdpa,
    scale_on_query_and_key,
    scale_before_the_split,
    key_transposed_through_reshapes,
    heads_folded_into_the_batch,
    tokens_before_the_batch,
    packed_by_split,
    packed_by_permute,
    einsum,
    maximum_subtracted,
    guard_without_a_mask,
    result_left_in_heads,
    narrower_values,
    learned_queries,
    norm_on_query_and_key,
]


@pytest.mark.parametrize("shapes", ["dynamic", "fixed", "fixed at one row", "fusion alone"])
@pytest.mark.parametrize("spelling", SPELLINGS, ids=lambda function: function.__name__)
def test_each_spelling_fuses(spelling, shapes):
    feeds = {"fixed": [b.feed(3, 5)], "fixed at one row": [b.feed(1, 5)]}.get(shapes, b.FEEDS)
    model = b.export(spelling) if feeds is b.FEEDS else trace(spelling, {}, feeds[0])
    passes = {"passes": ["attention-fusion"]} if shapes == "fusion alone" else {}
    result, report = rewrite(model, feeds, **passes)
    (block,) = report.attention
    assert (block.fused, block.num_heads, block.head_size) == (True, HEADS, SIZE), block.reason
    assert not {"Softmax", "IsNaN"} & report.operators_after.keys()
    (node,) = nodes_of(result, "MultiHeadAttention")
    assert node.attributes["scale"].value == pytest.approx(SCALE)
    assert node.attributes["unidirectional"].value == 0


@pytest.mark.parametrize("opset", [11, 14, 17, 20])
def test_a_plain_block_leaves_only_its_projections(opset):
    _, report = rewrite(b.export(key_transposed_through_reshapes, opset=opset), b.FEEDS)
    assert report.operators_after == {"MatMul": 3, "Add": 3, "MultiHeadAttention": 1}
    assert report.opsets == {"ai.onnx": opset, "com.microsoft": 1}


def test_a_single_head_without_a_head_axis_fuses():
    def single(x, mask):
        q, k, v = (project(x, seed) for seed in range(3))
        return (q @ k.transpose(1, 2) * 0.1).softmax(-1) @ v

    (block,) = rewrite(b.export(single), b.FEEDS)[1].attention
    assert (block.fused, block.num_heads, block.head_size) == (True, 1, WIDTH)


def test_a_softmax_in_fp32_between_casts_fuses():
    def half(x, mask):
        q, k, v = (each.half() for each in qkv(x))
        scores = q @ k.transpose(-1, -2) * SCALE + b.additive(b.keys_of(mask), -6e4).half()
        return merge(scores.float().softmax(-1).half() @ v).float()

    # One step of float16 is 1e-3.
    _, report = rewrite(b.export(half), [b.feed(4, 9)], tolerance=4e-3)
    assert [block.fused for block in report.attention] == [True]


@pytest.mark.parametrize(
    "edit",
    [
        lambda s, x: s * torch.arange(-1, HEADS - 1)[:, None, None],
        lambda s, x: s / x[:, None, :, :1].exp() + b.ahead(s),
    ],
    ids=["per head", "per token"],
)
def test_a_scale_that_is_a_tensor_moves_to_the_queries(edit):
    model = b.export(lambda x, mask: attend(*qkv(x), lambda s: edit(s, x)))
    assert rewrite(model, b.FEEDS, tolerance=1e-4)[1].attention[0].fused


def test_sizes_baked_into_a_graph_with_dynamic_inputs_do_not_stop_it():
    def baked(x, mask):
        q, k, v = qkv(x)
        turned = k.reshape(HEADS, -1, SIZE).transpose(1, 2).reshape(1, HEADS, SIZE, -1)
        return merge(((q @ turned * SCALE) + torch.ones(1, 1, 5, 5).tril()).softmax(-1) @ v)

    (block,) = rewrite(trace(baked, b.AXES, b.feed(1, 5)), [b.feed(1, 5)])[1].attention
    assert (block.fused, block.num_heads) == (True, HEADS)


def test_a_table_of_biases_fixes_the_number_of_patches():
    def patches(image):
        x = torch.nn.functional.avg_pool2d(image, 2).flatten(2).transpose(1, 2)
        return attend(*qkv(x), lambda s: s + torch.from_numpy(normal(HEADS, 6, 6)))

    model = trace(patches, {"image": "b - h w"}, {"image": normal(2, WIDTH, 4, 6)})
    assert rewrite(model, [{"image": normal(3, WIDTH, 6, 4)}])[1].attention[0].fused


def test_blocks_of_tokens_count_as_batch():
    def local(x, mask):
        q, k, v = (project(x, seed).view(x.shape[0], -1, 3, HEADS, SIZE) for seed in range(3))
        k, v = (torch.cat([each, each.roll(1, 1)], 2) for each in (k, v))
        weights = torch.einsum("...qhd,...khd->...hqk", q, k).softmax(-1)
        return torch.einsum("...hqk,...khd->...qhd", weights, v)

    (block,) = rewrite(b.export(local), [b.feed(3, 12)], tolerance=1e-4)[1].attention
    assert (block.fused, block.num_heads) == (True, HEADS)


def repeat_by_expand(x, times):
    batch, heads, length, size = x.shape
    return x[:, :, None].expand(batch, heads, times, length, size).reshape(batch, -1, length, size)


def repeat_in_turns(x, times):
    batch, heads, length, size = x.shape
    return x[:, None].expand(batch, times, heads, length, size).reshape(batch, -1, length, size)


@pytest.mark.parametrize("hidden", [b.LOWEST, -math.inf])
@pytest.mark.parametrize(
    ("kv_heads", "repeat"),
    [
        (HEADS, lambda x, times: x),
        (2, repeat_by_expand),
        (2, repeat_in_turns),
        (2, lambda x, times: x.repeat(1, times, 1, 1)),
        (2, lambda x, times: torch.cat([x, x], 1)),
        (2, lambda x, times: x.index_select(1, torch.tensor([0, 0, 1, 1]))),
        (1, repeat_by_expand),
        (1, lambda x, times: x),
    ],
)
def test_one_operator_grows_the_cache_for_prefill_steps_and_several_tokens(
    kv_heads, repeat, hidden
):
    def cached(x, mask, past_k, past_v):
        q, k, v = qkv(x, kv_heads)
        k, v = torch.cat([past_k, k], 2), torch.cat([past_v, v], 2)

        def edit(scores):
            return scores + b.additive((b.ahead(scores) <= 0) & b.keys_of(mask), hidden)

        wide = (repeat(each, HEADS // kv_heads) for each in (k, v))
        return attend(q, *wide, edit, b.guard).reshape(x.shape), k, v

    example = b.cached_feed(2, 3, 4, kv_heads)
    model = trace(cached, b.CACHED_AXES, example, outputs=b.CACHED_OUTPUTS)
    feeds = [b.cached_feed(*shape, kv_heads) for shape in b.CACHED_SHAPES]
    result, report = rewrite(model, feeds, caches={"past_k", "past_v"})
    (block,) = report.attention
    assert (block.cache, block.num_heads, block.kv_heads) == ("appended", HEADS, kv_heads)
    (node,) = nodes_of(result, block.operator.rpartition(".")[2])
    assert [value.name for value in node.outputs[1:]] == ["present_k", "present_v"]
    assert [value.name for value in node.inputs[-2:]] == ["past_k", "past_v"]


def test_a_cache_that_the_bias_is_computed_from_stays_outside_the_operator():
    def cached(x, mask, past_k, past_v):
        q, k, v = qkv(x)
        k, v = torch.cat([past_k, k], 2), torch.cat([past_v, v], 2)
        return attend(q, k, v, lambda scores: scores + k.sum(-1)[:, :, None]), k, v

    model = trace(cached, b.CACHED_AXES, b.cached_feed(2, 3, 4), outputs=b.CACHED_OUTPUTS)
    (block,) = rewrite(model, [b.cached_feed(*shape) for shape in b.CACHED_SHAPES])[1].attention
    assert (block.fused, block.cache) == (True, "none")


@pytest.mark.parametrize("kv_heads", [HEADS, 2])
def test_cached_cross_attention_keys_are_used_as_they_lie(kv_heads):
    def cross(x, mask, past_k, past_v):
        wide = (repeat_by_expand(each, HEADS // kv_heads) for each in (past_k, past_v))
        return attend(qkv(x)[0], *wide).reshape(x.shape)

    model = trace(cross, b.CACHED_AXES, b.cached_feed(2, 3, 4, kv_heads))
    feeds = [b.cached_feed(n, s, 7, kv_heads) for n, s in [(1, 1), (3, 4), (1, 2)]]
    feeds[-1]["x"] = normal(3, 2, WIDTH)  # several beams on one row of keys
    result, report = rewrite(model, feeds, caches={"past_k", "past_v"})
    (block,) = report.attention
    (node,) = nodes_of(result, block.operator.rpartition(".")[2])
    assert block.cache == "reused"
    assert [value.name for value in node.inputs[1:3]] == ["past_k", "past_v"]


def test_keys_whose_batch_has_another_name_may_be_one_row():
    def cross(x, memory):
        return attend(qkv(x)[0], *qkv(memory)[1:])

    def feed(rows, memory_rows):
        return {"x": normal(rows, 3, WIDTH), "memory": normal(memory_rows, 5, WIDTH)}

    model = trace(cross, {"x": "b s -", "memory": "rows t -"}, feed(2, 2))
    assert rewrite(model, [feed(3, 3), feed(3, 1)])[1].attention[0].fused


def test_soft_capping_goes_into_the_operator():
    def capped(x, mask):
        return attend(*qkv(x), lambda s: (s / 2).tanh() * 2 + b.additive(b.keys_of(mask)))

    result, report = rewrite(b.export(capped), b.FEEDS)
    assert "Tanh" not in report.operators_after
    assert nodes_of(result, "Attention")[0].attributes["softcap"].value == 2


# The width is symbolic and the targets hold -1, so no shape gives the head count.
OPEN_HEADS = """(float[b,s,d] x) => (float[b,s,d] y)
    <int64[4] heads = {{0, 0, {split}}}, int64[3] flat = {{0, 0, -1}}> {{
    source = {first}(x)  r = Reshape(source, heads)
    q = Transpose<perm = [0, 2, 1, 3]>(r)  k = Transpose<perm = [0, 2, 3, 1]>(r)
    scores = MatMul(q, k)  p = Softmax(scores)  mixed = MatMul(p, q)
    back = Transpose<perm = [0, 2, 1, 3]>(mixed)  y = Reshape(back, flat) }}"""


@pytest.mark.parametrize("first", ["Neg", "com.microsoft.Inverse"])
@pytest.mark.parametrize(
    ("target", "hint"),
    [("-1, 8", {"num_heads": 4}), ("-1, 8", {"hidden_size": 32}), ("4, -1", {"hidden_size": 32})],
)
def test_a_hint_gives_the_head_count_where_no_shape_does(first, target, hint):
    model = parse(OPEN_HEADS.format(split=target, first=first))
    (refused,) = apply(model)[1].attention
    assert not refused.fused
    assert "--num-heads" in refused.reason
    x = normal(2, 32, 32) * 0.05 + np.eye(32, dtype=np.float32)
    (block,) = rewrite(model, [{"x": x}], **hint)[1].attention
    assert (block.fused, block.num_heads, block.head_size) == (True, 4, 8)


def test_a_hint_names_head_axes_of_symbolic_size():
    model = parse(
        """(float[b,n,s,d] q) => (float[b,n,s,d] y) { k = Transpose<perm = [0, 1, 3, 2]>(q)
        scores = MatMul(q, k)  p = Softmax(scores)  y = MatMul(p, q) }"""
    )
    (block,) = rewrite(model, [{"q": normal(2, 4, 5, 8)}], num_heads=4, hidden_size=32)[1].attention
    assert (block.fused, block.num_heads, block.head_size) == (True, 4, 8)


def test_shapes_overrule_a_wrong_hint():
    (block,) = rewrite(b.export(sdpa), b.FEEDS, num_heads=2, hidden_size=16)[1].attention
    assert block.num_heads == HEADS


def test_wrong_annotations_are_not_believed():
    model = onnx.shape_inference.infer_shapes(b.export(sdpa))
    for info in model.graph.value_info:
        for dim in info.type.tensor_type.shape.dim:
            if not dim.HasField("dim_value"):
                dim.dim_param = "s"
    assert apply(model)[0].graph.node == rewrite(b.export(sdpa), b.FEEDS)[0].graph.node
