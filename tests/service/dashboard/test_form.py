import pytest

from onnxkiln.dashboard.form import BLANK, fill_form, filled, read_form
from onnxkiln_workers.contract.gates import Gates
from onnxkiln_workers.contract.request import OptimizeRequest

MODEL = {**BLANK, "model_id": "test/model"}


def test_a_form_with_only_a_model_is_the_request_with_only_a_model():
    submission = read_form(MODEL)
    assert submission.body == {"model_id": "test/model"}
    assert submission.request == OptimizeRequest(model_id="test/model")


def test_every_field_of_a_request_survives_the_form():
    fields = {
        "model_id": "test/model",
        "revision": "v2",
        "subfolder": "small",
        "onnx_file": "onnx/model_fp16.onnx",
        "benchmark": True,
        "task": "text-generation",
        "precision": "auto",
        "provider": "cuda",
        "target": "onnx",
        "min_onnxruntime": "1.30",
        "publish": "acme/model-onnx",
        "logits": "last",
        "outputs": ["hidden_states", "attentions"],
        "exporter": "traced",
        "trust_remote_code": True,
        "passes": {"skip": ["expand-removal"]},
        "workloads": [
            {"name": "a: 1", "lengths": [1, 1], "cache_length": 256},
            {"name": "images", "batch_size": 8},
        ],
        "samples": "ab" * 32,
        "text_column": "question,answer",
        "accuracy": {"kl_divergence": 1.5, "top_token_agreement": 0.0, "text_agreement": 1e-7},
        "force": True,
        "gates": {
            "min_speedup": 1.1,
            "max_latency_ms": 12.5,
            "max_size_bytes": 123_456_789,
            "min_fused_share": 1.0,
            "max_regression": 0.07,
            "max_first_token_ms": 250,
            "min_tokens_per_second": 7.5,
            "workload": "images",
            "fail_undecided": True,
        },
        "callback_url": "https://ci.example/done?run=1",
    }
    assert set(fields) == set(OptimizeRequest.model_fields), "the form lacks a new field"
    assert set(fields["gates"]) == set(Gates.model_fields), "the form lacks a new gate"
    request = OptimizeRequest(**fields)
    assert read_form(fill_form(request)).request == request
    untimed = OptimizeRequest(model_id="test/model", benchmark=False)
    assert read_form(fill_form(untimed)).request == untimed


@pytest.mark.parametrize(
    ("name", "text", "beside"),
    [
        ("model_id", "not a model", "model_id"),
        ("revision", "two words", "revision"),
        ("subfolder", "../up", "subfolder"),
        ("onnx_file", "notes.txt", "onnx_file"),
        ("task", "juggling", "task"),
        ("provider", "tpu", "provider"),
        ("precision", "int2", "precision"),
        ("samples", "one\ntwo\tthree", "samples"),
        ("samples", "one\ttwo\nthree", "samples"),
        ("samples", "one\ttwo\tthree", "samples"),
        ("samples", "a\0b", "samples"),
        ("accuracy.mean_cosine", "99", "accuracy.mean_cosine"),
        ("accuracy.kl_divergence", "inf", "accuracy.kl_divergence"),
        ("accuracy.kl_divergence", "low", "accuracy.kl_divergence"),
        ("workloads", "128", "workloads"),
        ("workloads", "empty: 0", "workloads"),
        ("workloads", "a: 1\na: 2", "workloads"),
        ("gates.min_speedup", "fast", "gates.min_speedup"),
        ("gates.min_speedup", "0", "gates.min_speedup"),
        ("gates.max_size_bytes", "inf", "gates.max_size_bytes"),
        ("gates.min_fused_share", "101", "gates.min_fused_share"),
        ("gates.workload", "single", "gates.workload"),
        ("callback_url", "nowhere", "callback_url"),
    ],
)
def test_a_mistake_is_filed_under_its_field(name, text, beside):
    submission = read_form({**MODEL, name: text})
    assert (submission.request, list(submission.mistakes)) == (None, [beside])


@pytest.mark.parametrize(
    ("text", "samples"),
    [
        ("One.\r\n\r\n Two\u2028halves. ", ["One.", "Two\u2028halves."]),
        ("Who?\tShe.\rWhy?\tSo.", [("Who?", "She."), ("Why?", "So.")]),
    ],
)
def test_pasted_lines_are_texts_or_pairs(text, samples):
    assert read_form({**MODEL, "samples": text}).request.samples == samples


