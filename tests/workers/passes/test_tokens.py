"""Padded and unread tokens are skipped exactly where nothing reads them."""

import numpy as np
import pytest
import torch
from onnx import helper

from tests.workers.passes import blocks as b
from tests.workers.passes.blocks import WIDTH, additive, ahead, attend, keys_of, project, qkv
from tests.workers.passes.graphs import apply, nodes_of, rewrite, run, session
from workers.contract.graphs import PASS_NAMES

FEEDS = [*b.FEEDS, b.feed(4, 2)]
MASKS = {
    "a key mask": lambda s, m: s + additive(keys_of(m)),
    "a mild mask": lambda s, m: s + (1.0 - m[:, None, None]) * -1e4,
    "with relative positions": lambda s, m: s + (ahead(s) * 0.3 + additive(keys_of(m))),
    "causal": lambda s, m: s + additive(keys_of(m) & (ahead(s) <= 0)),
    "a window": lambda s, m: s + additive(keys_of(m) & (ahead(s).abs() < 2)),
    "padded queries too": lambda s, m: s + additive(keys_of(m) & m[:, None, :, None].bool()),
}


def encoder(x, mask, edit=MASKS["a key mask"], between=lambda x: x):
    for _ in range(2):
        x = x + project(attend(*qkv(x), lambda s: edit(s, mask)), 3)
        x = torch.nn.functional.layer_norm(x, [WIDTH])
        x = between(x + project(project(x, 4).relu(), 5))
    return x


def tokens_computed(model, feed):
    """How many tokens each product with a weight is run on."""
    products = [node.output[0] for node in model.graph.node if node.op_type == "MatMul"]
    probe = type(model).FromString(model.SerializeToString())
    probe.graph.output.extend(map(helper.make_empty_tensor_value_info, products))
    outputs = run(session(probe), feed)[-len(products) :]
    return [int(np.prod(output.shape[:-1])) for output in outputs]


@pytest.mark.parametrize("case", MASKS)
def test_real_tokens_and_position_zero_stay_and_other_padding_becomes_zero(case):
    model = b.export(lambda x, mask: encoder(x, mask, MASKS[case]))
    result, _ = apply(model, PASS_NAMES)
    before, after = session(model), session(result)
    for feed in FEEDS:
        delivered = feed["mask"].astype(bool)
        delivered[:, 0] = True
        expected = run(before, feed)[0] * delivered[..., None]
        np.testing.assert_allclose(run(after, feed)[0], expected, atol=2e-4)
    right_padded = b.feed(2, 10)
    assert set(tokens_computed(result, right_padded)) == {right_padded["mask"].sum()}
    assert apply(result, PASS_NAMES)[0] == result


def masked_mean(x, mask):
    weights = mask[..., None].expand(x.shape).float()
    return (x * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


@pytest.mark.parametrize(
    "pool",
    [masked_mean, lambda x, mask: x.masked_fill(mask[..., None] == 0, -1e9).amax(1)],
    ids=["a masked mean", "a masked maximum"],
)
def test_masked_pooling_does_not_read_padding(pool):
    model = b.export(lambda x, mask: pool(encoder(x, mask), mask))
    result, _ = rewrite(model, FEEDS, PASS_NAMES)
    assert set(tokens_computed(result, b.feed(2, 10))) == {15}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, m: encoder(x, m).mean(1),
        lambda x, m: encoder(x, m)[:, 1],
        lambda x, m: (encoder(x, m) * (1 - m[..., None])).sum(1),
        lambda x, m: (encoder(x, m) * m.flip(1)[..., None]).sum(1),
        lambda x, m: encoder(x, m, between=lambda y: y + y.roll(1, 1)),
        lambda x, m: encoder(x, m, between=lambda y: y.softmax(1)),
        lambda x, m: encoder(x, m, lambda s, m: s + additive(keys_of(m), -3.0)),
        lambda x, m: encoder(x, m, lambda s, m: s + additive(keys_of(m) | (ahead(s) == 1))),
        lambda x, m: encoder(x, m, lambda s, m: s + additive(keys_of(m) & (ahead(s) != 0))),
    ],
    ids=[
        "an unmasked mean",
        "the second token",
        "a sum over the padding",
        "a sum under another mask",
        "a convolution across tokens",
        "a Softmax across tokens",
        "a mask that leaks",
        "a mask with a gap",
        "real tokens that may see no key",
    ],
)
def test_padding_that_something_reads_is_computed(function):
    result, _ = rewrite(b.export(function), FEEDS[1:], PASS_NAMES, tolerance=1e-4)
    assert tokens_computed(result, b.feed(2, 10))[-1] == 20


@pytest.mark.parametrize("case", [case for case in MASKS if case != "causal"])
@pytest.mark.parametrize("position", [0, -1])
def test_the_last_layer_runs_for_the_token_that_is_read(case, position):
    model = b.export(lambda x, mask: encoder(x, mask, MASKS[case])[:, position])
    result, _ = rewrite(model, FEEDS, PASS_NAMES, tolerance=1e-4)
    # One token a row for the last query, output projection and feed-forward pair.
    assert tokens_computed(result, b.feed(2, 10)).count(2) == 4


def test_a_causal_block_keeps_all_its_queries():
    model = b.export(lambda x, mask: encoder(x, mask, MASKS["causal"])[:, -1])
    result, _ = rewrite(model, FEEDS, PASS_NAMES)
    assert tokens_computed(result, b.feed(2, 10)).count(2) == 3
    assert len(nodes_of(result, "MultiHeadAttention")) == 2


def test_two_different_tokens_are_both_computed():
    model = b.export(lambda x, mask: (y := encoder(x, mask))[:, 0] + y[:, -1])
    assert tokens_computed(rewrite(model, FEEDS, PASS_NAMES)[0], b.feed(2, 10))[-1] == 20


def test_a_classifier_skips_padding_and_unread_tokens_alike():
    result, _ = rewrite(b.export(lambda x, mask: encoder(x, mask)[:, 0]), FEEDS, PASS_NAMES)
    assert sorted(tokens_computed(result, b.feed(2, 10))) == [2] * 4 + [15] * 8
