"""The token passes reach tokens that leave the first axes, and tokens picked by an index."""

import numpy as np
import pytest
import torch

from onnxkiln_workers.contract.graphs import PASS_NAMES
from onnxkiln_workers.exporters.bundle.masks import mask_of
from onnxkiln_workers.exporters.optimum.export import export_model
from onnxkiln_workers.exporters.optimum.torch_model import TorchModel
from onnxkiln_workers.passes.tokens.padding import BY_ROW
from onnxkiln_workers.targets import CPU, CUDA
from tests.bundles import Bundled
from tests.workers.passes import blocks as b
from tests.workers.passes.blocks import HEADS, SIZE, WIDTH, additive, ahead, keys_of, project
from tests.workers.passes.graphs import apply, nodes_of, normal, parse, rewrite, run, session, trace
from tests.workers.passes.test_tokens import FEEDS, MASKS, encoder, masked_mean, tokens_computed
from tests.zoo import ZOO, build_model, build_preprocessor

PADDED = b.feed(2, 10)  # 15 of its tokens are real


@pytest.mark.parametrize("is_one_stack", [False, True])
def test_a_packed_projection_that_is_cut_behind_a_transpose(is_one_stack):
    def layer(x, mask):
        packed = project(x, 0, 3 * WIDTH).view(x.shape[0], x.shape[1], 3, HEADS, SIZE)
        y = b.attend(*packed.transpose(3, 1).unbind(2), lambda s: MASKS["a key mask"](s, mask))
        return masked_mean(project(y.reshape(x.shape), 3), mask)

    result, _ = rewrite(b.export(layer), FEEDS, PASS_NAMES, 1e-4, is_one_stack=is_one_stack)
    assert tokens_computed(result, PADDED) == [15, 15]
    assert not nodes_of(result, "Transpose")


def disentangled(x, mask, between=lambda x: x):
    """As in DeBERTa, each key is also scored against positions, with heads folded into rows."""
    q, k, v = b.qkv(x)
    folded = between(k.reshape(-1, x.shape[1], SIZE))
    by_distance = folded @ torch.from_numpy(normal(1, SIZE, 5))
    distances = (ahead(mask[:, None] * mask[..., None]) + 2).clamp(0, 4)
    scores = by_distance.gather(-1, distances.expand(folded.shape[0], -1, -1)).transpose(1, 2)
    scores = scores.reshape(-1, HEADS, x.shape[1], x.shape[1])
    visible = (mask[:, None, None] * mask[:, None, :, None]).bool()
    return project(b.attend(q, k, v, lambda s: (s + scores).masked_fill(~visible, b.LOWEST)), 3)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("between", "target", "keys"),
    [
        (lambda k: k, CPU, 15),
        (lambda k: k, CUDA, 15),
        (lambda k: k - k.mean(1, keepdim=True), CPU, 20),
        (lambda k: k.flip(0), CPU, 20),
        (lambda k: k.view(HEADS, -1, k.shape[1], SIZE).transpose(0, 1).flatten(0, 1), CPU, 20),
    ],
    ids=["by key", "for CUDA", "across keys", "from other rows", "with rows and heads mixed up"],
)
def test_keys_that_also_make_a_bias_are_skipped_where_the_mask_overwrites_it(between, target, keys):
    model = b.export(lambda x, mask: masked_mean(disentangled(x, mask, between), mask))
    result, _ = rewrite(model, FEEDS, PASS_NAMES, 1e-4, target=target)
    assert sorted(weight_products(result)) == sorted([15, keys, 15, 15])


def weight_products(model):
    matrices = {tensor.name for tensor in model.graph.initializer if len(tensor.dims) == 2}
    products = (node for node in model.graph.node if node.op_type == "MatMul")
    counts = zip(products, tokens_computed(model, PADDED), strict=True)
    return [count for node, count in counts if node.input[1] in matrices]


def test_a_first_query_that_may_see_no_key_gets_its_whole_row():
    model = b.export(lambda x, mask: encoder(x, mask, MASKS["padded queries too"])[:, 0])
    result, _ = rewrite(model, FEEDS, PASS_NAMES, 1e-4)
    assert set(tokens_computed(result, PADDED)) == {2, 15}
    assert set(tokens_computed(result, PADDED | {"mask": mask_of([10, 5], "left")})) == {2, 20}


