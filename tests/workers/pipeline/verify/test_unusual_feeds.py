"""A build must take the feeds that the plain graphs take, whatever the axes are called."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxkiln_workers.passes.options import Outcome
from onnxkiln_workers.passes.run import PASSES
from onnxkiln_workers.pipeline.runtime.runner import GraphRunner
from onnxkiln_workers.pipeline.runtime.sessions import open_session
from onnxkiln_workers.pipeline.verify.parity import UNUSUAL
from onnxkiln_workers.pipeline.verify.unusual_feeds import write_unusual_feeds
from tests.bundles import Bundled, rewrite
from tests.workers.passes.graphs import normal, parse

TWO_LENGTHS = """(float[b, s, 4] query, float[b, s, 4] document) => (int64[3] y, int64[3] z) {
    a = Relu(query)
    c = Relu(document)
    y = Shape(a)
    z = Shape(c)
}"""
MASKED = """(float[b, s, 4] x, int64[b, s] attention_mask) => (float[b, s, 4] y) {
    axis = Constant <value_ints = [2]> ()
    flags = Cast <to = 9> (attention_mask)
    real = Unsqueeze(flags, axis)
    unit = Div(x, x)
    zero = Constant <value_float = 0.0> ()
    y = Where(real, unit, zero)
}"""


def rewritten(text, tmp_path, passes=("clean-up",)):
    onnx.save(parse(text), tmp_path / "a.onnx")
    (tmp_path / "out").mkdir()
    return rewrite(tmp_path / "a.onnx", tmp_path / "out" / "b.onnx", list(passes))


def test_axes_of_one_name_keep_their_own_sizes(tmp_path):
    assert rewritten(TWO_LENGTHS, tmp_path).dropped_passes == []
    feed = {"query": normal(2, 5, 4), "document": normal(7, 20, 4)}
    found = open_session(tmp_path / "out" / "b.onnx").run(None, feed)
    assert [each.tolist() for each in found] == [[2, 5, 4], [7, 20, 4]]


def believe_the_names(graph):
    graph.outputs[1].producer().replace_input_with(0, graph.inputs[0])


def multiply_for_overwriting(graph):
    where = graph.outputs[0].producer()
    flags = where.inputs[0].producer().inputs[0].producer()
    flags.attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT)
    where.op_type = "Mul"
    where.resize_inputs(2)


@pytest.mark.parametrize(
    ("text", "fault", "words"),
    [
        (TWO_LENGTHS, believe_the_names, "where others have"),
        (MASKED, multiply_for_overwriting, "zeros where the mask"),
    ],
)
def test_a_pass_that_is_right_on_usual_feeds_alone_is_left_out(
    tmp_path, monkeypatch, text, fault, words
):
    def faulty(model, options):
        if not model.meta.get("done"):
            fault(model.graph)
        model.meta["done"] = True
        return Outcome()

    monkeypatch.setitem(PASSES, "clean-up", faulty)
    (dropped,) = rewritten(text, tmp_path).dropped_passes
    assert words in dropped.reason


@pytest.mark.parametrize(("name", "lone"), [("bert", "attention_mask"), ("gpt2", "position_ids")])
def test_one_row_serves_a_batch_as_in_the_plain_export(plain_export, tmp_path, name, lone):
    source, plain = plain_export(name)
    bundled = Bundled(source, plain)
    bundled.optimize(tmp_path / "out")
    last = bundled.verify(tmp_path / "out").cases[-1]
    assert (last.name, last.passed) == (UNUSUAL, True)

    ids = np.arange(5, 41).reshape(3, 12)
    feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    feed["position_ids"] = np.indices(ids.shape)[1]
    feed[lone] = feed[lone][:1]
    before, after = (open_session(folder / "model.onnx") for folder in (plain, tmp_path / "out"))
    feed = {
        each.name: feed[each.name]
        if each.name in feed
        else np.zeros((3, each.shape[1], 0, each.shape[3]), np.float32)
        for each in before.get_inputs()
    }
    np.testing.assert_allclose(after.run(None, feed)[0], before.run(None, feed)[0], atol=1e-4)


def bundle_and_cases(plain_export):
    bundled = Bundled(*plain_export("bert"))
    return bundled, [bundled.bundle.reference(key).case for key in bundled.bundle.manifest.cases]


def test_a_case_that_the_plain_graph_refuses_gives_way_to_the_next(plain_export):
    bundled, cases = bundle_and_cases(plain_export)
    padded = next(case for case in cases if "right" in case.name)
    out_of_range = {"input_ids": padded.inputs["input_ids"] + 10**6}
    refused = replace(padded, inputs=padded.inputs | out_of_range)
    assert write_unusual_feeds(bundled.bundle, [refused, *cases])


def test_a_lack_of_memory_does_not_skip_the_check(plain_export, monkeypatch):
    def run(*_):
        raise MemoryError

    bundled, cases = bundle_and_cases(plain_export)
    monkeypatch.setattr(GraphRunner, "run", run)
    with pytest.raises(MemoryError):
        write_unusual_feeds(bundled.bundle, cases)


def test_a_graph_with_one_input_gets_none(tmp_path):
    report = rewritten("(float[b, s] x) => (float[b, s] y) { y = Relu(x) }", tmp_path)
    assert report.parity.passed
    assert UNUSUAL not in {case.name for case in report.parity.cases}
