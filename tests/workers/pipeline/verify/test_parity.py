import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from transformers import VisionEncoderDecoderModel

from onnxkiln_workers.contract.measurements import Parity
from onnxkiln_workers.exporters.bundle.agreement import Finding
from onnxkiln_workers.exporters.optimum.export import export_model
from onnxkiln_workers.exporters.optimum.torch_model import TorchModel
from onnxkiln_workers.pipeline.build import Build
from onnxkiln_workers.pipeline.verify.parity import TF32_NOTE, Verifier
from onnxkiln_workers.targets import CUDA
from tests.bundles import Bundled
from tests.workers.pipeline import faults
from tests.workers.pipeline.faults import edited, on_output, wrong_scale, wrong_when
from tests.zoo import build_model

DECODER = "decoder_model_merged.onnx"


def failed(parity):
    assert parity.passed == all(case.passed for case in parity.cases)
    return {case.name for case in parity.cases if not case.passed}


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("bert", None),
        ("bert", "question-answering"),
        ("bert", "token-classification"),
        ("roberta", None),
        ("distilbert", None),
        ("gpt2", None),
        ("bart", None),
        ("resnet", None),
        ("wav2vec2", None),
        ("whisper", None),
        *(
            pytest.param(*row, marks=pytest.mark.wide)
            for row in [
                ("mistral", None),
                ("t5", None),
                ("vit", "feature-extraction"),
                ("hubert", "feature-extraction"),
                ("llama", "feature-extraction"),
                ("gpt2", "text-classification"),
                ("bart", "feature-extraction"),
                ("bart", "text-classification"),
                ("bart", "question-answering"),
                ("bart", "text-generation"),
            ]
        ),
    ],
)
def test_a_right_export_passes_every_case_and_its_snippet_runs(plain_export, name, task):
    source, folder = plain_export(name, task)
    verifier = Bundled(source, folder)
    assert verifier.verify(folder).failure is None
    assert verifier.verify_usage(folder).failure is None
    assert not [note for note in verifier.notes if "left out" in note or "dummy" in note]


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("bert", "generated token ids"),
        ("gpt2", "generated token ids"),
        ("bart", "generated token ids"),
        ("resnet", "generated tensors"),
        ("wav2vec2", "generated tensors"),
        ("whisper", "generated tensors"),
    ],
)
def test_a_model_with_no_preprocessor_is_checked_on_generated_inputs(plain_export, name, note):
    source, folder = plain_export(name)
    verifier = Bundled(replace(source, tokenizer=None, processor=None), folder)
    assert verifier.verify(folder).failure is None
    assert verifier.verify_usage(folder).failure is None
    assert note in verifier.notes[0]


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("bert", "multiple-choice"),
        pytest.param("wav2vec2", "audio-classification", marks=pytest.mark.wide),
    ],
)
def test_any_other_task_is_checked_on_dummy_inputs(plain_export, tmp_path, name, task):
    source, folder = plain_export(name, task)
    verifier = Bundled(source, folder)
    assert verifier.verify(folder).failure is None
    assert verifier.verify_usage(folder).failure is None
    assert "generated inputs" in verifier.notes[0]
    assert not verifier.verify(edited(folder, tmp_path, wrong_scale(1.2))).passed


@pytest.mark.parametrize(
    ("name", "file", "branch"),
    [
        ("bert", "model.onnx", None),
        ("distilbert", "model.onnx", None),
        ("gpt2", "model.onnx", None),
        ("wav2vec2", "model.onnx", None),
        ("whisper", "encoder_model.onnx", None),
        ("bart", DECODER, "else_branch"),
    ],
)
def test_a_scale_that_is_one_percent_off_in_one_block_is_caught(
    plain_export, tmp_path, name, file, branch
):
    source, folder = plain_export(name)
    wrong = edited(folder, tmp_path, wrong_scale(1.01, branch), file)
    assert "of its scale" in Bundled(source, folder).verify(wrong).failure


