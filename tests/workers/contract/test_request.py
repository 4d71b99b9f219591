from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.validation import InvalidInput, validate


def request(model_id="a/b", **fields):
    return validate(OptimizeRequest, {"model_id": model_id, **fields})


@pytest.mark.parametrize(
    ("pasted", "model_id", "revision"),
    [
        (" facebook/bart-base\n", "facebook/bart-base", None),
        ("facebook/bart-base/", "facebook/bart-base", None),
        ("https://huggingface.co/facebook/bart-base/", "facebook/bart-base", None),
        ("https://huggingface.co/facebook/bart-base.git", "facebook/bart-base", None),
        ("hf.co/facebook/bart-base?library=transformers#usage", "facebook/bart-base", None),
        ("https://huggingface.co/facebook/bart-base/tree/v1.0", "facebook/bart-base", "v1.0"),
        ("https://huggingface.co/a/b/tree/refs%2Fpr%2F3", "a/b", "refs/pr/3"),
        ("https://huggingface.co/a/b/tree/release/2", "a/b", "release/2"),
        ("https://huggingface.co/a/b/commit/0123abc", "a/b", "0123abc"),
        ("https://huggingface.co/a/b/blob/dev/config.json", "a/b", "dev"),
        ("https://huggingface.co/a/tree/tree/main", "a/tree", "main"),
        ("https://huggingface.co/gpt2", "gpt2", None),
        ("https://huggingface.co/gpt2/tree/main", "gpt2", "main"),
        ("https://mirror.example/hub/a/b/tree/v2", "a/b", "v2"),
    ],
)
def test_what_people_paste_is_the_same_job_as_the_clean_id(pasted, model_id, revision, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "https://mirror.example/hub/")
    cleaned = request(pasted)
    assert (cleaned.model_id, cleaned.revision) == (model_id, revision)
    assert cleaned == request(model_id, revision=revision) == request(**cleaned.model_dump())


@pytest.mark.parametrize(
    "text",
    [
        *("", " ", "a/b/c", "a b", "../a", "./a", "a/..", "a--b", "-a/b", "é/b", "a\n/b", "/a\0"),
        *("a/" + "b" * 97, "a/b@main", "https://example.com/a/b", "https://huggingface.co/"),
        *("https://huggingface.co/datasets/a/b", "https://huggingface.co/a/b/discussions/1"),
    ],
)
def test_a_malformed_id_is_refused(text):
    with pytest.raises(InvalidInput) as caught:
        request(text)
    assert (caught.value.code, caught.value.mistakes[0].field) == ("invalid_model_id", "model_id")


def workload(**fields):
    return {"workloads": [{"name": "w", **fields}]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"model_id": 3}, "model_id should be a valid string"),
        ({"revision": "../main"}, "not a revision"),
        ({"revision": ""}, "not a revision"),
        ({"model_id": "hf.co/a/b/tree/v1", "revision": "v2"}, "Leave one of them out"),
        ({"model_id": "/models/a", "revision": "v2"}, "no revisions"),
        ({"passes": {"skip": [], "only": []}}, "not both"),
        ({"passes": ["clean-up"]}, "passes should be a JSON object"),
        ({"workloads": []}, "at least 1"),
        ({"workloads": [{"name": "w", "lengths": [1]}] * 2}, "Two are named 'w'"),
        ({"workloads": [{"name": str(n), "lengths": [1]} for n in range(33)]}, "at most 32"),
        (workload(), "either lengths"),
        (workload(lengths=[1], batch_size=1), "either lengths"),
        (workload(lengths=[]), "at least 1"),
        (workload(lengths=[0]), r"workloads\[0\].lengths\[0\] should be greater"),
        (workload(lengths=[True]), "valid integer"),
        (workload(lengths=[10**9]), "131072"),
        (workload(lengths=[100_000] * 11), "1,048,576"),
        (workload(batch_size=2000), "1024"),
        (workload(lengths=[1], cache_length=-1), "cache_length"),
        (workload(name="a\nb", lengths=[1]), "one line"),
    ],
)
def test_a_wrong_value_is_named(fields, words):
    with pytest.raises(InvalidInput, match=words) as caught:
        request(**fields)
    assert caught.value.code == "invalid_value"


