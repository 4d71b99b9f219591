"""Models with trained weights, from the Hub, through a real service."""

import io
import os
import zipfile

import numpy as np
import onnxruntime
import pytest
import tokenizers

from tests.service.processes import serving

pytestmark = pytest.mark.wide

# Read at import: the tests' own Hub takes this variable's place later.
HUB = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("service"), HF_ENDPOINT=HUB) as service:
        yield service


def delivered(service, model_id, blocks, **fields):
    job = list(service.events(service.submit(model_id, **fields)))[-1]["job"]
    assert (job["status"], job["error"]) == ("succeeded", None)
    report = service.http.get(job["links"]["report"]).json()
    fused = [block["fused"] for graph in report["graphs"] for block in graph["attention"]]
    assert (fused, report["dropped_passes"]) == ([True] * blocks, [])
    assert report["parity"]["passed"]
    return job, report


@pytest.mark.parametrize(
    ("model_id", "blocks"), [("distilbert/distilgpt2", 6), ("google-t5/t5-small", 30)]
)
def test_every_block_is_fused_and_agrees_with_pytorch(service, model_id, blocks):
    _, report = delivered(service, model_id, blocks, benchmark=False)
    assert "generate, 3 beams" in {case["name"] for case in report["parity"]["cases"]}


def test_minilm_in_int8_still_knows_which_sentences_are_alike(service, tmp_path):
    workloads = [{"name": "pair", "lengths": [16, 5]}]
    job, report = delivered(service, MINILM, 6, precision="int8", workloads=workloads)
    assert (report["precision"], report["accuracy"]["passed"]) == ("int8", True)
    assert report["requires"]["min_onnxruntime"] == "1.24"

    archive = zipfile.ZipFile(io.BytesIO(service.http.get(job["links"]["artifact"]).content))
    tokenizer = tokenizers.Tokenizer.from_buffer(archive.read("tokenizer.json"))
    tokenizer.enable_padding()
    texts = ["A man is eating food.", "Someone is having a meal.", "The stock market fell today."]
    rows = tokenizer.encode_batch(texts)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feed = {name: np.array([getattr(row, own) for row in rows]) for name, own in fields.items()}
    session = onnxruntime.InferenceSession(archive.extract("model.onnx", tmp_path))
    ((first, alike, other),) = session.run(["sentence_embedding"], feed)
    assert first @ alike > 0.4 > 0.2 > first @ other
