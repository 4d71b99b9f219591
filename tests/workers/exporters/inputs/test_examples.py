from dataclasses import replace

import pytest

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.exporters.inputs.examples import split_samples
from onnxkiln_workers.exporters.optimum.torch_model import TorchModel
from onnxkiln_workers.samples import Samples, built_in, from_request
from tests.zoo import ZOO, build_model, build_preprocessor


@pytest.fixture(scope="module")
def bert():
    return TorchModel(build_model("bert"), ZOO["bert"].task, build_preprocessor("bert"))


@pytest.mark.parametrize(
    ("texts", "judged"),
    [
        (None, None),
        (["one", "two", "one"], 2),
        ([f"text {number % 100}" for number in range(300)], 60),
        ([text for (text,) in built_in("text").texts[:20]], 20),
    ],
    ids=["built in", "a few", "many, with repeats", "some of the built-in ones"],
)
def test_calibration_never_sees_a_judged_sample(bert, texts, judged):
    examples = split_samples(bert, texts and from_request(texts))

    assert examples.calibration
    assert not set(examples.calibration) & set(examples.judged)
    assert len(examples.judged) == judged if judged else len(examples.judged) > 200
    assert ("Your own data judges better" in " ".join(examples.notes)) == (texts is None)


def test_a_reranker_gets_pairs():
    model = build_model("bert", task="text-classification", num_labels=1)
    examples = split_samples(
        TorchModel(model, "text-classification", build_preprocessor("bert")), None
    )
    assert all(example.types[0] == 0 for example in examples.judged)
    assert all(example.types[-1] == 1 for example in examples.judged)


def test_samples_that_the_model_cannot_read_are_refused(bert):
    for source, samples, cause in [
        (bert, built_in("audio"), "audio clips, and this model reads texts"),
        (bert, Samples("tensors", files=(("a.npz", b""),)), "only an ONNX file takes, .* texts"),
        (replace(bert, tokenizer=None), from_request(["hello"]), "no tokenizer"),
    ]:
        with pytest.raises(KilnError, match=cause) as caught:
            split_samples(source, samples)
        assert caught.value.code == ErrorCode.INVALID_SAMPLES


def test_an_embedder_reads_each_text_of_a_pair_by_itself(bert):
    as_pairs = split_samples(bert, from_request([["a cup", "a mug"], ["a cup", "a jug"]]))
    as_texts = split_samples(bert, from_request(["a cup", "a mug", "a jug"]))
    assert set(as_pairs.judged) == set(as_texts.judged)


def test_the_notes_account_for_every_sample(bert):
    texts = [f"text {number % 60}" for number in range(70)]
    examples = split_samples(bert, from_request(texts))
    first, second, third = examples.notes
    assert first.startswith("Of the 70 samples, 36 were judged; 10 repeated another")
    assert first.endswith("; 24 calibrated.")
    assert "only 36 samples" in second
    assert examples.added == len(examples.calibration) - 24 > 0
    assert f"those 24, so {examples.added} built-in samples joined" in third


def test_where_nothing_calibrates_the_same_samples_are_judged_and_none_is_said_to(bert):
    samples = from_request([f"text {number}" for number in range(60)])
    examples = split_samples(bert, samples, calibrates=False)
    assert (examples.judged, examples.calibration) == (split_samples(bert, samples).judged, [])
    assert "24 were held back" in examples.notes[0] and "calibrat" not in "".join(examples.notes)


def test_a_copy_of_the_built_in_clips_leaves_some_to_calibrate():
    speech = TorchModel(build_model("wav2vec2"), ZOO["wav2vec2"].task)
    examples = split_samples(speech, built_in("audio"))
    assert examples.calibration
    assert not set(examples.calibration) & set(examples.judged)
