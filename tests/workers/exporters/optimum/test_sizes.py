from contextlib import nullcontext

import pytest
import torch
import transformers
from optimum.onnxruntime import ORTModelForCausalLM

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.exporters.optimum import export
from onnxkiln_workers.exporters.pytorch import shrunk
from tests.checkpoints import optimized
from tests.workers.exporters.optimum.tiny import TEXT, VISION, assert_close, run, saved

FACTORS = {"type": "longrope", "short_factor": [1.0, 1.1] * 4, "long_factor": [1.5, 20.0] * 4}
LONGROPE = TEXT | {"original_max_position_embeddings": 48, "rope_scaling": FACTORS}
FAR = LONGROPE | {"original_max_position_embeddings": 8192, "max_position_embeddings": 65536}
DYNAMIC = TEXT | {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}
BIG_BIRD = TEXT | {"block_size": 8, "num_random_blocks": 1, "sep_token_id": 3}
SWIN = {"image_size": 32, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 8}


@pytest.mark.parametrize(
    ("name", "settings", "switch"),
    [("Phi3ForCausalLM", LONGROPE, 48), ("LlamaForCausalLM", DYNAMIC, 96)],
)
def test_rotary_frequencies_follow_the_length(name, settings, switch, tmp_path):
    model = saved(tmp_path / "source", name, settings)
    folder, report = optimized(tmp_path / "source", tmp_path)

    artifact = ORTModelForCausalLM.from_pretrained(folder)
    for length in (switch, switch + 1, 2 * switch):
        ids = torch.arange(5, 5 + length)[None]
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "position_ids": ids - 5}
        assert_close(artifact(**feed).logits, model(**feed).logits)
    assert f"across {switch} tokens: cached steps" in {case.name for case in report.parity.cases}
    assert "RotaryEmbedding" in report.graphs[0].operators_after


def test_a_switch_out_of_reach_is_checked_on_a_shrunk_copy(tmp_path):
    saved(tmp_path / "source", "Phi3ForCausalLM", FAR)
    _, report = optimized(tmp_path / "source", tmp_path)
    assert any("past 8192 tokens. The export was checked" in note for note in report.notes)


def test_the_shrunk_copy_shows_a_frozen_switch(tmp_path, monkeypatch):
    saved(tmp_path / "source", "Phi3ForCausalLM", FAR)
    monkeypatch.setattr(export, "rotary_in_the_graph", lambda _: nullcontext())
    with pytest.raises(KilnError, match="a shrunk copy") as caught:
        optimized(tmp_path / "source", tmp_path, exporter="optimum")
    assert caught.value.code == ErrorCode.PARITY_FAILED


def test_without_a_shrunk_copy_long_texts_stay_open_and_a_note_warns(tmp_path, monkeypatch):
    model = saved(tmp_path / "source", "Phi3ForCausalLM", FAR)
    monkeypatch.setattr(shrunk, "_MAX_PARAMETERS", 0)
    folder, report = optimized(tmp_path / "source", tmp_path)
    assert any("past 8192 tokens. That was not checked" in note for note in report.notes)

    ids = torch.arange(8193)[None] % 50 + 5
    feed = {"input_ids": ids, "attention_mask": ids * 0 + 1}
    feed["position_ids"] = torch.arange(8193)[None]
    assert_close(ORTModelForCausalLM.from_pretrained(folder)(**feed).logits, model(**feed).logits)


@pytest.mark.parametrize("side", [32, 64])
def test_an_image_is_fixed_at_its_processors_size_where_the_trace_is_frozen(side, tmp_path):
    processor = transformers.ViTImageProcessor(size=side)
    model = saved(tmp_path / "source", "SwinForImageClassification", SWIN, processor)
    folder, report = optimized(tmp_path / "source", tmp_path)

    pixels = torch.randn(2, 3, side, side)
    assert_close(run(folder, pixel_values=pixels)["logits"], model(pixels).logits)
    with pytest.raises(Exception, match="invalid dimensions"):
        run(folder, pixel_values=torch.randn(2, 3, 128, 128))
    assert any(f"images of {side} x {side} only" in note for note in report.notes)


def test_an_image_stays_free_where_the_graph_follows_the_model(tmp_path):
    model = saved(tmp_path / "source", "Dinov2ForImageClassification", VISION)
    folder, _ = optimized(tmp_path / "source", tmp_path)
    pixels = torch.randn(1, 3, 56, 88)
    assert_close(run(folder, pixel_values=pixels)["logits"], model(pixels).logits)


def test_a_text_is_bounded_where_the_model_turns_to_another_attention(tmp_path):
    model = saved(tmp_path / "source", "BigBirdForMaskedLM", BIG_BIRD)
    folder, report = optimized(tmp_path / "source", tmp_path)

    ids = torch.arange(5, 5 + 56)[None]
    got = run(folder, input_ids=ids, attention_mask=ids * 0 + 1)
    assert_close(got["logits"], model(ids).logits)
    ids = torch.arange(5, 5 + 57)[None]
    with pytest.raises(Exception, match="at most 56"):
        run(folder, input_ids=ids, attention_mask=ids * 0 + 1)
    assert any("at most 56 tokens" in note for note in report.notes)


@pytest.mark.parametrize(
    ("name", "changes", "rows", "longest"),
    [
        ("BigBirdForMultipleChoice", {}, (1, 2), 56),
        ("BigBirdForMaskedLM", {"block_size": 640, "max_position_embeddings": 8192}, (1,), 4480),
    ],
)
def test_a_switch_that_cannot_be_tried_is_bounded_by_the_config(
    name, changes, rows, longest, tmp_path
):
    model = saved(tmp_path / "source", name, BIG_BIRD | changes)
    folder, report = optimized(tmp_path / "source", tmp_path)

    ids = torch.randint(5, 50, (*rows, longest + 1), generator=torch.Generator().manual_seed(0))
    got = run(folder, input_ids=ids[..., 1:], attention_mask=ids[..., 1:] * 0 + 1)
    assert_close(got["logits"], model(ids[..., 1:]).logits)
    with pytest.raises(Exception, match=f"at most {longest}"):
        run(folder, input_ids=ids, attention_mask=ids * 0 + 1)
    assert any(f"at most {longest} tokens" in note for note in report.notes)
