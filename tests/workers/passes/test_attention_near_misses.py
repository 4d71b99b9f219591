"""What only looks like a fusable block is refused with a reason, and left as it was."""

import numpy as np
import pytest
import torch

from tests.workers.passes import blocks as b
from tests.workers.passes.blocks import HEADS, attend, merge, project, qkv
from tests.workers.passes.graphs import apply, rewrite, trace


def scores_of(x):
    q, k, v = qkv(x)
    return q @ k.transpose(-1, -2), v


def over_the_queries(x, mask):
    scores, v = scores_of(x)
    return merge(scores.softmax(-2) @ v)


def over_the_heads(x, mask):
    scores, v = scores_of(x)
    return merge(scores.softmax(1) @ v)


def transposed_probabilities(x, mask):
    scores, v = scores_of(x)
    return merge(scores.softmax(-1).transpose(-1, -2) @ v)


def probabilities_returned(x, mask):
    scores, v = scores_of(x)
    probabilities = scores.softmax(-1)
    return merge(probabilities @ v), probabilities


def probabilities_moved(x, mask):
    result, probabilities = probabilities_returned(x, mask)
    return result, probabilities.transpose(1, 2).double()


def scores_returned(x, mask):
    scores, v = scores_of(x)
    return merge(scores.softmax(-1) @ v), scores.sum()


def with_edit(edit=lambda s, x: s, after=lambda p: p):
    return lambda x, mask: attend(*qkv(x), lambda s: edit(s, x), after)


REFUSED = {
    "a Softmax over the queries": (over_the_queries, "another axis"),
    "a Softmax over the heads": (over_the_heads, "another axis"),
    "probabilities transposed": (transposed_probabilities, "another axis"),
    "probabilities returned": (probabilities_returned, "were asked for"),
    "probabilities returned in another form": (probabilities_moved, "were asked for"),
    "scores read elsewhere": (scores_returned, "also used outside"),
    "a head mask": (with_edit(after=lambda p: p * torch.arange(HEADS)[:, None, None]), "head mask"),
    "a mask after the Softmax alone": (
        with_edit(after=lambda p: p.masked_fill(b.ahead(p) > 0, 0)),
        "after the Softmax",
    ),
    "NaN replaced by another number": (with_edit(after=lambda p: p.nan_to_num(0.5)), "also used"),
    "a scale per key": (with_edit(lambda s, x: s * x[:, None, None, :, 0]), "from key to key"),
    "a fed scale after the mask": (
        with_edit(lambda s, x: (s + b.ahead(s)) * x.mean()),
        "after they",
    ),
    "a negative scale": (with_edit(lambda s, x: s * -1.0), "positive"),
    "zeros written over scores": (
        with_edit(lambda s, x: s.masked_fill(b.ahead(s) > 0, 0.0)),
        "writes 0",
    ),
    "a cap after the mask": (
        with_edit(lambda s, x: (s + b.additive(b.ahead(s) <= 0)).tanh()),
        "cap",
    ),
    "a ReLU on the scores": (with_edit(lambda s, x: s.relu()), "Relu"),
    "float64": (lambda x, mask: attend(*(each.double() for each in qkv(x))), "float32 and float16"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_near_miss_is_explained_and_untouched(case):
    function, words = REFUSED[case]
    two = function in (probabilities_returned, probabilities_moved, scores_returned)
    model = b.export(function, outputs=("y", "other")[: 1 + two])
    (block,) = rewrite(model, b.FEEDS)[1].attention
    assert not block.fused
    assert words in block.reason
    assert block.name in {node.name for node in model.graph.node if node.op_type == "Softmax"}
    alone = apply(model, ["attention-fusion"])[1]
    assert alone.operators_after == alone.operators_before


@pytest.mark.parametrize("on_query", [False, True])
def test_a_scale_that_is_an_input_is_never_taken_for_a_constant(on_query):
    def scaled(x, scale):
        q, k, v = qkv(x)
        return attend(q * scale, k, v) if on_query else attend(q, k, v, lambda s: s * scale)

    def feed(scale):
        return {"x": b.feed(2, 5)["x"], "scale": np.array(scale, np.float32)}

    model = trace(scaled, {"x": "b s -"}, feed(1))
    assert rewrite(model, [feed(0.3), feed(2)])[1].attention[0].fused


@pytest.mark.parametrize(
    "function",
    [
        lambda x, mask: project(x, 0).softmax(-1),
        lambda x, mask: project(project(x, 0).softmax(-1), 1),
        lambda x, mask: (x @ x.transpose(1, 2)).softmax(-1),
        lambda x, mask: project(x, 0, 4).softmax(-1)[:, :, None] @ x.unflatten(2, (4, 8)),
    ],
    ids=["a classifier", "between two weights", "similarities", "a mixture's router"],
)
def test_a_softmax_that_is_not_attention_is_not_counted(function):
    _, report = rewrite(b.export(function), b.FEEDS)
    assert report.attention == []
    assert report.operators_after["Softmax"] == 1


def test_without_the_pass_blocks_are_still_listed():
    (block,) = apply(b.export(with_edit()), ["clean-up"])[1].attention
    assert not block.fused
    assert "did not run" in block.reason
