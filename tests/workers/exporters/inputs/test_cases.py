import numpy as np
import pytest

from onnxkiln_workers.exporters.bundle.masks import padding_mask
from onnxkiln_workers.exporters.inputs.cases import Sampler, case_notes, parity_cases
from onnxkiln_workers.exporters.inputs.signature import signature_of
from onnxkiln_workers.exporters.optimum.torch_model import TorchModel
from tests.zoo import ZOO, build_model, build_preprocessor


def subject_of(name, **overrides):
    return TorchModel(build_model(name, **overrides), ZOO[name].task, build_preprocessor(name))


def longest_case(source):
    return max(case.decoding.ends[-1] for case in parity_cases(Sampler(source, ())))


@pytest.mark.parametrize(
    ("name", "limit"),
    [("bert", 256), ("roberta", 256), ("mpnet", 256), ("gpt2", 256), ("mpt", 256), ("t5", None)],
)
def test_the_maximum_length_counts_the_positions_that_a_text_can_use(name, limit):
    assert signature_of(subject_of(name)).max_length == limit


def test_a_long_context_is_capped_and_the_report_says_so():
    source = subject_of("llama", max_position_embeddings=131072)
    assert longest_case(source) == 2048
    assert case_notes(source) == ["Parity was checked up to 2048 tokens, of the model's 131072."]


def test_the_longest_case_passes_a_sliding_window_that_is_affordable():
    source = subject_of("mistral", max_position_embeddings=32768, sliding_window=4096)
    assert longest_case(source) > 4096
    assert not any("window" in note for note in case_notes(source))


def test_a_window_out_of_reach_is_noted():
    source = subject_of("mistral", max_position_embeddings=65536, sliding_window=32768)
    assert any("sliding window of 32768" in note for note in case_notes(source))


def test_no_case_is_longer_than_a_short_model_takes():
    assert longest_case(subject_of("gpt2", n_positions=24)) == 24


def test_sampling_leaves_the_tokenizer_as_it_will_be_saved():
    source = subject_of("bert")
    source.tokenizer.backend_tokenizer.enable_truncation(128)
    before = source.tokenizer.backend_tokenizer.to_str()
    parity_cases(Sampler(source, ()))
    assert source.tokenizer.backend_tokenizer.to_str() == before


def test_a_tokenizer_with_ids_beyond_the_models_table_is_not_used():
    source = subject_of("bert", vocab_size=50)
    cases = parity_cases(Sampler(source, ()))
    assert max(case.inputs["input_ids"].max() for case in cases) < 50


@pytest.mark.parametrize("padding", ["right", "left", "holes"])
@pytest.mark.parametrize("shape", [(1, 5), (2, 3), (3, 77)])
def test_each_mask_has_padding_of_its_kind_and_a_real_token_in_every_row(padding, shape):
    mask = padding_mask(*shape, padding)
    assert mask.any(axis=1).all()
    assert not mask[-1].all()
    ends = {"right": [1, 0], "left": [0, 1], "holes": [1, 1]}
    assert np.array_equal(mask[-1, [0, -1]], ends[padding])
