"""What labels mean for a model, and what is said where they give no score."""

from dataclasses import replace

import pytest

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.inputs.classes import read_classes
from onnxkiln_workers.exporters.inputs.trials import plan_accuracy
from onnxkiln_workers.exporters.optimum.torch_model import TorchModel
from onnxkiln_workers.pipeline.runtime.progress import telling_steps
from onnxkiln_workers.samples import Labels, Samples, read_uploads, save
from tests.workers.samples.files import audio_file, tone
from tests.zoo import ZOO, build_model, build_preprocessor

MOODS, THREE = ["NEGATIVE", "POSITIVE"], ["sad", "not_sure", "glad"]


@pytest.mark.parametrize(
    ("cells", "names", "classes"),
    [
        (["positive", "Negative", "POSITIVE"], MOODS, [1, 0, 1]),
        (["1", "0.0", "01", "LABEL_0", "TRUE", "negative"], MOODS, [1, 0, 1, 0, 1, 0]),
        (["0", "1", "-1", "", "NaN", "-", "-1.0"], MOODS, [0, 1, *[None] * 5]),
        (["1E+00", "0,00", "\uff11", "\N{MINUS SIGN}1"], MOODS, [1, 0, 1, None]),
        (["Not sure", "not-sure", "[2]", '["sad"]'], THREE, [1, 1, 2, 0]),
        (["label_1", "0"], ["LABEL_0", "LABEL_1"], [1, 0]),
        (["1", "3"], ["1", "2", "3"], [0, 2]),
        (["0", "2"], ["1", "2", "3"], [0, 2]),
        (["-1", "1"], ["-1", "0", "1"], [0, 2]),
        (["none", "N/A"], ["some", "None"], [1, None]),
        (["tabby_cat", "Tabby, tabby cat", "lynx"], ["lynx", "tabby, tabby cat"], [1, 1, 0]),
        (["US", "us"], ["us", "US"], [1, 0]),
    ],
)
def test_a_label_is_a_class_by_name_or_number(cells, names, classes):
    assert read_classes(cells, names, "one class") == [c if c is None else (c,) for c in classes]


@pytest.mark.parametrize(
    ("cells", "names"),
    [
        (["positive", "neutral"], MOODS),
        (["1", "2"], MOODS),
        (["-1", "1"], MOODS),
        (["-1", "0", "1"], THREE),
        (["0", "3"], ["1", "2", "3"]),
        (["bad", "good"], ["LABEL_0", "LABEL_1"]),
        (["sad, glad"], THREE),
        (["0.5"], MOODS),
        (["crane"], ["crane", "crane"]),
    ],
)
def test_labels_that_would_need_a_guess_are_not_read(cells, names):
    assert read_classes(cells, names, "one class") is None


@pytest.mark.parametrize(
    "cells",
    [
        ['["glad", "sad"]', "[]"],
        ["['sad' 'glad']", "[]"],
        ["sad; Glad", "[]"],
        ["0,2", "[]"],
        ["[0 2]", "[]"],
        ["[1, 0, 1]", "[0.0, 0.0, 0.0]"],
        ["[1 0 1]", "0,0,0"],
    ],
)
def test_a_sample_may_have_several_classes_or_none(cells):
    assert read_classes([*cells, ""], THREE, "any classes") == [(0, 2), (), None]


def test_a_regressions_labels_are_numbers():
    assert read_classes(["3,5", "-1", "", "2e-1"], [], "number") == [(3.5,), (-1,), None, (0.2,)]
    assert read_classes(["1", "inf"], [], "number") is None


def classifier(**config):
    model = build_model("bert", task="text-classification", **config)
    return TorchModel(model, "text-classification", build_preprocessor("bert"))


@pytest.fixture(scope="module")
def moods():
    return classifier(id2label=dict(enumerate(MOODS)), num_labels=2)


def table(*labels, texts=None):
    rows = zip(texts or (f"text {n}" for n in range(len(labels))), labels, strict=True)
    return read_uploads([("a.csv", "\n".join(map(",".join, [("text", "label"), *rows])).encode())])


