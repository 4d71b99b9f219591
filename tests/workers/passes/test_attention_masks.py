"""A mask becomes a flag only where that holds at every length, and every output stays exact.

The inputs hold right, left and holed padding and a row of padding alone, and all positions are
compared, also those that see no key.
"""

import math

import numpy as np
import pytest
import torch

from onnxkiln_workers.targets import CUDA
from tests.workers.passes import blocks as b
from tests.workers.passes.blocks import HEADS, LOWEST, additive, ahead, attend, keys_of, qkv
from tests.workers.passes.graphs import nodes_of, normal, rewrite, trace

BIAS = "the graph's own, as a bias"
STORED_TRIANGLE = torch.ones(64, 64).tril().bool()
SLOPES = torch.linspace(0.1, 1, HEADS)[:, None, None]


def assigned_in_place(s, mask):
    causal = torch.full((s.shape[2], s.shape[3]), LOWEST).triu(1)
    causal = causal[None, None].expand(s.shape[0], 1, -1, -1).clone()
    padded = causal[..., : mask.shape[1]] + mask[:, None, None, :] == 0
    causal[..., : mask.shape[1]] = causal[..., : mask.shape[1]].masked_fill(padded, LOWEST)
    return s + causal


def inverted(s, mask):
    hidden = 1.0 - mask[:, None, None, :].expand(-1, 1, s.shape[2], -1).float()
    return s + hidden.masked_fill(hidden.bool(), LOWEST)


MASKS = {
    "zeros": (lambda s, m: s + torch.zeros(s.shape[0], 1, s.shape[2], s.shape[3]), "none"),
    "padding": (lambda s, m: s + additive(keys_of(m)), "padding"),
    "padding at -inf": (lambda s, m: s + additive(keys_of(m), -math.inf), "padding"),
    "padding, inverted": (inverted, "padding"),
    "padding, filled in": (lambda s, m: s.masked_fill(m[:, None, None] == 0, -1e9), "padding"),
    "padding at -10,000": (lambda s, m: s + additive(keys_of(m), -1e4), BIAS),
    "padding, subtracted": (lambda s, m: s - (1 - m[:, None, None].float()) * 1e30, BIAS),
    "padding, floored": (
        lambda s, m: s.add(additive(keys_of(m), -math.inf)).max(torch.tensor(LOWEST)),
        "padding",
    ),
    "padded queries": (lambda s, m: s + additive(m[:, None, :, None].bool()), BIAS),
    "another row's padding": (lambda s, m: s + additive(keys_of(m.flip(0))), "padding"),
    "causal": (lambda s, m: s + additive(ahead(s) <= 0), "causal"),
    "causal, by Trilu": (lambda s, m: s + torch.full_like(s[0, 0], -math.inf).triu(1), "causal"),
    "causal, stored": (
        lambda s, m: s.where(STORED_TRIANGLE[: s.shape[2], : s.shape[3]], LOWEST),
        "causal",
    ),
    "causal, too mild to be sure": (lambda s, m: s + additive(ahead(s) <= 0, -3.0), BIAS),
    "one key ahead": (lambda s, m: s + additive(ahead(s) <= 1), BIAS),
    "without the diagonal": (lambda s, m: s + additive(ahead(s) < 0), BIAS),
    "the future alone": (lambda s, m: s + additive(ahead(s) >= 0), BIAS),
    "causal after a prefix": (
        lambda s, m: s + additive((ahead(s) <= 0) | (torch.arange(s.shape[3]) < 3)),
        BIAS,
    ),
    "a window of 4": (lambda s, m: s + additive((ahead(s) <= 0) & (ahead(s) > -4)), BIAS),
    "a window of 4,096": (lambda s, m: s + additive((ahead(s) <= 0) & (ahead(s) > -4096)), BIAS),
    "causal for 4,096 keys": (
        lambda s, m: s + additive((ahead(s) <= 0) | (torch.arange(s.shape[3]) > 4096)),
        BIAS,
    ),
    "causal and padding": (
        lambda s, m: s + additive((ahead(s) <= 0) & keys_of(m)),
        "causal and padding",
    ),
    "both at -inf": (
        lambda s, m: s + additive((ahead(s) <= 0) & keys_of(m), -math.inf),
        "causal and padding",
    ),
    "both, assigned in place": (assigned_in_place, BIAS),
    "both, one after the other": (
        lambda s, m: s + additive(ahead(s) <= 0) + additive(keys_of(m)),
        BIAS,
    ),
    "a window at -inf": (
        lambda s, m: s + additive((ahead(s).abs() < 2) & keys_of(m), -math.inf),
        BIAS,
    ),
    "ALiBi": (lambda s, m: s + SLOPES * ahead(s) + additive(keys_of(m), -math.inf), BIAS),
    "a bias before the scale": (lambda s, m: (s + SLOPES * ahead(s)) * 0.5, BIAS),
}


