"""An adapter gives what peft gives unmerged, or is refused by name."""

import json
import shutil

import numpy as np
import onnxruntime
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.checkpoint.hub import open_repository
from onnxkiln_workers.exporters.resolve import choose_producer
from tests.checkpoints import edit_json, optimized, refusal, resolved
from tests.mock_hub import Repo, serve_hub
from tests.zoo import ZOO, save_model

pytestmark = pytest.mark.filterwarnings("ignore")
IDS = torch.tensor([[5, 17, 9, 33, 2]])
LABELS, WORDS, TEXT = "text-classification", "token-classification", "text-generation"


def lora(task=None, targets=("query", "value"), **settings):
    return peft.LoraConfig(
        task_type=task, r=4, lora_alpha=8, target_modules=list(targets), **settings
    )


def tune(
    tmp_path, config, name="bert", task="feature-extraction", base_task=None, grow=0, **loading
):
    """The adapter's folder, and the model with the adapter unmerged."""
    base = save_model(name, tmp_path / "base", task=base_task or task)
    torch.manual_seed(0)
    model = ZOO[name].auto_class(task).from_pretrained(base, **loading)
    if grow:
        model.resize_token_embeddings(model.config.vocab_size + grow, mean_resizing=False)
    tuned = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        for weight in tuned.parameters():
            weight += 0.1 * torch.randn_like(weight) * weight.requires_grad
    # peft cannot look for the embeddings of a model that has none.
    embeddings = "auto" if model.main_input_name == "input_ids" else False
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=embeddings)
    return tmp_path / "adapter", tuned


def answer(model):
    if model.main_input_name == "input_values":
        return model(input_values=torch.arange(4000.0).sin()[None])[0].detach()
    both = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=IDS, **both)[0]


HEAD = {"base_task": "feature-extraction", "num_labels": 5}
LLAMA = {"name": "llama", "task": TEXT}
GPT2 = {"name": "gpt2", "task": TEXT}
ADAPTERS = {
    "no task": (lora(), {}),
    "a new head for texts": (lora("SEQ_CLS"), HEAD | {"task": LABELS}),
    "a new head for tokens": (lora("TOKEN_CLS"), HEAD | {"task": WORDS}),
    "a head and no task": (lora(modules_to_save=["classifier"]), HEAD | {"task": LABELS}),
    "a decoder that classifies": (
        lora("SEQ_CLS", ["q_proj"]),
        {"name": "llama", "task": LABELS, "base_task": TEXT, "num_labels": 3},
    ),
    "DoRA, rsLoRA, biases": (lora(use_dora=True, use_rslora=True, bias="all"), {}),
    "ranks by layer": (lora(rank_pattern={"value": 2}, alpha_pattern={"query": 3}), {}),
    "PiSSA": (lora(init_lora_weights="pissa"), {}),
    "transposed layers": (lora("CAUSAL_LM", ["c_attn"]), GPT2),
    "a tied embedding": (lora("CAUSAL_LM", ["wte"]), GPT2),
    "a tied head": (lora("CAUSAL_LM", ["lm_head"]), GPT2),
    "a tied head, saved": (lora("CAUSAL_LM", ["c_attn"], modules_to_save=["lm_head"]), GPT2),
    "tuned tokens": (lora("CAUSAL_LM", ["c_attn"], trainable_token_indices=[5, 9]), GPT2),
    "new tokens": (lora("CAUSAL_LM", ["q_proj"]), LLAMA | {"grow": 3}),
    "new tokens, tied": (lora("CAUSAL_LM", ["c_attn"]), GPT2 | {"grow": 3}),
    "T5": (lora("SEQ_2_SEQ_LM", ["q", "v"]), {"name": "t5", "task": "text2text-generation"}),
    "T5's tied head": (
        lora("SEQ_2_SEQ_LM", ["q"], modules_to_save=["lm_head"]),
        {"name": "t5", "task": "text2text-generation"},
    ),
    "new tokens, saved": (
        lora("CAUSAL_LM", ["q_proj"], modules_to_save=["embed_tokens", "lm_head"]),
        LLAMA | {"grow": 2},
    ),
    "a new alphabet for speech": (
        lora(None, ["q_proj"], modules_to_save=["lm_head"]),
        {"name": "wav2vec2", "task": "automatic-speech-recognition"}
        | {"vocab_size": 50, "ignore_mismatched_sizes": True},
    ),
    "IA3": (peft.IA3Config(task_type="CAUSAL_LM"), LLAMA),
    "LoHa": (peft.LoHaConfig(target_modules=["query"]), {}),
    "LoKr": (peft.LoKrConfig(target_modules=["query"]), {}),
    "AdaLoRA": (peft.AdaLoraConfig(target_modules=["query"], total_step=9), {}),
}


