"""Scores against labels: the formulas, and whole checks held to what PyTorch answers."""

import shutil

import pytest
import torch

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.bundle.accuracy import Scoring
from onnxkiln_workers.exporters.bundle.words import words_of
from onnxkiln_workers.exporters.inputs.media import prepared_images
from onnxkiln_workers.pipeline.quantize.scores import score, word_error_rate
from onnxkiln_workers.pipeline.quantize.transcripts import without_scores_out_of_reach
from onnxkiln_workers.pipeline.run import run_pipeline
from onnxkiln_workers.samples import built_in, read_uploads, save
from onnxkiln_workers.samples.media import decode_clip
from tests.quantizers import quantizer_of
from tests.workers.samples.files import audio_file, tone

# From scikit-learn (`f1_score` with average="macro" and the true labels), SciPy and jiwer.
KNOWN = {
    "one class": (
        list(zip([0, 0, 0, 0, 1, 1, 2, 2, 2])),
        list(zip([0, 0, 1, 2, 1, 0, 2, 2, 3])),
        {"accuracy": 0.5555555555555556, "f1": 0.5793650793650794},
    ),
    "any classes": (
        [(0, 2), (), (1,), (0, 1), (2,)],
        [(0,), (), (1,), (0, 1, 2), (0, 2)],
        {"accuracy": 0.4, "f1": 0.7666666666666666},
    ),
    "number": (
        list(zip([1, 2, 2, 3, 5, 4])),
        list(zip([0.1, 0.4, 0.3, 0.3, 0.9, -2])),
        {"spearman": 0.27941176470588236},
    ),
}


@pytest.mark.parametrize("head", KNOWN)
def test_a_score_is_what_the_usual_libraries_give(head):
    right, found, known = KNOWN[head]
    results = score(Scoring(head, "", 0.5), [*right, None], [*right, (7,)], [*found, (7,)])

    assert {each.score: each.after for each in results} == pytest.approx(known)
    for each in results:
        assert (each.before, each.drop) == pytest.approx((1, 1 - each.after))
        assert (each.passed, each.count) == (each.after >= 0.5, len(right))


def test_a_word_error_rate_is_what_jiwer_gives():
    right = ["the cat sat on the mat", "hello there", "a b c"]
    found = ["The cat sit on mat today, now.", "", "x A b c"]
    assert word_error_rate(right, found) == pytest.approx(0.6363636363636364)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("It\u2019s HALF-past 9, isn't it?", "its half past 9 isnt it"),
        ("<|0.00|>[noise] Cafe\u0301 <unk>Straße", "café strasse"),
        ("नमस्ते दुनिया।", "नमस्ते दुनिया"),
        ("我用GPU。", "我 用 gpu"),
    ],
)
def test_words_are_compared_without_their_dress(text, words):
    assert words_of(text) == words.split()


def test_a_drop_right_at_its_bound_passes():
    right = [(1,)] * 100
    before, after = ([(1,)] * hits + [(0,)] * (100 - hits) for hits in (93, 92))
    assert score(Scoring("one class", "", 0.01), right, before, after)[0].passed


def test_images_are_scored_by_their_folders(plain_export, tmp_path):
    source, plain = plain_export("vit")
    files = built_in("images").files[:10]
    pixels = torch.tensor(prepared_images(source, files)["pixel_values"])
    classes = source.model(pixels).logits.argmax(-1).tolist()
    classes[:3] = [int(not each) for each in classes[:3]]
    named = [(f"LABEL_{c}/{name}", data) for c, (name, data) in zip(classes, files, strict=True)]

    found = quantizer_of(source, plain, read_uploads(named), tmp_path).judge(plain)

    assert found.labels == "the folders' names"
    assert (found.scores[0].before, found.scores[0].after, found.scores[0].count) == (0.7, 0.7, 10)


@pytest.mark.parametrize("name", ["wav2vec2", pytest.param("whisper", marks=pytest.mark.wide)])
def test_speech_is_scored_on_the_whole_text_that_pytorch_writes(name, plain_export, tmp_path):
    source, plain = plain_export(name)
    files, total = [], 0
    for number in range(5):
        clip = (f"{number}.wav", audio_file(tone(seconds=0.5 + number / 9, pitch=90 * 2**number)))
        sound = decode_clip(clip, 16_000, 30)
        inputs = source.processor(audio=sound, sampling_rate=16_000, return_tensors="pt")
        if name == "whisper":
            room = source.config.max_target_positions
            ids = source.model.generate(**inputs, max_length=room)[0]
        else:
            ids = source.model(**inputs).logits[0].argmax(-1)
        words = words_of(source.tokenizer.decode(ids, skip_special_tokens=name == "whisper"))
        files += [clip, (f"{number}.txt", " ".join([*words, "missed"]).upper().encode())]
        total += len(words) + 1

    check = quantizer_of(source, plain, read_uploads(files), tmp_path)
    (rate,) = check.judge(plain).scores

    assert total > 10
    assert (rate.score, rate.before, rate.after) == ("word_error_rate", 5 / total, 5 / total)
    if name == "whisper":
        unloaded = without_scores_out_of_reach(check.check.samples, tmp_path)
        assert (unloaded.scoring, "cannot run these graphs" in unloaded.notes[0]) == (None, True)


@pytest.fixture
def job(plain_export, tmp_path):
    """On an ONNX source, with labels of which PyTorch gets three in four right."""
    source, plain = plain_export("bert", "text-classification")
    texts = [
        text.replace("\t", " ").replace('"', "")[:60] for (text,) in built_in("text").texts[:40]
    ]
    texts = [" ".join(text.split()) for text in texts]
    logits = source.model(**source.tokenizer(texts, padding=True, return_tensors="pt")).logits
    classes = logits.argmax(-1).tolist()
    rows = (
        f"{text}\t{int(not c) if n < 10 else c}"
        for n, (text, c) in enumerate(zip(texts, classes, strict=True))
    )
    table = read_uploads([("a.tsv", "\n".join(["text\tlabel", *rows]).encode())])
    save(table, tmp_path / "a.zip")
    folder = shutil.copytree(plain, tmp_path / "model")

    def run(samples=tmp_path / "a.zip", **request):
        asked = OptimizeRequest(**{"model_id": str(folder), "benchmark": False} | request)
        places = tmp_path / "out", tmp_path / "scratch"
        return run_pipeline(asked, *places, lambda _: None, samples, sample_file=table.file)

    return run


def test_an_fp32_job_reports_its_scores(job, tmp_path):
    accuracy, f1 = job().accuracy.scores

    assert (accuracy.before, accuracy.after, accuracy.count, accuracy.bound) == (
        0.75,
        0.75,
        40,
        None,
    )
    assert 0 < f1.before == f1.after < 1
    card = (tmp_path / "out/README.md").read_text()
    assert "| Accuracy | 0.7500 | 0.7500 | 0 |" in card
    assert "read from the column 'text'. No row" in card and "calibration saw" not in card


def test_a_bound_on_scores_without_labels_is_refused_before_the_model_is_looked_for(job):
    with pytest.raises(KilnError, match="max_score_drop needs samples with labels"):
        job(None, model_id="no/model", accuracy={"max_score_drop": 0.01})
