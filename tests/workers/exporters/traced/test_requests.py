"""What a request can ask of the trace, judged against the source under transformers 4."""

import json
import runpy
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.exporters.checkpoint.transformers5 import environment
from onnxkiln_workers.exporters.optimum import producer
from tests.checkpoints import edit_json, optimized
from tests.zoo.models import save_model

pytestmark = pytest.mark.wide

FEATURES = "feature-extraction"
TEXTS = ["the kiln was lit at dawn", "clay"]


def outputs_of(folder, feed):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    values = session.run(None, {item.name: feed[item.name] for item in session.get_inputs()})
    return dict(zip([item.name for item in session.get_outputs()], values, strict=True))


def test_further_outputs_are_the_sources_and_leave_their_blocks_unfused(tmp_path):
    source = save_model("bert", tmp_path / "bert", task=FEATURES)
    artifact, report = optimized(source, tmp_path, outputs=["hidden_states", "attentions"])

    inputs = transformers.AutoTokenizer.from_pretrained(source)(TEXTS[:1], return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(source, attn_implementation="eager")
    with torch.no_grad():
        wanted = model(**inputs, output_hidden_states=True, output_attentions=True)
    found = outputs_of(artifact, {name: value.numpy() for name, value in inputs.items()})
    for kind in ("hidden_states", "attentions"):
        for layer, value in enumerate(wanted[kind]):
            np.testing.assert_allclose(found[f"{kind}.{layer}"], value, atol=1e-4)
    assert [block.fused for block in report.graphs[0].attention] == [False, False]
    assert (report.source.exporter, report.versions["transformers"][0]) == ("traced", "5")


def test_a_sentence_model_keeps_its_modules(tmp_path):
    encoder = modules.Transformer(str(save_model("bert", tmp_path / "bert", task=FEATURES)))
    stack = [encoder, modules.Pooling(64), modules.Dense(64, 8), modules.Normalize()]
    (model := SentenceTransformer(modules=stack)).save(str(tmp_path / "model"))
    artifact, report = optimized(tmp_path / "model", tmp_path, exporter="traced")

    feed = model.tokenizer(TEXTS, padding=True, return_tensors="np")
    found = outputs_of(artifact, feed)["sentence_embedding"]
    np.testing.assert_allclose(found, model.encode(TEXTS), atol=1e-5)
    assert "SentenceTransformer.encode" in {case.name for case in report.parity.cases}


def test_the_trace_takes_over_where_optimum_fails(tmp_path, monkeypatch):
    def broken(*_):
        raise KilnError(ErrorCode.EXPORT_FAILED, "Optimum tripped.")

    monkeypatch.setattr(producer, "export", broken)
    source = save_model("llama", tmp_path / "llama")
    with pytest.raises(KilnError, match="tripped"):
        optimized(source, tmp_path, exporter="optimum")
    artifact, report = optimized(source, tmp_path)

    assert json.loads((artifact / "report.json").read_text())["source"]["exporter"] == "traced"
    assert any("Optimum tripped." in note for note in report.notes)
    assert min(report.stage_seconds.values()) >= 0
    ids, mask = np.array([[0, 0, 7, 9], [5, 6, 7, 8]]), np.array([[0, 0, 1, 1], [1, 1, 1, 1]])
    settings = {"max_new_tokens": 6, "min_new_tokens": 6, "pad_token_id": 0}
    wanted = transformers.AutoModelForCausalLM.from_pretrained(source).generate(
        torch.tensor(ids), attention_mask=torch.tensor(mask), **settings
    )
    loaded = runpy.run_path(str(artifact / "onnx_generation.py"))["load"](artifact)
    assert (loaded.generate(input_ids=ids, attention_mask=mask, **settings) == wanted.numpy()).all()


def test_a_decoder_gives_its_hidden_states_and_a_tower_cannot(tmp_path):
    source = save_model("llama", tmp_path / "llama")
    _, report = optimized(source, tmp_path, outputs=["hidden_states"])
    assert "hidden_states.2" in {case.output for case in report.parity.cases}

    command = [sys.executable, "-m", "benchmarks.coverage.tiny", tmp_path, f"siglip:{FEATURES}"]
    subprocess.run(command, env=environment.variables(), check=True)
    with pytest.raises(KilnError, match="gives no hidden_states"):
        optimized(tmp_path / f"siglip-{FEATURES}", tmp_path / "towers", outputs=["hidden_states"])


RENAMED = """
from transformers import BertModel as Native


class BertModel(Native):
    def __init__(self, config):
        super().__init__(config)
        self.pooler, self.stack = None, self._modules.pop("encoder")
        self.post_init()

    @property
    def encoder(self):
        return self.stack
"""


def test_a_class_with_a_native_name_is_the_repositorys_own_where_the_weights_say_so(tmp_path):
    source = save_model("bert", tmp_path / "bert", task=FEATURES)
    feed = transformers.AutoTokenizer.from_pretrained(source)(TEXTS[:1], return_tensors="pt")
    with torch.no_grad():
        wanted = transformers.AutoModel.from_pretrained(source)(**feed).last_hidden_state
    weights = load_file(path := source / "model.safetensors").items()
    save_file({k.replace("encoder.", "stack."): v for k, v in weights if "pooler" not in k}, path)
    (source / "own.py").write_text(RENAMED)
    edit_json(source / "config.json", auto_map={"AutoModel": "own.BertModel"})
    own = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.Own", None]}}

    with pytest.raises(KilnError, match=r"do not fit.*--trust-remote-code"):
        optimized(source, tmp_path)
    edit_json(source / "tokenizer_config.json", **own)
    artifact, report = optimized(source, tmp_path, trust_remote_code=True)

    found = outputs_of(artifact, {name: value.numpy() for name, value in feed.items()})
    np.testing.assert_allclose(found["last_hidden_state"], wanted, atol=1e-4)
    assert any(note.startswith("OwnTokenizer is the repository's own") for note in report.notes)
