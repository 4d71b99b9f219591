"""`verify_runs` lets numbers differ, and nothing else."""

import json
import math

import onnx_ir as ir
import pytest

from tests.bundles import Bundled
from tests.workers.pipeline.faults import edited, on_output, wrong_scale


@pytest.fixture(scope="module")
def gpt2(plain_export):
    source, folder = plain_export("gpt2")
    return Bundled(source, folder), folder


def test_other_numbers_pass_and_the_report_says_what_was_checked(gpt2, tmp_path):
    verifier, folder = gpt2
    changed = edited(folder, tmp_path, wrong_scale(-3.0))
    assert not verifier.verify(changed).passed
    parity = verifier.verify_runs(changed)
    assert parity.passed, parity.failure
    generated = [case for case in parity.cases if case.name.startswith("generate")]
    assert len(generated) == 2
    assert all("accuracy check" in case.detail for case in generated)


def in_half(model):
    on_output("logits", lambda op, logits, _: op("Cast", logits, to=ir.DataType.FLOAT16))(model)
    model.graph.outputs[0].type = ir.TensorType(ir.DataType.FLOAT16)


def at_padding(number):
    def change(op, logits, inputs):
        positions = op("Unsqueeze", inputs["position_ids"], [-1])
        is_padded = op("Equal", op("ReduceMin", inputs["attention_mask"]), 0)
        return op("Where", op("And", is_padded, op("Less", positions, 2)), number, logits)

    return on_output("logits", change)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (at_padding(math.nan), "holds NaN"),
        (at_padding(math.inf), "overflows"),
        (on_output("logits", lambda op, y, _: op("Slice", y, [0], [1], [0])), "its shape"),
        (in_half, "its type is float16"),
    ],
)
def test_an_unsound_output_fails(gpt2, tmp_path, fault, words):
    verifier, folder = gpt2
    assert words in verifier.verify_runs(edited(folder, tmp_path, fault)).failure


def test_a_folder_that_the_loader_cannot_use_fails(gpt2, tmp_path):
    verifier, folder = gpt2
    copy = edited(folder, tmp_path, lambda model: None)
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"n_head": 2}))
    assert "snippet" in verifier.verify_runs(copy).failure
