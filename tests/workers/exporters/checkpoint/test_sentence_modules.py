import json

import numpy as np
import onnxruntime
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import T5EncoderModel

from onnxkiln_workers.contract.errors import ErrorCode
from onnxkiln_workers.exporters.checkpoint.sentence_head import POOLINGS, SentenceHead
from tests.checkpoints import edit_json, optimized, refusal, resolved
from tests.zoo import ZOO, build_preprocessor, save_model

TEXTS = ["The kiln was lit at dawn, and burned until dusk.", "Clay."]


def save_embedder(tmp_path, encoder=None, pooling="mean", **saving):
    torch.manual_seed(0)
    encoder = encoder or save_model("bert", tmp_path / "encoder")
    stack = [
        modules.Transformer(str(encoder)),
        modules.Pooling(64, pooling),
        modules.Dense(64, 24),
        modules.LayerNorm(24),
        modules.Normalize(),
    ]
    model = SentenceTransformer(modules=stack, device="cpu")
    model.save(str(tmp_path / "embedder"), create_model_card=False, **saving)
    return tmp_path / "embedder", model


def embed(folder, model):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    assert [o.name for o in session.get_outputs()] == ["last_hidden_state", "sentence_embedding"]
    inputs = model.tokenizer(TEXTS, padding=True, return_tensors="np")
    return session.run(None, {i.name: inputs[i.name] for i in session.get_inputs()})[1]


def test_the_graph_and_the_onnx_backend_both_give_the_embedding_of_encode(tmp_path):
    folder, model = save_embedder(tmp_path, safe_serialization=False)
    output, report = optimized(folder, tmp_path)

    assert report.dropped_passes == []
    np.testing.assert_allclose(embed(output, model), model.encode(TEXTS), atol=1e-5)
    loaded = SentenceTransformer(str(output), backend="onnx", model_kwargs={"export": False})
    np.testing.assert_allclose(loaded.encode(TEXTS), model.encode(TEXTS), atol=1e-5)
    for module in json.loads((output / "modules.json").read_text()):
        assert (output / module["path"] / "config.json").exists()
    assert not list(output.rglob("*.bin"))


def test_a_t5_embedder_is_exported_without_a_decoder(tmp_path):
    T5EncoderModel(ZOO["t5"].config()).save_pretrained(tmp_path / "t5")
    build_preprocessor("t5").save_pretrained(tmp_path / "t5")
    folder, model = save_embedder(tmp_path, tmp_path / "t5", "lasttoken")
    output, _ = optimized(folder, tmp_path)
    np.testing.assert_allclose(embed(output, model), model.encode(TEXTS), atol=1e-5)


def test_every_pooling_is_that_of_sentence_transformers_on_either_padding():
    hidden = torch.randn(3, 5, 8, generator=torch.Generator().manual_seed(0))
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 1, 1, 1]])
    theirs = modules.Pooling(8, tuple(POOLINGS))(
        {"token_embeddings": hidden, "attention_mask": mask}
    )
    torch.testing.assert_close(
        SentenceHead(POOLINGS, [])(hidden, mask), theirs["sentence_embedding"]
    )


def test_the_early_layout_with_flags_and_an_encoder_folder_is_read(tmp_path):
    save_model("bert", tmp_path / "old/0_Transformer")
    (tmp_path / "old/1_Pooling").mkdir()
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    (tmp_path / "old/1_Pooling/config.json").write_text(json.dumps(flags))
    listed = [
        {"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(["Transformer", "Pooling"])
    ]
    (tmp_path / "old/modules.json").write_text(json.dumps(listed))
    source = resolved(tmp_path / "old", tmp_path).load()
    assert source.sentence_head.poolings == ("cls", "mean")
    assert source.tokenizer is not None


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"type": "own.Projection"}, ErrorCode.NEEDS_REMOTE_CODE),
        ({"type": "sentence_transformers.models.LSTM"}, ErrorCode.UNSUPPORTED_ARCHITECTURE),
        ({"path": "../encoder"}, ErrorCode.INVALID_MODEL_FILE),
        ({"path": "absent"}, ErrorCode.INVALID_MODEL_FILE),
    ],
)
def test_a_module_that_cannot_be_exported_is_refused(tmp_path, change, code):
    folder, _ = save_embedder(tmp_path)
    listed = json.loads((folder / "modules.json").read_text())
    listed[2] |= change
    (folder / "modules.json").write_text(json.dumps(listed))
    assert refusal(folder, tmp_path).code == code


def test_an_activation_outside_pytorch_is_not_imported(tmp_path):
    folder, _ = save_embedder(tmp_path)
    edit_json(folder / "2_Dense/config.json", activation_function="own.Activation")
    assert refusal(folder, tmp_path).code == ErrorCode.NEEDS_REMOTE_CODE
