"""Random attention graphs, spellings, declarations and feeds: before against after."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from onnxkiln_workers.contract.graphs import PASS_NAMES
from onnxkiln_workers.targets import CPU
from tests.targets import OLDEST, PORTABLE
from tests.workers.passes import blocks as b
from tests.workers.passes.graphs import apply, normal, run, session, trace

CHOICES = {
    "keys": ["own", "own", "context", "cache"],
    "kv_heads": [4, 4, 2, 1],
    "padding": ["none", "added", "written", "expanded", "sliced"],
    "causal": ["no", "no", "from scores", "square"],
    "bias": [0, 0, 0, 2, 3, 4],  # its rank
    "norm": ["none", "none", "none", "with epsilon", "bare"],
    "rotary": [False, False, True],
    "guard": [False, True],
    "products": ["matmul", "bmm", "einsum"],
    "merge": ["own sizes", "input's sizes"],
    "layers": [1, 2],
    "names": ["one for all", "by meaning", "all different", "placeholders"],
}
# Rows, tokens, keys (of a context, or of the cache and the tokens), and cached ones.
AXES = {
    "x": "b s",
    "context": "b t",
    "mask": "b t",
    "positions": "b s",
    "past_k": "b - p",
    "past_v": "b - p",
}
BIAS_AXES = {2: "s t", 3: "b s t", 4: "b - s t"}
REFUSALS = (errors.Fail, errors.InvalidArgument, errors.RuntimeException)
FEEDS = 24
OTHER_TARGETS = 20  # the seeds that are lowered for one of those too


def axes_of(form):
    unused = {
        "context": form.keys != "context",
        "mask": form.padding == "none",
        "positions": not form.rotary or form.keys == "context",
        "past_k": form.keys != "cache",
        "past_v": form.keys != "cache",
    }
    axes = {name: words.split() for name, words in AXES.items() if not unused.get(name)}
    return axes | ({"bias": BIAS_AXES[form.bias].split()} if form.bias else {})


def rotated(x, positions):
    angles = positions[:, None, :, None].float() * torch.linspace(0.1, 1, b.SIZE // 2)
    angles = torch.cat([angles, angles], -1)
    turned = torch.cat([-x[..., b.SIZE // 2 :], x[..., : b.SIZE // 2]], -1)
    return x * angles.cos() + turned * angles.sin()


def repeated(x, times):
    rows, heads, length = x.shape[:3]
    copies = x[:, :, None].expand(rows, heads, times, length, b.SIZE)
    return copies.reshape(rows, b.HEADS, length, b.SIZE) if times > 1 else x


def product(form, left, right):
    if form.products == "einsum":
        return torch.einsum("bnik,bnkj->bnij", left, right)
    if form.products == "matmul":
        return left @ right
    flat = torch.bmm(left.flatten(0, 1), right.flatten(0, 1))
    return flat.view(left.shape[0], b.HEADS, left.shape[2], right.shape[3])


def masked(form, scores, x, given):
    if form.bias:
        scores = scores + (given["bias"][:, None] if form.bias == 3 else given["bias"])
    if form.causal == "square":
        scores = scores + torch.full((x.shape[1], x.shape[1]), -torch.inf).triu(1)
    elif form.causal == "from scores":
        scores = scores + b.additive(b.ahead(scores) <= 0, -torch.inf)
    if form.padding == "none":
        return scores
    visible = b.keys_of(given["mask"])
    if form.padding == "written":
        return scores.masked_fill(~visible, b.LOWEST)
    if form.padding == "expanded":
        visible = visible.expand(visible.shape[0], 1, x.shape[1], visible.shape[3])
    if form.padding == "sliced":
        visible = visible[..., : scores.shape[-1]]
    return scores + b.additive(visible)


def layer(form, x, given, seed, cached):
    source, width = given.get("context", x), form.kv_heads * b.SIZE
    q = b.split(b.project(x, seed))
    # No bias, so that zeros stay zeros.
    k, v = (
        b.split(source @ torch.from_numpy(normal(b.WIDTH, width, seed=seed + n) / 4))
        for n in (1, 2)
    )
    if form.norm != "none":
        k = k / (k.norm(dim=-1, keepdim=True) + (1e-3 if form.norm == "with epsilon" else 0))
    if "positions" in given:
        q, k = (rotated(each, given["positions"]) for each in (q, k))
    if form.keys == "cache":
        k, v = torch.cat([given["past_k"], k], 2), torch.cat([given["past_v"], v], 2)
        cached += [k, v]
    k, v = (repeated(each, b.HEADS // form.kv_heads) for each in (k, v))
    weights = masked(form, product(form, q, k.transpose(2, 3)) / 3, x, given).softmax(-1)
    mixed = product(form, b.guard(weights) if form.guard else weights, v)
    if form.merge == "own sizes":
        return x + b.project(b.merge(mixed), seed + 3)
    return x + b.project(mixed.transpose(1, 2).reshape(x.shape[0], x.shape[1], -1), seed + 3)


def feed_of(form, draw, tokens, change):
    """`change` is the chance that an axis is 1, or has a size of its own."""
    past = draw.choice([1, 4]) if form.keys == "cache" else 0
    keys = draw.choice([tokens, 7]) if form.keys == "context" and change else past + tokens
    sizes = {"b": 3, "s": tokens, "t": keys, "p": past}
    feed = {}
    for name, words in axes_of(form).items():
        shape = [
            (b.HEADS if name == "bias" else form.kv_heads)
            if word == "-"
            else draw.choice([1, 1, sizes[word] + 1])
            if draw.random() < change
            else sizes[word]
            for word in words
        ]
        if name == "mask":
            feed[name] = np.ascontiguousarray(
                b.masks(2 * shape[0], shape[1])[1::2] | (np.arange(shape[1]) == 0)
            )
        elif name == "positions":
            feed[name] = np.arange(np.prod(shape)).reshape(shape)
        else:
            last = {"bias": (), "past_k": (b.SIZE,), "past_v": (b.SIZE,)}.get(name, (b.WIDTH,))
            feed[name] = normal(*shape, *last, seed=draw.randrange(100))
    features = "context" if form.keys == "context" else "x"
    if change and "mask" in feed and feed[features].shape[:2] == feed["mask"].shape:
        feed[features] = feed[features] * feed["mask"][..., None].astype(np.float32)
    return feed


def graph_of(form, draw):
    def name(tensor, axis, word):
        return {
            "one for all": "n",
            "by meaning": word if form.keys != "own" else word.replace("t", "s"),
            "all different": f"{tensor}_{axis}",
            "placeholders": "None",
        }[form.names] if word != "-" else word  # fmt: skip

    def model(*tensors):
        given, cached = dict(zip(feed, tensors, strict=True)), []
        x = given["x"]
        for number in range(form.layers):
            x = layer(form, x, given, 4 * number, cached)
        return x, *cached[:2]

    if form.causal == "square" and form.keys == "cache":
        form.causal = "from scores"
    feed = feed_of(form, draw, 5, change=0)
    axes = {
        tensor: " ".join(name(tensor, *each) for each in enumerate(words))
        for tensor, words in axes_of(form).items()
    }
    return trace(model, axes, feed, outputs=b.CACHED_OUTPUTS[: 3 if form.keys == "cache" else 1])


@pytest.mark.parametrize("seed", [*range(80), 205])
def test_the_result_takes_every_feed_that_the_graph_took_and_gives_the_same(seed):
    draw = random.Random(seed)
    form = SimpleNamespace(**{name: draw.choice(own) for name, own in CHOICES.items()})
    model = graph_of(form, draw)
    for target in (CPU, (OLDEST, PORTABLE)[seed % 2]) if seed < OTHER_TARGETS else (CPU,):
        check(form, model, target, draw)


def check(form, model, target, draw):
    result, report = apply(model, PASS_NAMES, target=target)
    may_be_nan = form.norm == "bare" and (form.guard or form.padding == "written")
    assert len(report.attention) == form.layers
    for block in report.attention:
        is_lowered = block.fused or "plain form" in block.reason
        assert is_lowered or (may_be_nan and "NaN" in block.reason), (form, block.reason)

    before, after, compared = session(model), session(result), 0
    for number in range(FEEDS):
        feed = feed_of(form, draw, draw.choice([1, 2, 6]), change=0.2 * bool(number))
        try:
            expected = run(before, feed)
        except REFUSALS:
            continue
        if np.isnan(expected[0]).all():
            continue
        shapes = form, {name: value.shape for name, value in feed.items()}
        try:
            outputs = run(after, feed)
        except REFUSALS as error:
            pytest.fail(f"{shapes}: {str(error)[-200:]}")
        for want, found in zip(expected, outputs, strict=True):
            assert found.shape == want.shape, shapes
            judged = np.isfinite(want)
            if "mask" in feed and want.shape[:2] == feed["mask"].shape and want.ndim == 3:
                judged &= feed["mask"][..., None] == 1  # Padded tokens may be skipped.
            np.testing.assert_allclose(found[judged], want[judged], 1e-3, 1e-3, err_msg=str(shapes))
        compared += 1
    assert compared >= 2
