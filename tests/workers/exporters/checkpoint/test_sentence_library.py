"""Each of sentence-transformers' classes gives from the artifact what it gives from the source."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.sentence_transformer import modules

from onnxkiln_workers.contract.report import CheckFailed
from onnxkiln_workers.exporters.optimum import producer
from tests.checkpoints import edit_json, optimized, resolved
from tests.zoo import save_model

pytestmark = pytest.mark.filterwarnings("ignore")
TEXTS = ["The kiln was lit at dawn, and burned until dusk. " * 3, "Clay."]
FEATURES = "feature-extraction"


def raw_scores(folder):
    encoder = save_model("bert", folder, task="text-classification", num_labels=1)
    return CrossEncoder(str(encoder), activation_fn=torch.nn.Identity(), max_length=24)


def yes_or_no(folder):
    model = CrossEncoder(str(save_model("llama", folder)))
    model[1].true_token_id, model[1].false_token_id = 7, 9
    return model


def splade(folder):
    return SparseEncoder(str(save_model("bert", folder, task="fill-mask")))


def autoencoder(folder):
    return SparseEncoder(str(save_model("bert", folder, task=FEATURES)))


def prompted(folder):
    encoder = modules.Transformer(str(save_model("bert", folder, task=FEATURES)), max_seq_length=16)
    stack = [encoder, modules.Pooling(64, include_prompt=False)]
    settings = {"prompts": {"query": "Find: "}, "default_prompt_name": "query", "truncate_dim": 20}
    return SentenceTransformer(modules=stack, **settings)


def dense_on_tokens(folder):
    encoder = modules.Transformer(str(save_model("bert", folder, task=FEATURES)))
    dense = modules.Dense(64, 24, module_input_name="token_embeddings")
    return SentenceTransformer(modules=[encoder, dense, modules.Pooling(24)])


def adapted(folder):
    model = prompted(folder)
    model.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", init_lora_weights=False))
    return model


def answer(model):
    if isinstance(model, CrossEncoder):
        return model.predict([("When?", text) for text in TEXTS])
    return torch.as_tensor(model.encode(TEXTS)).to_dense().numpy()


def saved(make, tmp_path):
    torch.manual_seed(0)
    model = make(tmp_path / "encoder")
    model.save(str(tmp_path / "source"), create_model_card=False)
    return tmp_path / "source", model


@pytest.mark.parametrize(
    "make",
    [
        *(raw_scores, splade, adapted),
        *(
            pytest.param(make, marks=pytest.mark.wide)
            for make in (yes_or_no, autoencoder, prompted, dense_on_tokens)
        ),
    ],
)
def test_the_library_gives_the_same_from_the_artifact(tmp_path, make):
    source, model = saved(make, tmp_path)
    output, report = optimized(source, tmp_path)
    loaded = type(model)(str(output), backend="onnx", model_kwargs={"export": False})
    np.testing.assert_allclose(answer(loaded), answer(model), atol=1e-4)
    assert any(case.name.startswith(f"{type(model).__name__}.") for case in report.parity.cases)
    assert report.dropped_passes == []


@pytest.mark.wide
def test_an_embedder_of_images_is_compared_on_images(tmp_path):
    def of_images(folder):
        encoder = modules.Transformer(str(save_model("vit", folder, task=FEATURES)))
        return SentenceTransformer(modules=[encoder, modules.Pooling(64)])

    _, report = optimized(saved(of_images, tmp_path)[0], tmp_path)
    assert "two images" in [case.output for case in report.parity.cases]


@pytest.mark.wide
def test_an_embedder_that_the_librarys_backend_cannot_feed_is_delivered_with_a_note(tmp_path):
    def with_a_decoder(folder):
        encoder = modules.Transformer(str(save_model("bart", folder, task=FEATURES)))
        return SentenceTransformer(modules=[encoder, modules.Pooling(64)])

    _, report = optimized(saved(with_a_decoder, tmp_path)[0], tmp_path)
    assert any("cannot feed this model's decoder" in note for note in report.notes)


def test_a_setting_that_misses_the_artifact_fails_the_job(tmp_path, monkeypatch):
    export = producer.export

    def forgetful(checkpoint, source, bundle):
        findings = export(checkpoint, source, bundle)
        edit_json(bundle.files / "config_sentence_transformers.json", drop=["activation_fn"])
        return findings

    monkeypatch.setattr(producer, "export", forgetful)
    with pytest.raises(CheckFailed, match=r"CrossEncoder\.predict"):
        optimized(saved(raw_scores, tmp_path)[0], tmp_path, passes={"only": []}, exporter="optimum")


def test_the_prompts_above_an_encoder_in_its_own_folder_are_kept(tmp_path):
    source, _ = saved(prompted, tmp_path)
    shutil.copytree(tmp_path / "encoder", source / "0_Transformer")
    listed = json.loads((source / "modules.json").read_text())
    listed[0]["path"] = "0_Transformer"
    (source / "modules.json").write_text(json.dumps(listed))
    staged = resolved(source, tmp_path).folder / "config_sentence_transformers.json"
    assert json.loads(staged.read_text())["prompts"]["query"] == "Find: "


@pytest.mark.parametrize(("task", "kept"), [(FEATURES, True), ("token-classification", False)])
def test_modules_are_left_out_only_for_another_task(tmp_path, task, kept):
    source, _ = saved(splade, tmp_path)
    edit_json(source / "config.json", drop=["architectures"])
    checkpoint = resolved(source, tmp_path, task=task)
    assert (checkpoint.folder / "1_SpladePooling/config.json").exists() == kept
    assert any("not kept" in note for note in checkpoint.notes) != kept
