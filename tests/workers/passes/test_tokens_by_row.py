"""Attention on packed tokens takes the way that suits the feed, on the targets that want it."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from onnxkiln_workers.contract.graphs import PASS_NAMES
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.bundle.masks import mask_of
from onnxkiln_workers.targets import target_for
from tests.workers.passes import blocks as b
from tests.workers.passes.graphs import apply, nodes_of, rewrite, run, session
from tests.workers.passes.test_tokens import MASKS, RAGGED, encoder, masked_mean


@pytest.fixture(scope="module")
def embedder():
    return b.export(lambda x, mask: masked_mean(encoder(x, mask), mask))


@pytest.fixture(scope="module", params=[False, True], ids=["MultiHeadAttention", "Attention"])
def packed(request, embedder):
    return apply(embedder, PASS_NAMES, is_one_stack=request.param)[0]


def feed_of(mask):
    return b.feed(*mask.shape) | {"mask": mask}


def observed(model, **settings):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    for name, value in settings.items():
        setattr(options, name, value)
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def attention_calls(model, feed, folder):
    """The outputs, and for each call of a kernel its rows, its queries and whether it masks."""
    loaded = observed(model, enable_profiling=True, profile_file_prefix=str(folder / "profile"))
    outputs = run(loaded, feed)
    profile = json.loads(Path(loaded.end_profiling()).read_text())
    events = (event["args"] for event in profile if event["cat"] == "Node")
    calls = (e["input_type_shape"] for e in events if e["op_name"].endswith("Attention"))
    return outputs, [(*inputs[0]["float"][:2], len(inputs) > 3) for inputs in calls]


@pytest.mark.parametrize(
    ("mask", "calls"),
    [
        (mask_of([9, 9, 9]), [(3, 9, False)]),
        (RAGGED["mask"], [(1, 77, False), (1, 42, False), (1, 8, False)]),
        (mask_of([1, 200, 1])[:, :150], [(1, 1, False), (1, 150, False), (1, 1, False)]),
        (mask_of([200, 30])[1:], [(1, 30, False)]),
        (mask_of([16, 3, 5, 9]), [(4, 16, True)]),
        (mask_of([200, 9, 9], "left"), [(3, 200, True)]),
        (mask_of([200, 9, 0]), [(3, 200, True)]),
        (mask_of([200, 9, 9]) * (np.arange(200) != 4), [(3, 200, True)]),
        (mask_of([200, 9, 9]) * 2, [(3, 200, True)]),
    ],
    ids=[
        "no padding",
        "a parity case",
        "rows of one token",
        "one padded row",
        "too little to gain",
        "left padding",
        "a row of padding",
        "a hole",
        "entries of two",
    ],
)
def test_each_feed_takes_its_way_to_the_same_result(embedder, packed, mask, calls, tmp_path):
    (found,), made = attention_calls(packed, feed_of(mask), tmp_path)
    assert made == calls * 2
    np.testing.assert_allclose(found, run(session(embedder), feed_of(mask))[0], atol=2e-4)


@pytest.mark.parametrize("packed", [False], indirect=True)  # Attention refuses one in any form.
def test_a_batch_may_be_empty(packed):
    assert run(session(packed), b.feed(0, 4))[0].shape == (0, b.WIDTH)


@pytest.mark.parametrize(("opset", "loops"), [(12, 0), (13, 2)])
def test_a_loop_needs_an_opset_in_which_it_carries_a_sequence(opset, loops):
    model = b.export(lambda x, mask: masked_mean(encoder(x, mask), mask), opset=opset)
    result, _ = rewrite(model, [RAGGED], PASS_NAMES, tolerance=1e-4)
    assert nodes_of(result, "NonZero") and len(nodes_of(result, "Loop")) == loops


def test_a_bias_that_says_more_is_cut_to_each_row(tmp_path):
    edit = MASKS["with relative positions"]
    model = b.export(lambda x, mask: masked_mean(encoder(x, mask, edit), mask))
    result, _ = rewrite(model, [RAGGED], PASS_NAMES, tolerance=1e-4)
    rows = [(1, 77, True), (1, 42, True), (1, 8, True)]
    assert attention_calls(result, RAGGED, tmp_path)[1] == rows * 2


@pytest.mark.parametrize(("cap", "biases"), [(lambda s: s, 3), (lambda s: (s / 2).tanh() * 2, 4)])
def test_the_keys_bias_leaves_the_main_graph_unless_scores_are_capped(cap, biases):
    def layer(x, mask):
        y = b.attend(*b.qkv(x), lambda s: MASKS["a key mask"](cap(s), mask))
        return masked_mean(b.project(y.reshape(x.shape), 3), mask)

    result, _ = rewrite(b.export(layer), [RAGGED, b.feed(5, 13)], PASS_NAMES, tolerance=1e-4)
    adds = [add for add in nodes_of(result, "Add") if add.graph.name == result.graph.name]
    assert sum(any(value.shape == [b.WIDTH] for value in add.inputs) for add in adds) == biases


@pytest.mark.parametrize(
    ("fields", "loops", "fused_norms"),
    [
        ({}, 2, 0),
        ({"provider": "cuda"}, 0, 2),
        ({"target": "onnx"}, 0, 0),
        ({"target": "transformers.js"}, 0, 0),
    ],
    ids=str,
)
def test_each_target_gets_the_loops_and_the_fused_norms_that_suit_it(
    embedder, fields, loops, fused_norms, tmp_path
):
    target = target_for(OptimizeRequest(model_id="any/model", **fields))
    result, _ = apply(embedder, PASS_NAMES, target=target)
    loaded = observed(result, optimized_model_filepath=str(tmp_path / "session.onnx"))
    kept = Counter(node.op_type for node in onnx.load(tmp_path / "session.onnx").graph.node)

    assert kept["NonZero"] and len(nodes_of(result, "Loop")) == loops
    assert kept["SkipLayerNormalization"] == fused_norms
    assert not kept["Sum"]  # It runs on one thread.
    for feed in (RAGGED, b.feed(5, 13)):
        np.testing.assert_allclose(run(loaded, feed), run(session(embedder), feed), atol=2e-4)