def test_a_fault_in_the_cached_branch_alone_is_caught_there(plain_export, tmp_path):
    source, folder = plain_export("bart")
    wrong = edited(folder, tmp_path, wrong_scale(1.01, "then_branch"), DECODER)
    kinds = {name.rpartition(": ")[2] for name in failed(Bundled(source, folder).verify(wrong))}
    assert kinds == {"cached steps", "3 new tokens on the cache"}


def length_is(op_type, length):
    return lambda op, inputs: op(op_type, op.size(inputs["input_ids"], 1), length)


@pytest.mark.parametrize(
    ("fault", "cases"),
    [
        (faults.ignores_right_padding, {"3 x 77, right padding"}),
        (faults.ignores_left_padding, {"3 x 77, left padding"}),
        (faults.ignores_holes, {"3 x 77, holes in the mask"}),
        (wrong_when("last_hidden_state", length_is("Equal", 1)), {"one token"}),
        (wrong_when("last_hidden_state", length_is("Greater", 255)), {"1 x 256"}),
    ],
)
def test_a_fault_on_one_kind_of_input_fails_that_case(plain_export, tmp_path, fault, cases):
    source, folder = plain_export("bert")
    assert failed(Bundled(source, folder).verify(edited(folder, tmp_path, fault))) == cases


@pytest.mark.parametrize("fault", [faults.ignores_left_padding, faults.ignores_holes])
def test_a_decoder_that_misreads_its_mask_is_caught(plain_export, tmp_path, fault):
    source, folder = plain_export("gpt2")
    assert not Bundled(source, folder).verify(edited(folder, tmp_path, fault)).passed


def test_a_fault_on_several_new_tokens_in_a_batch_is_caught(plain_export, tmp_path):
    def several_on_a_cache(op, inputs):
        sizes = [op.size(inputs["input_ids"], axis) for axis in (0, 1)]
        return op("Greater", op("Min", *sizes, op.size(inputs["past_key_values.0.key"], 2)), 1)

    source, folder = plain_export("gpt2")
    wrong = edited(folder, tmp_path, wrong_when("logits", several_on_a_cache))
    names = failed(Bundled(source, folder).verify(wrong))
    assert len(names) == 4
    assert all(name.startswith("3 x 77") and "3 new tokens" in name for name in names)


def test_a_wrong_cache_is_caught_where_no_later_step_reads_it(plain_export, tmp_path):
    source, folder = plain_export("gpt2")
    wrong = edited(folder, tmp_path, wrong_when("present.1.value", length_is("Equal", 3)))
    parity = Bundled(source, folder).verify(wrong)
    assert {case.output for case in parity.cases if not case.passed} == {"present"}


def test_a_decoder_borrowed_from_a_decoder_only_model_has_its_cache_checked(tmp_path):
    model = VisionEncoderDecoderModel(
        encoder=build_model("vit", task="feature-extraction"),
        decoder=build_model("gpt2", add_cross_attention=True, is_decoder=True),
    )
    model.config.decoder_start_token_id = 0
    export_model(model.eval(), "image-to-text", tmp_path)
    parity = Bundled(TorchModel(model, "image-to-text"), tmp_path).verify(tmp_path)
    assert parity.failure is None
    assert "present" in {case.output for case in parity.cases}


def at_padding(number):
    def make(op, value, inputs):
        real = op("Unsqueeze", op("Equal", inputs["attention_mask"], 1), [2])
        return op("Where", real, value, number)

    return on_output("last_hidden_state", make)


def test_other_values_at_padded_positions_pass(plain_export, tmp_path):
    source, folder = plain_export("bert")
    assert Bundled(source, folder).verify(edited(folder, tmp_path, at_padding(0.0))).passed


def bakes_in_the_batch(model):
    faults.on_input("input_ids", lambda op, ids: op("Reshape", ids, [1, -1]))(model)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (at_padding(np.nan), "NaN"),
        (on_output("last_hidden_state", lambda op, x, _: op("Unsqueeze", x, [0])), "its shape"),
        (bakes_in_the_batch, "the run"),
        (lambda model: setattr(model.graph.outputs[0], "name", "other"), "lacks this output"),
        (lambda model: setattr(model.graph[-1], "op_type", "NoSuchOperator"), "'loading'"),
    ],
)
def test_a_broken_graph_fails_with_its_cause_and_raises_nothing(
    plain_export, tmp_path, fault, cause
):
    source, folder = plain_export("bert")
    failure = Bundled(source, folder).verify(edited(folder, tmp_path, fault)).failure
    assert cause in failure
    assert str(tmp_path) not in failure