def test_a_misspelt_field_is_reported_before_the_one_that_it_leaves_missing():
    with pytest.raises(InvalidInput, match="Did you mean 'model_id'") as caught:
        validate(OptimizeRequest, {"modelid": "a/b"})
    assert [m.code for m in caught.value.mistakes] == ["unknown_field", "invalid_value"]


NAMES = st.sampled_from([*OptimizeRequest.model_fields, "name", "lengths", "skip", "other"])
TEXT = st.text(st.characters(), max_size=8) | st.text("ab/.%tre", max_size=12).map("hf.co/".__add__)
VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)


@settings(deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow])
@given(TEXT, st.dictionaries(NAMES, VALUES, max_size=2))
def test_any_json_is_refused_in_words_or_survives_being_stored(model_id, fields):
    accepted = None
    with suppress(InvalidInput):
        accepted = validate(OptimizeRequest, {"model_id": model_id, **fields})
    if accepted is not None:
        assert OptimizeRequest.model_validate_json(accepted.model_dump_json()) == accepted


@pytest.mark.parametrize(
    "url",
    [
        *("", "example.com/done", "ftp://example.com", "https://", "https://example.com:99999"),
        *("https://me:hunter2@example.com", "https://example.com/a\r\nb", "http://[::1"),
        *("https://a..b/", "https://xn--/", "https://example.com/" + "a" * 2048),
    ],
)
def test_a_callback_url_that_cannot_be_used_is_refused_without_repeating_it(url):
    with pytest.raises(InvalidInput, match="callback_url") as raised:
        validate(OptimizeRequest, {"model_id": "a/b", "callback_url": url})
    assert "hunter2" not in raised.value.message


@pytest.mark.parametrize(
    ("fields", "normalised"),
    [
        ({"subfolder": " ./small//onnx/ "}, {"subfolder": "small/onnx"}),
        ({"subfolder": ".", "onnx_file": ""}, {}),
        ({"onnx_file": "./onnx/Model.ONNX"}, {"onnx_file": "onnx/Model.ONNX"}),
    ],
)
def test_paths_within_a_model_are_normalised(fields, normalised):
    request = OptimizeRequest(model_id="a/b", **fields)
    assert request.model_dump(exclude_defaults=True) == {"model_id": "a/b", **normalised}


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        *(({"subfolder": path}, "relative") for path in ("/a", "a/../..", "a\\b", "a\0", ".git")),
        ({"onnx_file": "../model.onnx"}, "relative"),
        ({"onnx_file": "model.safetensors"}, "an .onnx file"),
        ({"benchmark": False, "precision": "auto"}, "Name a precision"),
        ({"benchmark": False, "gates": {"max_regression": 0}}, "max_regression judges"),
    ],
)
def test_a_path_that_leaves_or_a_need_of_the_skipped_benchmark_is_refused(fields, advice):
    with pytest.raises(ValueError, match=advice):
        OptimizeRequest(model_id="a/b", **fields)


@pytest.mark.parametrize(
    ("tail", "revision", "subfolder"),
    [
        ("tree/main/models/small/", "main", "models/small"),
        (f"tree/{'a' * 40}/small", "a" * 40, "small"),
        ("tree/refs%2Fpr%2F3/small", "refs/pr/3", "small"),
        ("tree/release/2", "release/2", None),
        ("blob/main/small/config.json", "main", "small"),
        ("blob/main/config.json", "main", None),
        ("blob/main/images/logo.png", "main", None),
    ],
)
def test_a_url_names_a_subfolder_where_it_cannot_be_a_branch(tail, revision, subfolder):
    request = OptimizeRequest(model_id=f"https://huggingface.co/a/b/{tail}")
    assert (request.model_id, request.revision, request.subfolder) == ("a/b", revision, subfolder)


def test_fields_of_the_trace_change_the_options_only_when_they_are_set():
    fields = {"outputs": ["attentions"], "exporter": "traced", "trust_remote_code": True}
    assert fields.keys().isdisjoint(OptimizeRequest(model_id="a/b").options())
    assert fields.items() <= OptimizeRequest(model_id="a/b", **fields).options().items()