def planned(source, samples, tmp_path, **bounds):
    save(samples, tmp_path / "samples.zip")
    request = OptimizeRequest(model_id="some/model", precision="int8", accuracy=bounds)
    return plan_accuracy(request, source, tmp_path / "samples.zip")


def test_labelled_samples_are_judged_and_the_others_calibrate(moods, tmp_path):
    labels = [("0", "1", "-1")[number % 3] for number in range(90)]
    texts = [f"text {number}" for number in range(90)]
    plan = planned(moods, table("", *labels, texts=["text 0", *texts]), tmp_path)

    judged = {moods.tokenizer.decode(e.ids[1:-1]): e.truth for e in plan.examples.judged}
    assert len(judged) == 54
    assert all(truth == (int(text.split()[1]) % 3,) for text, truth in judged.items())
    assert not set(plan.examples.judged) & set(plan.examples.calibration)
    assert plan.scoring.origin == "the column 'label' (0 is 'NEGATIVE', 1 is 'POSITIVE')"


@pytest.mark.parametrize(
    ("config", "labels", "head"),
    [
        ({"num_labels": 1}, ("0", "1"), "yes or no"),
        ({"num_labels": 1}, ("-1", "1"), "number"),
        ({"num_labels": 1, "problem_type": "regression"}, ("0", "1"), "number"),
        ({"num_labels": 3, "problem_type": "multi_label_classification"}, ("0;2",), "any classes"),
    ],
)
def test_the_head_and_the_labels_decide_the_score(config, labels, head, tmp_path):
    assert planned(classifier(**config), table(*labels), tmp_path).scoring.head == head


def speech(name):
    processor = build_preprocessor(name)
    return TorchModel(build_model(name), ZOO[name].task, processor.tokenizer, processor)


def clips(kind, *seconds):
    files = tuple((f"{each}.wav", audio_file(tone(seconds=each))) for each in seconds)
    return Samples("audio", files=files, labels=(Labels(kind, "these", ("a b",) * len(files)),))


UNSCORED = {
    "others": (
        lambda moods: moods,
        table("positive", "neutral"),
        "'neutral', 'positive' in the column 'label', and the model has 'NEGATIVE', 'POSITIVE'",
    ),
    "none judged": (lambda moods: moods, table("-1", "-1"), "No judged sample has a label"),
    "embedder": (
        lambda moods: replace(moods, task="feature-extraction"),
        table("0", "1"),
        "A feature-extraction model has no score against the column 'label'",
    ),
    "one number": (lambda _: classifier(num_labels=1), table("3", "3"), "needs different numbers"),
    "words for a number": (lambda _: classifier(num_labels=1), table("good"), "gives one number"),
    "several numbers": (
        lambda _: classifier(num_labels=2, problem_type="regression"),
        table("0", "1"),
        "regression on 2 numbers",
    ),
    "speakers": (lambda _: speech("wav2vec2"), clips("labels", 0.5), "needs transcripts"),
    "no tokenizer": (
        lambda _: replace(speech("wav2vec2"), tokenizer=None, processor=None),
        clips("transcripts", 0.5),
        "needs the model's tokenizer",
    ),
}


@pytest.mark.parametrize(("source", "samples", "cause"), UNSCORED.values(), ids=UNSCORED)
def test_labels_without_a_score_get_a_word_and_refuse_only_a_bound(
    source, samples, cause, moods, tmp_path
):
    source, events = source(moods), []
    with telling_steps(events.append):
        plan = planned(source, samples, tmp_path)

    assert plan.scoring is None
    assert cause in plan.examples.notes[0]
    assert [(e.level, e.message) for e in events] == [("warning", plan.examples.notes[0])]
    with pytest.raises(KilnError, match=f"max_score_drop cannot be judged.*{cause}"):
        planned(source, samples, tmp_path, max_score_drop=0.1)


def test_a_clip_that_is_cut_is_not_held_to_its_whole_transcript(tmp_path):
    plan = planned(speech("whisper"), clips("transcripts", 1, 1.5), tmp_path)
    assert {e.name: e.truth for e in plan.examples.judged} == {"1.wav": "a b", "1.5.wav": None}
    assert "hears 1 seconds of a clip, so 1 of" in plan.examples.notes[0]
