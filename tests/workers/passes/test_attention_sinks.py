"""A sink takes its share of the Softmax and has no value; the fused block has one more key."""

import math

import pytest
import torch

from onnxkiln_workers.targets import CPU, CUDA
from tests.workers.passes import blocks as b
from tests.workers.passes.blocks import HEADS, merge, qkv
from tests.workers.passes.graphs import normal, rewrite, trace

SINKS = torch.tensor([-3.0, 0.5, 2.0, 6.0])


def column(scores):
    return SINKS.view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)


def shifted(scores):
    return scores - scores.max(-1, keepdim=True).values


def last(scores, v):
    return shifted(torch.cat([scores, column(scores)], -1)).softmax(-1)[..., :-1] @ v


def first(scores, v):
    return torch.cat([column(scores), scores], -1).softmax(-1)[..., 1:] @ v


def gate(scores, v):
    return scores.softmax(-1) @ v * (scores.logsumexp(-1) - SINKS[:, None]).sigmoid()[..., None]


def masked_scores(q, k, mask):
    scores = q @ k.transpose(-1, -2) / math.sqrt(b.SIZE)
    return scores + b.additive((b.ahead(scores) <= 0) & b.keys_of(mask))


@pytest.mark.parametrize(
    ("weigh", "kv_heads", "target"),
    [(last, 2, CPU), (last, HEADS, CUDA), (first, HEADS, CPU), (gate, 2, CPU)],
)
def test_sinks_are_fused_over_a_cache_and_any_padding(weigh, kv_heads, target):
    def decoder(x, mask, *past):
        q, *new = qkv(x, kv_heads)
        present = [torch.cat(pair, 2) for pair in zip(past, new, strict=True)]
        k, v = (each.repeat_interleave(HEADS // kv_heads, 1) for each in present)
        return merge(weigh(masked_scores(q, k, mask), v)), *present

    feeds = [b.cached_feed(*shape, kv_heads) for shape in b.CACHED_SHAPES]
    model = trace(decoder, b.CACHED_AXES, feeds[4], outputs=b.CACHED_OUTPUTS)
    _, report = rewrite(model, feeds, target=target)
    (block,) = report.attention
    assert (block.fused, block.kv_heads) == (True, kv_heads)
    assert block.mask.endswith("with sinks")
    assert not {"Softmax", "ReduceLogSumExp"} & report.operators_after.keys()


def test_a_sink_may_differ_by_query_and_needs_no_mask():
    def encoder(x, context):
        q, (_, k, v) = qkv(x)[0], qkv(context)
        wider = torch.cat([q @ k.transpose(-1, -2), q.mean(-1, keepdim=True)], -1)
        return merge(wider.softmax(-1)[..., :-1] @ v)

    feeds = [{"x": normal(3, 4, b.WIDTH), "context": normal(n, 6, b.WIDTH)} for n in (3, 1)]
    model = trace(encoder, {"x": "b q -", "context": "b k -"}, feeds[0])
    assert rewrite(model, feeds)[1].attention[0].fused


NO_SINKS = {
    "another column is cut": lambda s, v: torch.cat([s, column(s)], -1).softmax(-1)[..., 1:] @ v,
    "the scores are shifted without the sink": lambda s, v: last(shifted(s), v),
    "the sink is made of the scores": lambda s, v: (
        torch.cat([s, s.mean(-1, keepdim=True)], -1).softmax(-1)[..., :-1] @ v
    ),
    "the gate is the sink's share": lambda s, v: (
        s.softmax(-1) @ v * (SINKS[:, None] - s.logsumexp(-1)).sigmoid()[..., None]
    ),
    "the gate sums over the queries": lambda s, v: (
        s.softmax(-1) @ v * (s.logsumexp(-2) - SINKS[:, None]).sigmoid()[..., None]
    ),
}


@pytest.mark.parametrize("case", NO_SINKS)
def test_what_only_looks_like_a_sink_stays(case):
    def encoder(x, mask):
        q, k, v = qkv(x)
        return merge(NO_SINKS[case](q @ k.transpose(-1, -2), v))

    (block,) = rewrite(b.export(encoder), b.FEEDS)[1].attention
    assert not block.fused