@pytest.mark.parametrize("case", MASKS)
def test_the_mask_is_named_and_kept(case):
    edit, words = MASKS[case]
    model = b.export(lambda x, mask: attend(*qkv(x), lambda s: edit(s, mask), b.guard))
    result, report = rewrite(model, b.FEEDS)
    (block,) = report.attention
    assert block.fused, block.reason
    assert block.mask == words
    assert "Softmax" not in report.operators_after
    for node in nodes_of(result, "MultiHeadAttention"):
        assert node.attributes["unidirectional"].value == block.mask.startswith("causal")


@pytest.mark.parametrize("case", [case for case in MASKS if case != "padded queries"][1::2])
def test_the_mask_is_kept_with_grouped_keys(case):
    model = b.export(lambda x, m: attend(*qkv(x, 1), lambda s: MASKS[case][0](s, m), b.guard))
    assert rewrite(model, b.FEEDS)[1].attention[0].operator == "Attention"


def test_a_window_longer_than_any_probe_still_acts_past_its_length():
    edit = MASKS["a window of 4,096"][0]
    model = b.export(lambda x, mask: attend(*qkv(x), lambda s: edit(s, mask)))
    long = b.feed(1, 4200)
    long["x"][0, :50] *= 8  # keys that would dominate if the window let them in
    (block,) = rewrite(model, [long], tolerance=1e-4)[1].attention
    assert (block.fused, block.mask) == (True, BIAS)


def test_a_causal_mask_folded_into_a_constant_is_recognised():
    def fixed(x, mask):
        return attend(*qkv(x), lambda s: s + torch.full((5, 5), -math.inf).triu(1))

    assert rewrite(trace(fixed, {}, b.feed(2, 5)), [b.feed(2, 5)])[1].attention[0].mask == "causal"


@pytest.mark.parametrize("first_key", [False, True])
def test_fewer_queries_than_keys_without_a_cache_is_no_flag(first_key):
    def cross(x, memory):
        def edit(s):
            shift = s.shape[3] - s.shape[2] if first_key else 0
            return s + additive(ahead(s) + shift <= 0)

        return attend(qkv(x)[0], *qkv(memory)[1:], edit)

    def feed(queries, keys):
        return {"x": normal(2, queries, b.WIDTH), "memory": normal(2, keys, b.WIDTH)}

    model = trace(cross, {"x": "b s -", "memory": "b t -"}, feed(2, 5))
    assert rewrite(model, [feed(3, 7), feed(1, 4)])[1].attention[0].mask == BIAS


def test_a_mild_fill_may_be_followed_by_another_mask():
    def edit(s, mask):
        return s.masked_fill(ahead(s) > 0, -1e9).masked_fill(~keys_of(mask), -1e9)

    model = b.export(lambda x, mask: attend(*qkv(x), lambda s: edit(s, mask)))
    assert rewrite(model, [b.feed(2, 9)])[1].attention[0].fused


def test_a_mask_applied_again_after_the_softmax_fuses():
    def twice(x, mask):
        hidden = ~(keys_of(mask) & mask[:, None, :, None].bool())
        return attend(
            *qkv(x), lambda s: s.masked_fill(hidden, LOWEST), lambda p: p.masked_fill(hidden, 0)
        )

    assert rewrite(b.export(twice), b.FEEDS)[1].attention[0].fused


def test_padding_does_not_leak_when_scores_are_large():
    model = b.export(lambda x, m: attend(*qkv(x), lambda s: s * 1e4 + additive(keys_of(m))))
    (block,) = rewrite(model, [b.feed(4, 6)], tolerance=1e-4)[1].attention
    assert (block.fused, block.mask) == (True, "padding")


