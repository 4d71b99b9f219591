import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.passes.options import Outcome
from onnxkiln_workers.passes.run import PASSES
from onnxkiln_workers.pipeline.verify.parity import UNUSUAL
from tests.bundles import rewrite
from tests.workers.pipeline import faults
from tests.workers.pipeline.foreign import save_graph, tensor

DECODER = "decoder_model_merged.onnx"
EXPORTS = [
    ("bert", "model.onnx"),
    ("gpt2", "model.onnx"),
    ("bart", DECODER),
    ("whisper", "encoder_model.onnx"),
    ("wav2vec2", "model.onnx"),
    *(
        pytest.param(*row, marks=pytest.mark.wide)
        for row in [("vit", "model.onnx"), ("llama", "model.onnx"), ("t5", DECODER)]
    ),
]


def case_names(report):
    return list(dict.fromkeys(case.name for case in report.parity.cases))


def as_pass(fault):
    def run(model, _options):
        fault(model)
        return Outcome()

    return run


@pytest.mark.parametrize(("name", "file"), EXPORTS)
def test_an_export_is_fused_and_a_second_rewrite_changes_nothing(
    plain_export, tmp_path, name, file
):
    source = plain_export(name)[1] / file
    before = source.read_bytes()
    report = rewrite(source, tmp_path / "once.onnx")
    assert (report.dropped_passes, report.parity.passed) == ([], True)
    assert not [note for note in report.notes if "refused" in note]
    assert {block.fused for block in report.graphs[0].attention} == {True}
    assert source.read_bytes() == before
    assert [path.name for path in tmp_path.iterdir()] == ["once.onnx"]

    again = rewrite(tmp_path / "once.onnx", tmp_path / "twice.onnx")
    assert [item.changes for item in again.graphs[0].passes if item.changes] == []
    assert (tmp_path / "twice.onnx").read_bytes() == (tmp_path / "once.onnx").read_bytes()


def test_only_the_named_passes_run(plain_export, tmp_path):
    report = rewrite(plain_export("bert")[1] / "model.onnx", tmp_path / "o", passes=["clean-up"])
    assert [item.name for item in report.graphs[0].passes] == ["clean-up"]
    assert "Softmax" in report.graphs[0].operators_after


