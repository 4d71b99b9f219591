import numpy as np
import pytest

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.exporters.bundle.accuracy import Reading, Trial
from onnxkiln_workers.exporters.bundle.cases import Case
from onnxkiln_workers.exporters.inputs.bounds import bounds_for, reading_of
from onnxkiln_workers.exporters.optimum.torch_model import TorchModel
from onnxkiln_workers.pipeline.quantize.metrics import Judge, answers
from tests.zoo import build_model


def source(name, task, **overrides):
    return TorchModel(build_model(name, task=task, **overrides), task)


def scores(of, found, expected, generated=False):
    sides = ([np.float32(answer) for answer in side] for side in (found, expected))
    ours, theirs = sides
    measured = Judge.of(reading_of(of), theirs).scores(ours, theirs, generated)
    return {metric: values.tolist() for metric, values in measured.items()}


def test_a_samples_cosine_is_the_mean_over_its_vectors():
    found = scores(source("bert", "feature-extraction"), [[[2, 0], [1, 1]]], [[[1, 0], [1, -1]]])
    assert found == {"mean_cosine": [0.5], "min_cosine": [0.5]}


def test_labels_agree_and_probabilities_shift():
    classifier = source("bert", "text-classification")
    found = scores(classifier, np.log([[[0.4, 0.6]], [[0.8, 0.2]]]), np.log([[[0.7, 0.3]]] * 2))
    assert found["label_agreement"] == found["agreement_beyond_ties"] == [0, 1]
    assert found["probability_shift"] == pytest.approx([0.3, 0.1])


def test_a_lone_score_counts_also_where_its_sigmoid_is_flat():
    reranker = source("bert", "text-classification", num_labels=1)
    found = scores(reranker, [[[15]], [[1]]], [[[20]], [[-20]]])
    assert found["label_agreement"] == [1, 0]
    assert found["probability_shift"][0] == pytest.approx(5 / 40)


def test_a_lone_score_for_each_token_can_disagree():
    tagger = source("bert", "token-classification", num_labels=1)
    assert scores(tagger, [[[1], [2]]], [[[-1], [2]]])["label_agreement"] == [0, 1]


def test_an_offset_does_not_hide_wrong_scores_and_every_output_counts():
    detector = TorchModel(build_model("vit"), "object-detection")

    def read(logits):
        outputs = {"logits": np.float32([logits]) - 100, "image_embeds": np.float32([[1, 2, 4]])}
        return answers(reading_of(detector), Trial(Case("image"), None), [outputs])

    found = scores(detector, read([1, 0, -1]), read([-1, 0, 1]))
    assert found["mean_cosine"] == pytest.approx([0], abs=1e-6)


def whole(**outputs):
    given = {name: np.array(value) for name, value in outputs.items()}
    return answers(Reading(), Trial(Case("sample")), [given])


@pytest.mark.parametrize(
    ("ours", "theirs", "cosine"),
    [
        ([[101.0], [100], [99]], [[99.0], [100], [101]], -1),
        (2.0, 3.0, 1),
        ([np.nan, -np.inf, -3e38, 1, 2, 3], [np.nan, -np.inf, -3e38, 3, 2, 1], -1),
        ([np.nan, 1, 2, 3], [2.0, 1, 2, 3], np.nan),
        ([1.0, 2, 3], [1.0, 2, 3, 4], 0),
        (np.empty((0, 4)), np.empty((0, 4)), 1),
    ],
    ids=["no batch axis", "a scalar", "shared NaN and masks", "a new NaN", "another size", "empty"],
)
def test_each_float_output_of_a_bare_graph_is_judged_whole(ours, theirs, cosine):
    found, expected = (whole(y=y, same=[1.0, 5, 2], label=[7]) for y in (ours, theirs))
    measured = Judge(Reading()).scores(found, expected, False)
    assert measured["min_cosine"] == pytest.approx([cosine, 1], nan_ok=True)


def test_a_graph_without_a_float_output_cannot_pass_unjudged():
    with pytest.raises(KilnError, match="no float output"):
        whole(label=[7])


def test_the_divergence_of_wide_rows_is_that_of_its_definition():
    ours, theirs = np.random.default_rng(0).normal(20, 3, (2, 7, 30_000))
    ours[:, 5] = theirs[:, 5] = -np.inf
    wanted, found = (np.exp(x) / np.exp(x).sum(-1, keepdims=True) for x in (theirs, ours))
    wanted, found = np.delete(wanted, 5, 1), np.delete(found, 5, 1)

    measured = scores(source("bert", "fill-mask"), [ours], [theirs])

    assert measured["kl_divergence"] == pytest.approx(
        (wanted * np.log(wanted / found)).sum(-1), 1e-5
    )


def test_generated_text_agrees_up_to_its_first_other_token():
    same, other = np.log([0.75, 0.25]), np.log([0.25, 0.75])
    found = scores(
        source("gpt2", "text-generation"), [[same, other, same, same + 3]], [[same] * 4], True
    )
    assert found == {
        "top_token_agreement": [1, 0, 1, 1],
        "kl_divergence": pytest.approx([0, np.log(3) / 2, 0, 0], abs=1e-6),
        "text_agreement": [0.25],
    }


@pytest.mark.parametrize("task", ["feature-extraction", "text-classification", "fill-mask"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_answer_that_is_not_finite_gives_no_figure(task, bad):
    found = scores(source("bert", task), [[[bad, 0]]], [[[1, 0]]])
    assert not np.isfinite(list(found.values())).any()


def test_a_request_changes_only_the_bounds_that_it_names():
    embedder = source("bert", "feature-extraction")
    bounds = bounds_for(embedder, "int8", {"min_cosine": 0.5})
    assert bounds == {"mean_cosine": 0.995, "min_cosine": 0.5}

    with pytest.raises(KilnError, match="mean_cosine, min_cosine") as caught:
        bounds_for(embedder, "int8", {"kl_divergence": 1})
    assert caught.value.code == ErrorCode.INVALID_VALUE
