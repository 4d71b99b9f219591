"""The paths to Flash attention: taken for the masks that they fit, and right for every mask."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

from onnxkiln_workers.passes.attention.flash import KEY_LENGTHS_OPSET
from onnxkiln_workers.targets import CPU, CUDA
from tests.cuda.rules import broken_rules, flash_paths
from tests.cuda.test_lowering import STANDARD, cached, has_kernel, masked
from tests.workers.passes import blocks as b
from tests.workers.passes.graphs import apply, normal, run, session
from tests.workers.passes.half.conversion import assert_close, halved, values

UNGUARDED = replace(CUDA, has_fp16_kernels=False)
# Of seven keys, with whether they suit key lengths, and whether they hide none.
ROWS = {
    "no padding": (["1111111", "1111111"], True, True),
    "right padding": (["1111111", "1100000", "1000000"], True, False),
    "left padding": (["1111111", "0001111"], False, False),
    "a hole": (["1111100", "1101111"], False, False),
    "a row of padding": (["1111111", "0000000"], False, False),
    "one mask for all rows": (["1110000"], True, False),
}


def mask_of(rows):
    return np.array([[*map(int, row)] for row in rows])


class Guarded:
    """A block in fp16 for CUDA."""

    def __init__(self, original):
        lowered = apply(original, target=CUDA)[0]
        self.model = halved(lowered, target=CUDA)[0]
        self.forms = flash_paths(self.model)
        assert broken_rules(ir.from_proto(self.model)) == []
        unguarded = halved(lowered, target=UNGUARDED)[0]
        self._sessions = session(self.model), session(unguarded)

    def takes_the_path(self, feed):
        """It must give what the bias gives either way, also at padded positions."""
        for found, expected in zip(*(run(each, feed) for each in self._sessions), strict=True):
            assert_close(found, expected, 3e-3)
        (guard,) = {node.input[0] for node in self.model.graph.node if node.op_type == "If"}
        return bool(values(self.model, [guard], feed)[guard])


@pytest.mark.parametrize(
    ("case", "kv_heads", "form"),
    [
        ("padding", b.HEADS, "key lengths"),
        ("padding", 1, "key lengths"),
        ("padding at -inf", b.HEADS, "key lengths"),
        ("causal and padding", b.HEADS, "causal"),
        ("both at -inf", 1, "causal"),
    ],
)
def test_the_guard_passes_only_the_masks_that_the_path_applies(case, kv_heads, form):
    block = Guarded(masked(case, kv_heads))
    assert block.forms == [form]
    for name, (rows, has_lengths, is_unpadded) in ROWS.items():
        feed = {"x": normal(max(len(rows), 2), 7, b.WIDTH), "mask": mask_of(rows)}
        assert block.takes_the_path(feed) == (is_unpadded if form == "causal" else has_lengths), (
            name
        )


def test_a_prompt_and_its_steps_take_the_path_unless_they_are_padded():
    original, feeds = cached(8)
    feeds.append(b.cached_feed(3, 4, 5) | {"mask": np.ones((3, 9), np.int64)})
    block = Guarded(original)
    assert block.forms == ["causal"]
    taken = list(map(block.takes_the_path, feeds))
    assert taken == [feed["mask"].all() for feed in feeds] and len(set(taken)) == 2


def test_a_window_takes_the_path_until_it_is_full():
    original, feeds = cached(8, shapes=[(1, 6, 0), (1, 7, 0), (1, 1, 5), (1, 1, 6)], window=6)
    assert list(map(Guarded(original).takes_the_path, feeds)) == [True, False, True, False]


def test_where_the_opset_must_stay_only_unpadded_batches_take_the_path():
    def attend(x, mask):
        q, k, v = b.qkv(torch.nn.functional.elu(x))
        return b.attend(q, k, v, lambda scores: scores + b.additive(b.keys_of(mask)))

    block = Guarded(b.export(attend))
    assert block.forms == ["no mask"]
    for rows, _, is_unpadded in (ROWS["no padding"], ROWS["right padding"]):
        feed = {"x": normal(len(rows), 7, b.WIDTH), "mask": mask_of(rows)}
        assert block.takes_the_path(feed) == is_unpadded


@pytest.mark.parametrize("case", ["ALiBi", "padding at -10,000", "causal"])
def test_no_guard_stands_where_it_could_never_pass_or_there_is_no_bias(case):
    assert Guarded(masked(case)).forms == []


@pytest.mark.parametrize("case", ["padding", "causal and padding"])
def test_the_session_still_knows_the_shape_by_which_it_fuses_the_next_norm(case):
    def inferred(target):
        model = halved(apply(masked(case), target=CUDA)[0], target=target)[0]
        (block,) = (n for n in model.graph.node if n.op_type in ("If", "MultiHeadAttention"))
        model.graph.output.add(name=block.output[0])
        return session(model).get_outputs()[-1].shape

    assert inferred(CUDA) == inferred(UNGUARDED)
    assert inferred(CUDA)[-1] == b.WIDTH


def test_a_graph_for_the_cpu_gets_no_guard():
    assert flash_paths(halved(apply(masked("causal and padding", 1))[0], target=CPU)[0]) == []


def test_the_opset_of_key_lengths_costs_no_kernel_and_changes_no_operator():
    for kind in (kind for kind in STANDARD if onnx.defs.has(kind, KEY_LENGTHS_OPSET - 1)):
        old, new = (onnx.defs.get_schema(kind, KEY_LENGTHS_OPSET - back) for back in (1, 0))
        assert {*old.attributes} <= {*new.attributes} and old.min_input == new.min_input
        for dtype in ("float", "float16", "int64", "bool"):
            if has_kernel(kind, KEY_LENGTHS_OPSET - 1, dtype):
                assert has_kernel(kind, KEY_LENGTHS_OPSET, dtype), kind
