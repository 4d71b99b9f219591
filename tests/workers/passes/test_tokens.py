"""Padded and unread tokens are skipped exactly where nothing reads them."""

import numpy as np
import pytest
import torch
from onnx import helper

from onnxkiln_workers.contract.graphs import PASS_NAMES
from onnxkiln_workers.exporters.bundle.masks import padding_mask
from onnxkiln_workers.exporters.checkpoint.sentence_head import POOLINGS
from tests.workers.passes import blocks as b
from tests.workers.passes.blocks import WIDTH, additive, ahead, attend, keys_of, project, qkv
from tests.workers.passes.graphs import apply, normal, parse, rewrite, run, session, trace

# The shape of a parity case, so that a job checks each way that attention may take.
RAGGED = b.feed(3, 77) | {"mask": padding_mask(3, 77, "right")}
FEEDS = [*b.FEEDS, b.feed(4, 2), RAGGED, b.feed(2, 5) | {"mask": np.ones((2, 5), np.int64)}]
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
        x = x + project(attend(*qkv(x), lambda s: edit(s, mask)).reshape(x.shape), 3)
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


@pytest.mark.parametrize("is_one_stack", [False, True])
def test_padding_is_skipped_behind_a_mask_that_is_looked_up_and_a_nan_guard(is_one_stack):
    """As transformers 5 builds a mask, and as SDPA is exported."""

    def layer(x, mask):
        rows, places = torch.arange(x.shape[0])[:, None, None, None], torch.arange(x.shape[1])
        visible = (places[:, None] >= 0) & mask.bool()[rows, torch.arange(mask.shape[1])]
        x = x + attend(*qkv(x), lambda s: s + additive(visible, -np.inf), b.guard)
        return masked_mean(project(x, 3), mask)

    result, _ = rewrite(b.export(layer), FEEDS, PASS_NAMES, is_one_stack=is_one_stack)
    assert set(tokens_computed(result, b.feed(2, 10))) == {15}