def test_a_folder_that_lacks_a_graph_fails(plain_export, tmp_path):
    source, folder = plain_export("bart")
    assert not Bundled(source, folder).verify(tmp_path).passed
    shutil.copy(folder / "encoder_model.onnx", tmp_path)
    assert DECODER in Bundled(source, folder).verify(tmp_path).failure


def test_pytorch_runs_each_case_once_however_many_candidates_are_checked(plain_export):
    source, folder = plain_export("gpt2")
    calls = []
    with source.model.register_forward_hook(lambda *_: calls.append(1)):
        verifier, count = Bundled(source, folder), len(calls)
        first = verifier.verify(folder), verifier.verify_usage(folder)
        assert (verifier.verify(folder), verifier.verify_usage(folder)) == first
    assert len(calls) == count > 0


def test_nothing_passes_when_pytorch_takes_no_case(plain_export):
    def refuse(*_):
        raise ValueError("not today")

    source, folder = plain_export("bert")
    with source.model.register_forward_hook(refuse):
        verifier = Bundled(source, folder)
    assert not verifier.verify(folder).passed
    assert "not today" in verifier.notes[0]


def test_a_near_miss_fails_where_rounding_cannot_explain_it(plain_export, tmp_path):
    source, folder = plain_export("bert")
    slightly_off = on_output("last_hidden_state", lambda op, value, _: op("Mul", value, 1.0002))
    parity = Bundled(source, folder).verify(edited(folder, tmp_path, slightly_off))
    assert {(case.passed, case.bound) for case in parity.cases} == {(False, 1e-4)}


def test_a_model_that_amplifies_rounding_is_held_to_its_own_noise(tmp_path):
    model = build_model("bert")
    # The norm takes this offset out again, but adding it has cost three digits.
    model.encoder.layer[0].output.dense.bias.data += 5000
    export_model(model, "feature-extraction", tmp_path / "plain")
    verifier = Bundled(TorchModel(model, "feature-extraction"), tmp_path / "plain")

    parity = verifier.verify(tmp_path / "plain")
    assert parity.passed
    assert max(case.error for case in parity.cases) > 1e-4
    assert "amplifies rounding" in verifier.notes[-1]
    assert not verifier.verify(
        edited(tmp_path / "plain", tmp_path / "off", wrong_scale(1.1))
    ).passed


def test_one_token_alone_is_not_parity(plain_export):
    def refuse_more(_, __, output):
        if output.last_hidden_state.shape[1] > 1:
            raise ValueError("too long")

    source, folder = plain_export("bert")
    with source.model.register_forward_hook(refuse_more):
        assert not Bundled(source, folder).verify(folder).passed


def test_one_builds_near_miss_widens_no_bound_of_another(plain_export, tmp_path):
    source, folder = plain_export("bert")
    verifier = Bundled(source, folder)
    verifier.measure_noise = lambda cases: {
        key: [
            (output.line, Finding(1e-3))
            for _, outputs in verifier.bundle.reference(key).calls
            for output in outputs.values()
        ]
        for key in cases
    }
    slightly_off = on_output("last_hidden_state", lambda op, value, _: op("Mul", value, 1.0002))
    assert verifier.verify(edited(folder, tmp_path, slightly_off)).passed
    assert {case.bound for case in verifier.verify(folder).cases} == {1e-4}


@pytest.mark.parametrize("snippet", ["", "pass"])
def test_the_note_on_tf32_needs_a_card_to_speak_of(snippet, tmp_path):
    bundle = SimpleNamespace(manifest=SimpleNamespace(snippet=snippet))
    verifier = Verifier(bundle, CUDA, None)
    verifier.check_graphs = lambda *_: (Parity.of([]), [])
    assert (TF32_NOTE in verifier.verify(Build(tmp_path, (), [])).notes) == bool(snippet)