@pytest.mark.parametrize(("config", "how"), ADAPTERS.values(), ids=ADAPTERS)
def test_the_merged_model_is_the_tuned_one(tmp_path, config, how):
    adapter, tuned = tune(tmp_path, config, **how)
    before = (tmp_path / "base/model.safetensors").read_bytes()
    source = resolved(adapter, tmp_path).load()
    assert source.task == how.get("task", "feature-extraction")
    assert source.tokenizer is not None
    torch.testing.assert_close(answer(source.model), answer(tuned), atol=1e-4, rtol=1e-4)
    assert (tmp_path / "base/model.safetensors").read_bytes() == before


def test_an_adapter_beside_its_base_takes_that_one_whatever_it_names(tmp_path):
    adapter, tuned = tune(tmp_path, lora())
    shutil.copytree(tmp_path / "base", adapter, dirs_exist_ok=True)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/gone")
    checkpoint = resolved(adapter, tmp_path)
    assert (checkpoint.source.adapter, checkpoint.source.base) == ("LORA", None)
    torch.testing.assert_close(answer(checkpoint.load().model), answer(tuned), atol=1e-4, rtol=0)


def test_an_adapter_takes_the_place_of_one_beside_its_base(tmp_path):
    adapter, tuned = tune(tmp_path, lora())
    shutil.copytree(adapter, tmp_path / "base", dirs_exist_ok=True)
    merged = resolved(adapter, tmp_path).load().model
    torch.testing.assert_close(answer(merged), answer(tuned), atol=1e-4, rtol=0)
    (tmp_path / "base/model.safetensors").unlink()
    assert "an adapter too" in refusal(adapter, tmp_path).message


def test_the_modules_of_a_base_are_not_lost_in_silence(tmp_path):
    adapter, _ = tune(tmp_path, lora())
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": p, "type": f"sentence_transformers.models.{k}"} for p, k in kinds.items()]
    (tmp_path / "base/modules.json").write_text(json.dumps(modules))

    error = refusal(adapter, tmp_path)
    assert error.code == ErrorCode.UNSUPPORTED_ARCHITECTURE
    assert "modules.json" in error.message
    notes = resolved(adapter, tmp_path, task="feature-extraction").notes
    assert any("modules.json of the base" in note for note in notes)

    shutil.copy(tmp_path / "base/modules.json", adapter)
    (adapter / "1_Pooling").mkdir()
    (adapter / "1_Pooling/config.json").write_text('{"word_embedding_dimension": 32}')
    assert resolved(adapter, tmp_path).load().embeds_sentences


def test_an_adapter_is_not_merged_twice(tmp_path):
    adapter, tuned = tune(tmp_path, lora())
    tuned.merge_and_unload().save_pretrained(adapter)
    assert "merged in already" in refusal(adapter, tmp_path).message


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    with serve_hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        yield hub