def masked_mean(x, mask):
    weights = mask[..., None].expand(x.shape).float()
    return (x * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


def masked_twice(x, mask):
    weights = mask.float()[..., None]
    return (x * weights * weights).sum(1)


@pytest.mark.parametrize(
    "pool",
    [masked_mean, lambda x, mask: x.masked_fill(mask[..., None] == 0, -1e9).amax(1), masked_twice],
    ids=["a masked mean", "a masked maximum", "a sum that is masked twice"],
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
    assert sum(node.op_type in ("If", "MultiHeadAttention") for node in result.graph.node) == 2


def test_two_different_tokens_are_both_computed():
    model = b.export(lambda x, mask: (y := encoder(x, mask))[:, 0] + y[:, -1])
    assert tokens_computed(rewrite(model, FEEDS, PASS_NAMES)[0], b.feed(2, 10))[-1] == 20


def test_a_classifier_skips_padding_and_unread_tokens_alike():
    result, _ = rewrite(b.export(lambda x, mask: encoder(x, mask)[:, 0]), FEEDS, PASS_NAMES)
    assert sorted(tokens_computed(result, b.feed(2, 10))) == [2] * 4 + [15] * 8


@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize("case", ["a key mask", "causal"])
def test_every_sentence_pooling_skips_padding_and_keeps_its_embedding(pooling, case):
    def embed(x, mask):
        return POOLINGS[pooling](encoder(x, mask, MASKS[case]), mask[..., None].float())

    result, _ = rewrite(b.export(embed), FEEDS, PASS_NAMES, tolerance=1e-4)
    assert set(tokens_computed(result, b.feed(2, 10))) == {15}


@pytest.mark.parametrize(
    "scores",
    [lambda m: 1 - m, lambda m: m * -torch.ones_like(m).cumsum(1), lambda m: m.flip(1)],
    ids=["the first padded token", "negative scores", "another mask"],
)
def test_pooling_that_may_pick_a_padded_token_keeps_it(scores):
    def embed(x, mask):
        picked = scores(mask[..., None].float()).argmax(1, keepdim=True)
        return encoder(x, mask).gather(1, picked.expand(-1, 1, WIDTH))

    result, _ = rewrite(b.export(embed), FEEDS, PASS_NAMES, tolerance=1e-4)
    assert tokens_computed(result, b.feed(2, 10))[-1] == 20


@pytest.mark.parametrize(
    ("hide", "computed"),
    [
        (lambda y, m: y.masked_fill(m == 0, -torch.inf), 15),
        (lambda y, m: y.masked_fill(m == 0, -100.0) / 2, 15),
        (lambda y, m: y + (1.0 - m) * b.LOWEST, 15),
        (lambda y, m: y * m - 1e30 * (1.0 - m), 15),
        (lambda y, m: y + (1.0 - m) * -1e4, 20),
    ],
    ids=["minus infinity", "a number", "the lowest float", "a blend", "a mild bias"],
)
def test_a_head_that_masks_its_own_logits_keeps_them_masked(hide, computed):
    model = b.export(lambda x, mask: hide(project(encoder(x, mask), 6, 1).squeeze(-1), mask))
    result, _ = rewrite(model, FEEDS, PASS_NAMES, tolerance=1e-4)
    assert tokens_computed(result, b.feed(2, 10))[-1] == computed


def test_padding_becomes_zero_beside_an_infinite_logit():
    forbidden = torch.tensor([0.0, -torch.inf, 0.0])
    result, _ = apply(b.export(lambda x, m: project(encoder(x, m), 6, 3) + forbidden), PASS_NAMES)
    feed = b.feed(2, 10)
    assert not run(session(result), feed)[0][feed["mask"] == 0].any()


@pytest.mark.parametrize("case", ["equal to one", "equal to one, causal"])
def test_mask_values_other_than_zero_and_one_give_the_same_result(case):
    def hide(s, m):
        visible = m[:, None, None] == 1
        return s + additive(visible & (ahead(s) <= 0) if "causal" in case else visible)

    mask = np.array([[2, 2, 0, 0], [1, 2, 0, 1], [0, -1, 3, 0], [1, 1, 0, 0]])
    feed = b.feed(4, 4) | {"mask": mask}
    model = b.export(lambda x, m: masked_mean(encoder(x, m, hide), m.abs()))
    result, _ = rewrite(model, [feed], PASS_NAMES, tolerance=1e-4)
    assert max(tokens_computed(result, feed)) < mask.size


def test_a_mask_that_may_be_broadcast_over_the_batch_skips_nothing():
    model = trace(lambda x, m: encoder(x, m)[:, 0], {"x": "b s -", "mask": "m s"}, b.feed(2, 6))
    shared = b.feed(3, 6) | {"mask": b.masks(2, 6)[1:]}
    rewrite(model, [*FEEDS, shared], PASS_NAMES, tolerance=1e-4)


def test_a_fed_bias_may_hide_every_real_key():
    def function(x, mask, bias):
        return encoder(x, mask, lambda s, m: s + (additive(keys_of(m)) + bias[:, None, None]))[:, 0]

    feed = b.feed(2, 6)
    feed["bias"] = feed["mask"].astype(np.float32) * b.LOWEST
    rewrite(trace(function, b.AXES | {"bias": "b s"}, feed), [feed], PASS_NAMES, tolerance=1e-4)


def test_an_inner_value_that_is_also_an_output_is_zeroed_and_still_read():
    def function(x, mask):
        hidden = encoder(x, mask)
        return encoder(hidden, mask)[:, 0], hidden

    model, feed = b.export(function, outputs=("y", "hidden")), b.feed(2, 10)
    pooled, hidden = run(session(model), feed)
    found = run(session(apply(model, PASS_NAMES)[0]), feed)
    np.testing.assert_allclose(found[0], pooled, atol=2e-4)
    np.testing.assert_allclose(found[1], hidden * feed["mask"][..., None], atol=2e-4)


STANDARD = "Attention <q_num_heads = 2, kv_num_heads = 2> (q, x, x, mask)"
MULTI_HEAD = 'com.microsoft.MultiHeadAttention <num_heads = 2> (q, x, x, "", mask)'


def already_fused(mask, attention, outputs="a", tail="y = Gather <axis = 1> (a, zero)", rank=2):
    return parse(
        f"""(float[b, s, 8] x, {mask} mask) => (float[{", ".join("?" * rank)}] y)
        <float[8, 8] w = {{{", ".join(map(str, normal(64)))}}}, int64 zero = {{0}},
         float[b, s, 8] a> {{
            q = MatMul(x, w)
            {outputs} = {attention}
            {tail}
        }}""",
        opset=23,
    )


@pytest.mark.parametrize(
    ("declared", "mask", "attention"),
    [
        ("float[s, s]", normal(5, 5), STANDARD),
        ("float[2, s, s]", normal(2, 5, 5), STANDARD),
        ("bool[b, 1, s, s]", normal(3, 1, 5, 5) > -1, STANDARD),
        ("int32[b, s, s]", (normal(3, 5, 5) > -1).astype(np.int32), MULTI_HEAD),
        ("int32[b, s]", b.masks(3, 5).astype(np.int32), MULTI_HEAD),
    ],
    ids=["two axes", "three axes", "four axes", "a key mask for each query", "a key mask"],
)
def test_attention_that_came_fused_gets_the_masks_row_for_its_one_query(declared, mask, attention):
    feed = {"x": normal(3, 5, 8), "mask": mask}
    result, _ = rewrite(already_fused(declared, attention), [feed], ["skip-unread-tokens"])
    assert tokens_computed(result, feed) == [3]
    annotated = {v.name for v in result.graph.value_info if v.type.tensor_type.HasField("shape")}
    assert "a" not in annotated


def test_attention_whose_scores_are_read_keeps_all_its_queries():
    tail = "y = Gather <axis = 1> (scores, zero)"
    model = already_fused("float[s, s]", STANDARD, 'a, "", "", scores', tail, rank=3)
    rewrite(model, [{"x": normal(3, 5, 8), "mask": normal(5, 5)}], ["skip-unread-tokens"])


def test_a_key_mask_with_a_mild_filter_value_does_not_hide_padding():
    attention = MULTI_HEAD.replace("2>", "2, mask_filter_value = -2.0>").replace("x, x", "q, q")
    feed = {"x": normal(3, 5, 8), "mask": b.masks(3, 5).astype(np.int32)}
    rewrite(already_fused("int32[b, s]", attention), [feed], ["skip-padding"])
