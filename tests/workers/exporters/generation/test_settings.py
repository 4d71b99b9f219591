"""The loader beside transformers' `generate`, setting by setting."""

import json
import shutil
from copy import deepcopy

import numpy as np
import onnxruntime
import pytest
import torch
from transformers import GenerationConfig

from onnxkiln_workers.exporters.generation.onnx_generation import STOP_SPINNING, Graph, load
from onnxkiln_workers.exporters.pytorch.model import as_torch, generate
from tests.zoo.table import BOS, PAD

IDS = np.array([[9, 80, 31, 7, 80, 44], [PAD, PAD, PAD, 12, 200, 12]])
BATCH = {"input_ids": IDS, "attention_mask": (IDS != PAD).astype(np.int64)}
WHISPER = {
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": 300, "<|de|>": 301, "<|fr|>": 302},
    "task_to_id": {"transcribe": 303, "translate": 304},
    "no_timestamps_token_id": 319,
    "decoder_start_token_id": BOS,
    "eos_token_id": 299,
    "pad_token_id": 299,
}
# From the plain search's new tokens of the first row, so that each setting has something to change.
SETTINGS = {
    "repetition": lambda _: {"repetition_penalty": 0.2},
    "n-grams": lambda new: {"no_repeat_ngram_size": 2, "sequence_bias": [[[new[0]], 90.0]]},
    "source's words": lambda _: {"encoder_repetition_penalty": 9.0},
    "source's n-grams": lambda _: {
        "encoder_no_repeat_ngram_size": 1,
        "sequence_bias": [[[80], 90.0], [[5], 45.0]],
    },
    "bad words": lambda new: {"bad_words_ids": [new[1:3]]},
    "suppressed": lambda new: {"suppress_tokens": new[2:4], "begin_suppress_tokens": new[:1]},
    "ends": lambda new: {"eos_token_id": [new[2], 3]},
    "least": lambda new: {"eos_token_id": new[0], "min_new_tokens": 3},
    "forced": lambda _: {"forced_bos_token_id": 40, "forced_eos_token_id": 41},
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", ["gpt2", "bart"])
def test_a_generation_config_gives_pytorchs_tokens(plain_export, tmp_path, name, setting):
    source, folder = plain_export(name)
    plain = generate(source.model, BATCH, {"max_new_tokens": 8})
    settings = SETTINGS[setting](plain[0, -8:].tolist()) | {"max_new_tokens": 8}
    path = shutil.copytree(folder, tmp_path / name) / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))

    wanted = generate(source.model, BATCH, settings).tolist()
    assert wanted != plain.tolist() or setting == "least"
    assert load(path.parent).generate(**BATCH).tolist() == wanted


@pytest.mark.parametrize("name", ["suppress_tokens", "begin_suppress_tokens"])
def test_suppressed_tokens_may_come_as_a_set(plain_export, name):
    model, all_but_seven = load(plain_export("gpt2")[1]), {*range(10_000)} - {7}
    tokens = model.generate(**BATCH, max_new_tokens=1, **{name: all_but_seven})
    assert tokens[:, -1].tolist() == [7, 7]


@pytest.mark.parametrize("prompt", [[[30, 31], [32, 33]], "start"])
def test_a_decoders_prompt_gets_its_start_token_once(plain_export, prompt):
    source, folder = plain_export("bart")
    start = source.model.generation_config.decoder_start_token_id
    given = BATCH | {"decoder_input_ids": [[start, 5]] * 2 if prompt == "start" else prompt}
    wanted = generate(source.model, given, {"max_new_tokens": 4})
    assert load(folder).generate(**given, max_new_tokens=4).tolist() == wanted.tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 6, "temperature": 0.7},
        {"top_k": 12, "top_p": 0.6, "temperature": 2.0},
        {"top_k": None, "min_p": 0.5, "temperature": 3.0},
    ],
)
def test_samples_follow_pytorchs_distribution_and_repeat_with_a_seed(plain_export, settings):
    source, folder = plain_export("gpt2")
    settings = settings | {"do_sample": True, "max_new_tokens": 1}
    prompt = as_torch({"input_ids": IDS[:1, :1]})
    step = source.model.generate(
        **prompt, **settings, return_dict_in_generate=True, output_scores=True
    )
    wanted = torch.softmax(step.scores[0][0], -1).numpy()
    assert (wanted > 0).sum() > 1

    model, rows = load(folder), IDS[:1, :1].repeat(2000, 0)
    drawn = model.generate(rows, **settings, seed=0)[:, -1]
    assert set(drawn) == set(np.flatnonzero(wanted))
    # Four standard deviations of a share of 2,000 draws, at most.
    assert np.abs(np.bincount(drawn, minlength=len(wanted)) / len(rows) - wanted).max() < 0.045
    assert (model.generate(rows[:50], **settings, seed=0)[:, -1] == drawn[:50]).all()
    assert (model.generate(rows[:50], **settings, seed=1)[:, -1] != drawn[:50]).any()


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"language": "de"},
        {"language": ["fr", "en"], "task": "translate"},
        {"decoder_input_ids": torch.tensor([[BOS, 301, 303, 319]] * 2)},
    ],
)
def test_whisper_gets_its_language_and_task(plain_export, tmp_path, given):
    source, folder = plain_export("whisper")
    model = deepcopy(source.model)
    model.generation_config = GenerationConfig(**WHISPER)
    model.generation_config.save_pretrained(shutil.copytree(folder, tmp_path / "whisper"))
    shape = (2, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    clips = {"input_features": np.random.default_rng(0).normal(size=shape).astype(np.float32)}
    given = given | {"max_new_tokens": 5}

    ours, branches = load(tmp_path / "whisper"), []
    run = ours.decoders[0].run

    def spy(feed, outputs):
        branches.extend(feed["use_cache_branch"])
        return run(feed, outputs)

    ours.decoders[0].run = spy
    assert ours.generate(**clips, **given).tolist() == generate(model, clips, given).tolist()
    assert branches.count(False) == 1  # Only that call computes the cross-attention's keys.


@pytest.mark.parametrize("name", ["gpt2", "bart"])
def test_the_binding_that_a_gpu_gets_gives_the_same_tokens(plain_export, monkeypatch, name):
    model = load(plain_export(name)[1])
    wanted = model.generate(**BATCH, max_new_tokens=4)
    monkeypatch.setattr(Graph, "run", Graph._run_bound)
    assert model.generate(**BATCH, max_new_tokens=4).tolist() == wanted.tolist()


@pytest.mark.parametrize("own", [None, "0"])
def test_idle_sessions_do_not_spin_unless_their_options_say_so(plain_export, own):
    options = onnxruntime.SessionOptions()
    if own:
        options.add_session_config_entry(STOP_SPINNING, own)
    model = load(plain_export("bart")[1], session_options=options)
    for graph in (model.encoder, *model.decoders):
        found = graph.session.get_session_options().get_session_config_entry(STOP_SPINNING)
        assert found == (own or "1")