@pytest.mark.parametrize(
    ("name", "file", "fault", "case"),
    [
        ("bert", "model.onnx", faults.wrong_scale(1.01), "1 x 33"),
        ("bert", "model.onnx", faults.ignores_right_padding, "right padding"),
        ("bert", "model.onnx", faults.ignores_left_padding, "left padding"),
        ("bert", "model.onnx", faults.ignores_holes, "holes"),
        ("wav2vec2", "model.onnx", faults.wrong_scale(1.01), "1 x 7000"),
        ("bart", DECODER, faults.wrong_scale(1.01, "else_branch"), "use_cache_branch false"),
        ("bart", DECODER, faults.wrong_scale(1.01, "then_branch"), "use_cache_branch true"),
        ("bert", "model.onnx", lambda m: setattr(m.graph[-1], "op_type", "Nope"), "loading"),
        ("bert", "model.onnx", lambda m: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_pass_that_breaks_parity_is_dropped_and_named(
    plain_export, tmp_path, monkeypatch, name, file, fault, case
):
    monkeypatch.setitem(PASSES, "rotary-fusion", as_pass(fault))
    events = []
    source, passes = plain_export(name)[1] / file, ["rotary-fusion", "expand-removal"]
    report = rewrite(source, tmp_path / "out.onnx", passes=passes, emit=events.append)
    (dropped,) = report.dropped_passes
    assert dropped.name == "rotary-fusion"
    assert case in dropped.reason
    assert [item.name for item in report.graphs[0].passes] == ["expand-removal"]
    assert b"fault_" not in (tmp_path / "out.onnx").read_bytes()
    assert any("rotary-fusion" in event.message for event in events if event.type == "log")


def test_other_values_at_padded_positions_are_noted(plain_export, tmp_path, monkeypatch):
    def zero_the_padding(op, value, inputs):
        real = op("Unsqueeze", op("Equal", inputs["attention_mask"], 1), [2])
        return op("Where", real, value, 0.0)

    fault = faults.on_output("last_hidden_state", zero_the_padding)
    monkeypatch.setitem(PASSES, "clean-up", as_pass(fault))
    report = rewrite(plain_export("bert")[1] / "model.onnx", tmp_path / "o", passes=["clean-up"])
    assert report.dropped_passes == []
    assert "padded positions" in report.notes[0]


@pytest.mark.parametrize("axis", ["past_sequence_length + 1", "total_length", "sequence_length"])
def test_a_mask_spans_the_cache_whatever_its_axis_is_called(plain_export, tmp_path, axis):
    model = onnx.load(plain_export("gpt2")[1] / "model.onnx")
    mask = next(item for item in model.graph.input if item.name == "attention_mask")
    mask.type.tensor_type.shape.dim[1].dim_param = axis
    onnx.save(model, tmp_path / "in.onnx")
    report = rewrite(tmp_path / "in.onnx", tmp_path / "out.onnx", passes=[])
    assert "3 x 3, on a cache of 40, holes in the mask" in case_names(report)
    assert report.notes == []


def test_a_graph_that_amplifies_rounding_is_held_to_its_own_noise(tmp_path, monkeypatch):
    nodes = [
        make_node("MatMul", ["x", "w"], ["wide"]),
        make_node("Sin", ["wide"], ["y"]),  # of numbers in the hundreds
    ]
    weight = np.random.default_rng(0).normal(0, 30, (32, 32)).astype(np.float32)
    ends = [tensor("x", ["n", 32])], [tensor("y", ["n", 32])]
    source = save_graph(tmp_path / "in.onnx", nodes, *ends, {"w": weight})
    for factor, dropped in [(1 + 4e-7, 0), (1 + 1e-4, 1)]:
        fault = faults.on_input("x", lambda op, x, factor=factor: op("Mul", x, factor))
        monkeypatch.setitem(PASSES, "clean-up", as_pass(fault))
        report = rewrite(source, tmp_path / "out.onnx", passes=["clean-up"])
        assert len(report.dropped_passes) == dropped
        assert any("amplifies rounding" in note for note in report.notes) != dropped


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([make_node("Mystery", ["x"], ["y"])], "Mystery"),
        (
            [
                # It runs on one element only, which shows nothing.
                make_node("Constant", [], ["shape"], value_ints=[1]),
                make_node("Reshape", ["x", "shape"], ["y"]),
            ],
            "refuses the inputs",
        ),
    ],
)
def test_what_cannot_be_checked_is_refused_and_an_older_output_stays(tmp_path, nodes, cause):
    source = save_graph(tmp_path / "in.onnx", nodes, [tensor("x", ["n"])], [tensor("y", ["m"])])
    (tmp_path / "out.onnx").write_text("older")
    with pytest.raises(KilnError, match=cause) as caught:
        rewrite(source, tmp_path / "out.onnx")
    assert caught.value.code == ErrorCode.UNRUNNABLE_MODEL
    assert (tmp_path / "out.onnx").read_text() == "older"
    assert {path.name for path in tmp_path.iterdir()} == {"in.onnx", "out.onnx"}


@pytest.mark.parametrize("target", [[-1, 11, 8], [2, -1, 8], [2, 11, 8]])
def test_sizes_that_a_trace_fixed_are_found_and_noted(tmp_path, target):
    nodes = [make_node("Reshape", ["x", "shape"], ["same"]), make_node("Add", ["x", "same"], ["y"])]
    x, y = (tensor(name, ["batch", "sequence", 8]) for name in "xy")
    source = save_graph(tmp_path / "in.onnx", nodes, [x], [y], {"shape": np.array(target)})
    report = rewrite(source, tmp_path / "out.onnx")
    assert report.parity.passed
    assert "its trace has fixed some sizes" in " ".join(report.notes)


def test_a_source_and_a_target_get_each_its_own_traced_length(tmp_path):
    nodes = [make_node("Reshape", [name, f"{name}_shape"], [f"{name}_out"]) for name in "ab"]
    shapes = {"a_shape": np.array([0, 11, 4]), "b_shape": np.array([0, 5, 4])}
    inputs = [tensor("a", ["batch", "source", 4]), tensor("b", ["batch", "target", 4])]
    outputs = [tensor("a_out", ["batch", 11, 4]), tensor("b_out", ["batch", 5, 4])]
    source = save_graph(tmp_path / "in.onnx", nodes, inputs, outputs, shapes)
    cases = rewrite(source, tmp_path / "out.onnx").parity.cases
    assert {case.name for case in cases} == {"1 x 11 x 4", "3 x 11 x 4", UNUSUAL}


def test_sequences_strings_and_scalars_pass_through(tmp_path):
    nodes = [
        make_node("SequenceConstruct", ["x", "x"], ["pair"]),
        make_node("Identity", ["word"], ["same"]),
    ]
    pair = onnx.helper.make_tensor_sequence_value_info("pair", onnx.TensorProto.FLOAT, [])
    inputs = [tensor("x", []), tensor("word", ["n"], object)]
    source = save_graph(tmp_path / "in.onnx", nodes, inputs, [pair, tensor("same", ["n"], object)])
    outputs = {case.output for case in rewrite(source, tmp_path / "out.onnx").parity.cases}
    assert outputs == {"pair.length", "pair.0", "pair.1", "same", "all outputs"}


def test_rewriting_loads_no_model_library(plain_export, tmp_path):
    script = """
import sys
from onnxkiln_workers.contract.orders import RewriteOrder
from onnxkiln_workers.exporters.__main__ import carry_out
from onnxkiln_workers.pipeline import producer, run
producer.carry_out = carry_out  # so that its imports show too
hints = {"num_heads": None, "hidden_size": None}
order = RewriteOrder(source=sys.argv[1], target=sys.argv[2], passes={}, provider="cpu", **hints)
run.rewrite_file(order, lambda event: None)
print({"torch", "transformers", "optimum"} & set(sys.modules))
"""
    files = [plain_export("bert")[1] / "model.onnx", tmp_path / "out.onnx"]
    assert subprocess.check_output([sys.executable, "-c", script, *files]).strip() == b"set()"