def test_left_padding_is_skipped_where_a_query_without_keys_gives_zeros():
    def layer(x, mask):
        rows, places = torch.arange(x.shape[0])[:, None, None, None], torch.arange(x.shape[1])
        visible = (places <= places[:, None]) & mask.bool()[rows, places]
        return project(b.attend(*b.qkv(x), lambda s: s + additive(visible, -np.inf), b.guard), 3)

    model, left = b.export(layer), PADDED | {"mask": mask_of([10, 5], "left")}
    result, _ = apply(model, PASS_NAMES)
    assert set(tokens_computed(result, left)) == {16}
    for feed in (left, *FEEDS):
        delivered = feed["mask"] | (np.arange(feed["mask"].shape[1]) == 0)
        expected = run(session(model), feed)[0] * delivered[..., None]
        np.testing.assert_allclose(run(session(result), feed)[0], expected, atol=2e-4)


@pytest.mark.parametrize(("hidden_at", "computed"), [(0, 15), (b.LOWEST, 20)])
def test_a_causal_mask_that_finds_its_padding_by_a_sum(hidden_at, computed):
    def hide(s, mask):
        causal = additive(ahead(s) <= 0)
        return s + torch.where(causal + mask[:, None, None] == hidden_at, b.LOWEST, causal)

    model = b.export(lambda x, mask: masked_mean(encoder(x, mask, hide), mask))
    result, _ = rewrite(model, FEEDS, PASS_NAMES, 1e-4)
    assert set(tokens_computed(result, PADDED)) == {computed}


def test_a_token_picked_by_an_index_is_computed_even_if_it_is_padding():
    def classify(x, mask, last):
        logits = project(encoder(x, mask, MASKS["causal"]), 6, 3)
        return logits[torch.arange(x.shape[0]), last]

    real, padding = (PADDED | {"last": np.array(last)} for last in ([9, 4], [9, 7]))
    feeds = [feed | {"last": (feed["mask"].sum(1) - 1).clip(0)} for feed in FEEDS]
    model = trace(classify, b.AXES | {"last": "b"}, real)
    result, _ = rewrite(model, [real, padding, *feeds], PASS_NAMES, 1e-4)
    assert tokens_computed(result, real) == [15] * 9 + [2] * 4
    assert tokens_computed(result, padding) == [20] * 9 + [2] * 4


@pytest.mark.parametrize(
    ("indices", "computed"),
    [
        (
            "first = ReduceMin <keepdims = 0> (x, one) like = Shape(first) at = Expand(fed, like)",
            [15, 2],
        ),
        ("best = ArgMax <axis = 1, keepdims = 0> (q) at = Min(fed, best)", [20, 2]),
    ],
    ids=["fed", "from the activations"],
)
def test_tokens_picked_by_row_and_position(indices, computed):
    model = parse(
        f"""(float[b, s, 2] x, int32[b, s] mask, int64[b, 2] fed) => (float[?, 2] y)
        <float[2, 2] w = {{1, -2, 0.5, 1}}, int64[1] one = {{1}}> {{
            q = MatMul(x, w)
            a = com.microsoft.MultiHeadAttention <num_heads = 1> (q, q, q, "", mask)
            o = MatMul(a, w)
            {indices}
            y = GatherND(o, at)
        }}"""
    )
    feed = {"x": normal(2, 10, 2), "mask": PADDED["mask"].astype(np.int32)}
    feeds = [feed | {"fed": np.array([[0, 9], [1, last]])} for last in (4, -6, 7, -1)]
    result, _ = rewrite(model, feeds, PASS_NAMES)
    assert [tokens_computed(result, each) for each in feeds] == [computed] * 2 + [[20, 2]] * 2


def test_a_product_on_flattened_rows_is_packed_too():
    def layer(x, mask):
        y = b.attend(*b.qkv(x), lambda s: s + additive(keys_of(mask)))
        weight, bias = (torch.from_numpy(normal(*shape)) for shape in ((WIDTH, 5), (5,)))
        y = torch.addmm(bias, y.view(-1, WIDTH), weight).view(*y.shape[:2], 5)
        return masked_mean(y, mask)

    result, _ = rewrite(b.export(layer), FEEDS, PASS_NAMES, 1e-4)
    assert tokens_computed(result, PADDED) == [15] * 4


@pytest.mark.wide
@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("modernbert", "feature-extraction"),
        ("deberta-v2", "token-classification"),
        ("qwen3", "feature-extraction"),
        ("qwen3", "text-classification"),
    ],
)
def test_real_architectures_skip_padding_and_agree_with_pytorch(name, task, tmp_path):
    if not ZOO[name].available:
        pytest.skip("The installed transformers lacks it.")
    model = build_model(name, task=task)
    export_model(model, task, tmp_path / "plain")
    bundled = Bundled(TorchModel(model, task, build_preprocessor(name)), tmp_path / "plain")
    (graph,) = bundled.optimize(tmp_path / "optimized")
    parity = bundled.verify(tmp_path / "optimized")

    assert graph.passes[-1].changes[BY_ROW] == ZOO[name].blocks
    assert parity.passed, parity.failure
