import pytest

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from tests.checkpoints import edit_json, optimized
from tests.workers.exporters.optimum.tiny import TEXT, saved


@pytest.mark.parametrize(
    ("built", "declared", "task", "named"),
    [
        ("BertForPreTraining", "BertForMaskedLM", None, "cls.seq_relationship.weight"),
        ("BertForPreTraining", "BertForPreTraining", None, "cls.predictions"),
        ("BertForSequenceClassification", "Ranker", "feature-extraction", "classifier.weight"),
    ],
)
def test_a_weight_that_nobody_misses_is_named(built, declared, task, named, tmp_path):
    saved(tmp_path / "source", built, TEXT)
    edit_json(tmp_path / "source" / "config.json", architectures=[declared])
    _, report = optimized(tmp_path / "source", tmp_path, task=task)
    (note,) = (note for note in report.notes if "reach no graph" in note)
    assert named in note
    assert "encoder" not in note


def test_tied_weights_reach_the_graph(tmp_path):
    saved(tmp_path / "source", "LlamaForCausalLM", TEXT | {"tie_word_embeddings": True})
    _, report = optimized(tmp_path / "source", tmp_path)
    assert not any("reach no graph" in note for note in report.notes)


@pytest.mark.parametrize(
    ("built", "declared", "named"),
    [
        ("BertForSequenceClassification", "Ranker", "classifier.weight"),
        ("BertForNextSentencePrediction", "BertForNextSentencePrediction", "seq_relationship"),
    ],
)
def test_a_head_that_would_be_lost_fails_the_job(built, declared, named, tmp_path):
    saved(tmp_path / "source", built, TEXT)
    edit_json(tmp_path / "source" / "config.json", architectures=[declared])
    with pytest.raises(KilnError, match=named) as caught:
        optimized(tmp_path / "source", tmp_path)
    assert caught.value.code == ErrorCode.UNSUPPORTED_TASK