def test_a_hub_adapter_gives_the_tuned_logits_and_both_commits(tmp_path, hub):
    adapter, tuned = tune(tmp_path, lora("SEQ_CLS"), task=LABELS, **HEAD)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="acme/base")
    hub.repos["acme/base"] = Repo(tmp_path / "base", "b" * 40, info={"tags": ["license:mit"]})
    hub.repos["acme/tuned"] = Repo(adapter, "a" * 40)

    output, report = optimized("acme/tuned", tmp_path)

    source = report.source
    assert (source.commit, source.base.model_id, source.base.commit) == (
        "a" * 40,
        "acme/base",
        "b" * 40,
    )
    assert source.license == "mit"
    assert sum(path == "/api/models/acme/base" for _, path, _ in hub.requests) == 1
    feed = {"input_ids": IDS, "attention_mask": IDS * 0 + 1, "token_type_ids": IDS * 0}
    session = onnxruntime.InferenceSession(output / "model.onnx")
    (logits,) = session.run(None, {name: value.numpy() for name, value in feed.items()})
    np.testing.assert_allclose(logits, answer(tuned), atol=1e-4)
    assert len(json.loads((output / "config.json").read_text())["id2label"]) == 5
    assert not list(output.glob("adapter*"))


def test_a_base_in_a_subfolder_is_not_taken_for_its_repository(tmp_path, hub):
    adapter, _ = tune(tmp_path, lora("SEQ_CLS"), task=LABELS, **HEAD)
    url = f"{hub.url}/acme/base/tree/main/step-500"
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=url)
    hub.repos["acme/base"] = Repo(tmp_path / "base")
    with pytest.raises(KilnError, match="folder inside a repository"):
        optimized(adapter, tmp_path)


def test_a_base_on_disk_is_held_to_the_roots(tmp_path, hub):
    adapter, _ = tune(tmp_path, lora())
    hub.repos["acme/tuned"] = Repo(adapter)

    def outcome(model, roots):
        request = OptimizeRequest(model_id=str(model))
        try:
            return choose_producer(open_repository(request, print, base_roots=roots), request)
        except KilnError as error:
            return error.code

    assert outcome(adapter, None) == outcome(adapter, (tmp_path,)) == "optimum"
    refused = [
        (adapter, (adapter,)),
        (adapter, ()),
        ("acme/tuned", None),
        ("acme/tuned", (tmp_path,)),
    ]
    assert {outcome(*case) for case in refused} == {ErrorCode.PATH_NOT_ALLOWED}
    (tmp_path / "base/link").symlink_to(tmp_path / "cache")
    assert outcome(adapter, (adapter, tmp_path / "base")) == ErrorCode.PATH_NOT_ALLOWED


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"target_modules": ["query"]}, "no place for .*value"),
        ({"target_modules": ["query", "value", "key"]}, "lacks .*key"),
        ({"r": 2}, "size mismatch"),
        ({"use_later_method": True}, "use_later_method"),
        ({"task_type": "SEQ_CLS", "auto_mapping": None}, "no trained head"),
    ],
)
def test_what_peft_would_only_warn_of_is_refused(tmp_path, change, cause):
    adapter, _ = tune(tmp_path, lora())
    edit_json(adapter / "adapter_config.json", **change)
    with pytest.raises(KilnError, match=cause):
        resolved(adapter, tmp_path).load()


def test_the_weights_that_the_config_names_are_taken(tmp_path):
    folder = save_model("bert", tmp_path / "model", task="feature-extraction")
    tensors = {name: 2 * value for name, value in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "tuned.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")
    checkpoint = resolved(folder, tmp_path)
    table = checkpoint.load().model.get_input_embeddings().weight
    assert torch.equal(table, tensors["embeddings.word_embeddings.weight"])
    assert checkpoint.notes == []


def test_tensors_that_nothing_reads_are_named(tmp_path):
    folder = save_model("bert", tmp_path / "model")
    for file in ("colbert_linear.pt", "optimizer.pt", "training_args.bin"):
        (folder / file).touch()
    (note,) = resolved(folder, tmp_path).notes
    assert "read colbert_linear.pt, and" in note