def test_texts_beside_an_upload_are_a_mistake_since_one_would_be_ignored():
    assert list(read_form({**MODEL, "samples": "One.", "upload": "ab"}).mistakes) == ["samples"]


@pytest.mark.parametrize(
    ("values", "beside"),
    [
        ({"target": "onnx", "precision": "int4"}, "target"),
        ({"min_onnxruntime": "1.20", "provider": "cuda"}, "min_onnxruntime"),
    ],
)
def test_choices_that_cannot_work_together_are_marked_at_the_target(values, beside):
    submission = read_form(MODEL | values)
    assert (submission.request, list(submission.mistakes)) == (None, [beside])


@pytest.mark.parametrize("shape", ["1,024", "1 500", "1.024", "1, 024", "64, 2,048"])
def test_digits_that_could_be_one_number_or_two_are_not_guessed_at(shape):
    mistakes = read_form({**MODEL, "workloads": f"long: {shape}"}).mistakes
    assert "could be one number or two" in mistakes["workloads"]


@pytest.mark.parametrize(
    ("shape", "lengths"),
    [
        ("1024", [1024]),
        ("1, 128", [1, 128]),
        ("128,64,20", [128, 64, 20]),
        ("1024 512", [1024, 512]),
    ],
)
def test_plain_lengths_are_read(shape, lengths):
    request = read_form({**MODEL, "workloads": f"top 1,000: {shape}"}).request
    assert request.workloads[0].lengths == lengths


@pytest.mark.parametrize(
    "text", ["1,024", "1,5", "1 024", "1_024", "9x", "5%", "-1", "nan", "1e999"]
)
@pytest.mark.parametrize("name", ["gates.max_latency_ms", "accuracy.kl_divergence"])
def test_a_limit_is_a_plain_number(name, text):
    assert read_form({**MODEL, name: text}).mistakes[name].startswith("Enter a number")


@pytest.mark.parametrize(
    ("typed", "beside", "words"),
    [
        ({"workloads": "\na: 1\n\nb: 5, 0"}, "workloads", "Row 2 in line 4 should be greater"),
        ({"workloads": "a: batch 0"}, "workloads", "The batch in line 1 should"),
        ({"workloads": "a: 1 cache 999999"}, "workloads", "The cache in line 1 should"),
        ({"workloads": "a" * 65 + ": 1"}, "workloads", "The name in line 1: "),
        ({"workloads": "a: 8, b: 16"}, "workloads", "Line 1 holds several workloads."),
        ({"workloads": "model_id: 1\nmodel_id: 2"}, "workloads", "Two are named 'model_id'."),
        ({"samples": "\n\nOne.\nTwo\tthree."}, "samples", "Line 4 has 2 texts, not 1."),
        ({"samples": "One\ttwo.\nThree\t\nFour\tfive."}, "samples", "Line 2 has 1 text, not 2."),
        ({"workloads": "decode: 1 cache 1,024"}, "workloads", "has '1,024'. Write '1024'."),
        ({"workloads": "images: batch 1 000"}, "workloads", "Write '1000'."),
        ({"gates.fail_undecided": "on"}, "gates.fail_undecided", "or untick “Fail a gate that"),
        ({"onnx_file": "a.txt"}, "onnx_file", "ONNX file: Give"),
        ({"gates.max_size_bytes": "0"}, "gates.max_size_bytes", "above 0, such as 500."),
        ({"gates.workload": "single"}, "gates.workload", "Add “Minimum speed-up”, “Maximum"),
        ({"gates.workload": "single", "gates.min_speedup": "9x"}, "gates.min_speedup", "1.2"),
        (
            {"gates.max_regression": "5", "no_benchmark": "on"},
            "gates.max_regression",
            "“Maximum regression” judges the benchmark, which is switched off. Drop that gate, "
            "or untick “Skip the benchmark”.",
        ),
    ],
)
def test_messages_use_the_forms_labels_and_count_its_lines_from_one(typed, beside, words):
    mistakes = read_form(filled((MODEL | typed).items())).mistakes
    assert list(mistakes) == [beside] and words in mistakes[beside]