@pytest.mark.parametrize("shape", [(3, 1, 1, 5), (1, 1, 5, 5), (3, HEADS, 5, 5), (5, 5)])
def test_a_fed_bias_may_broadcast_on_any_axis(shape):
    def fed(x, bias):
        return attend(*qkv(x), lambda s: s + bias)

    example = {"x": normal(2, 4, b.WIDTH), "bias": normal(2, 1, 4, 4)}
    model = trace(fed, {"x": "b s -", "bias": "p q r t"}, example)
    if len(shape) != 4:
        model.graph.input[1].type.tensor_type.ClearField("shape")
    feeds = [{"x": normal(3, 5, b.WIDTH), "bias": normal(*shape)}]
    assert rewrite(model, feeds)[1].attention[0].fused


def test_layers_share_one_mask():
    def stack(x, mask, layers):
        for _ in range(layers):
            x = attend(*qkv(x, 1), lambda s: MASKS["both at -inf"][0](s, mask), b.guard)
        return x

    one, three = (
        rewrite(b.export(lambda x, mask, n=n: stack(x, mask, n)), b.FEEDS)[1] for n in (1, 3)
    )
    grown = {op for op, count in three.operators_after.items() if count != one.operators_after[op]}
    assert grown == {"MatMul", "Add", "Attention", "Mul"}  # Mul zeroes a query with no key


def test_for_cuda_padding_goes_in_as_a_bias():
    model = b.export(lambda x, m: attend(*qkv(x), lambda s: MASKS["padding"][0](s, m)))
    result, _ = rewrite(model, b.FEEDS, target=CUDA)
    *_, key_mask, bias = nodes_of(result, "MultiHeadAttention")[0].inputs
    assert key_mask is None
    assert bias is not None


def cosine(x, mask, hidden, epsilon=0.0):
    q, _, v = qkv(x)
    k = b.split(x)
    k = k / (k.norm(dim=-1, keepdim=True) + epsilon)
    return attend(q, k, v, lambda scores: scores.masked_fill(hidden(scores, mask), -1e9))


def zero_padded():
    feed = {"x": normal(2, 5, b.WIDTH), "mask": np.array([[1] * 5, [1, 1, 1, 0, 0]])}
    return feed | {"x": feed["x"] * feed["mask"][..., None].astype(np.float32)}


def test_keys_that_are_nan_under_the_mask_stay_hidden():
    model = b.export(lambda x, mask: cosine(x, mask, lambda _, mask: ~keys_of(mask)))
    assert rewrite(model, [zero_padded()])[1].attention[0].fused


@pytest.mark.parametrize(("epsilon", "fused"), [(0.0, False), (1e-6, True)])
def test_scores_that_may_be_nan_for_some_queries_are_explained(epsilon, fused):
    model = b.export(lambda x, mask: cosine(x, mask, lambda s, _: ahead(s) > 0, epsilon))
    (block,) = rewrite(model, [zero_padded()])[1].attention
    assert block.fused == fused
    assert fused or "NaN" in block.reason


def test_a_square_causal_mask_lets_a_lone_query_see_every_key():
    def square(context, x):
        mask = torch.full((x.shape[1], x.shape[1]), -math.inf).triu(1)
        return attend(qkv(x)[0], *qkv(context)[1:], lambda scores: scores + mask)

    feeds = [{"context": normal(2, 9, b.WIDTH), "x": normal(2, n, b.WIDTH)} for n in (9, 1)]
    model = trace(square, {"context": "b k -", "x": "b q -"}, feeds[0])
    (block,) = rewrite(model, feeds)[1].attention
    assert (block.fused, block.mask) == (True, BIAS)


def test_a_query_that_is_not_finite_keeps_the_zeros_of_its_nan_guard_in_every_layer():
    def layers(x, positions):
        factor = (1 + positions.float()).log()[:, None, :, None]
        for _ in range(2):
            q, k, v = qkv(x)
            x = x + attend(q * factor, k, v, lambda s: s + additive(ahead(s) <= 0), b.guard)
        return x

    feed = {"x": normal(2, 4, b.WIDTH), "positions": np.array([[-2, -1, 0, 1], [0, 1, 2, 3]])}
    model = trace(layers, {"x": "b s -", "positions": "b s"}, feed)
    assert [block.fused for block in rewrite(model, [feed])[1].attention] == [True, True]
