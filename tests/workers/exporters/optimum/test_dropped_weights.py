import pytest
import torch
from safetensors.torch import load_file, save_file

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.exporters.pytorch.dropped_weights import account_for_weights
from tests.checkpoints import edit_json, optimized, resolved
from tests.workers.exporters.optimum.tiny import STACK, TEXT, saved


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


SPEECH = STACK | {
    "conv_dim": [8],
    "conv_kernel": [10],
    "conv_stride": [80],
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}


def notes_without_a_class(built, settings, tmp_path, extra=None):
    saved(folder := tmp_path / "source", built, settings)
    edit_json(folder / "config.json", drop=["architectures"])
    if extra:
        tensors = load_file(folder / "model.safetensors") | {extra: torch.ones(2, 2)}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    source = resolved(folder, tmp_path).load()
    reached = {weight.data_ptr() for weight in source.model.parameters()}
    return account_for_weights(source, reached, is_chosen=False)


@pytest.mark.parametrize(
    ("built", "settings", "named"),
    [
        ("BertForSequenceClassification", TEXT, "classifier.weight"),
        ("BertForQuestionAnswering", TEXT, "qa_outputs.weight"),
        ("Wav2Vec2ForCTC", SPEECH, "lm_head.weight"),
    ],
)
def test_a_trained_head_is_missed_where_the_config_names_no_class(built, settings, named, tmp_path):
    with pytest.raises(KilnError, match=f"names no class.*{named}") as caught:
        notes_without_a_class(built, settings, tmp_path)
    assert caught.value.code == ErrorCode.UNSUPPORTED_TASK


@pytest.mark.parametrize(
    ("built", "settings", "extra", "named"),
    [
        ("BertForPreTraining", TEXT, None, "cls.predictions"),
        ("RobertaForMaskedLM", TEXT, None, "lm_head"),
        ("AlbertForPreTraining", TEXT, None, "sop_classifier"),
        ("DistilBertForMaskedLM", TEXT, None, "vocab_transform"),
        ("ElectraForPreTraining", TEXT, None, "discriminator_predictions"),
        ("DebertaV2ForMaskedLM", TEXT, "deberta.embeddings.word_embeddings._weight", "._weight"),
        ("Wav2Vec2ForPreTraining", SPEECH, None, "quantizer"),
    ],
)
def test_what_pretraining_left_is_only_named_there(built, settings, extra, named, tmp_path):
    (note,) = notes_without_a_class(built, settings, tmp_path, extra)
    assert named in note
