"""The main job on a tiny checkpoint laid out like facebook/bart-base, under any transformers."""

import onnx_ir as ir
import pytest
import torch
from optimum.onnxruntime import ORTModelForSeq2SeqLM
from optimum.utils import is_transformers_version
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from onnxkiln_workers.exporters.optimum.snippet import MASK_REPAIR
from tests.checkpoints import optimized
from tests.zoo import ZOO, save_model

pytestmark = pytest.mark.wide

TEXTS = ["The kiln was lit at dawn, and burned until the glaze ran.", "Clay.", "It cooled slowly."]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("bart")
    # Saved without a head, which is tied to the embedding.
    source = save_model("bart", root / "source", task="feature-extraction")
    return source, *optimized(source, root, task="text2text-generation")


def load(loader, folder):
    """transformers 4.49 drops the encoder's mask in `generate`; repair it as the card does."""
    model = loader.from_pretrained(folder)
    if is_transformers_version("<", "4.50"):
        exec("\n".join(MASK_REPAIR), {"model": model})
    return model


def test_every_block_is_fused_and_no_softmax_remains(job):
    _, output, report = job
    assert report.dropped_passes == []
    fused = [block.fused for graph in report.graphs for block in graph.attention]
    assert fused == [True] * ZOO["bart"].blocks
    graphs = sorted(output.glob("*.onnx"))
    assert [path.name for path in graphs] == ["decoder_model_merged.onnx", "encoder_model.onnx"]
    for path in graphs:
        assert "Softmax" not in {node.op_type for node in ir.load(path).graph.all_nodes()}


@pytest.mark.parametrize("beams", [1, 4])
@pytest.mark.parametrize("side", ["right", "left"])
def test_a_padded_batch_generates_pytorchs_tokens(job, side, beams):
    source, output, _ = job
    tokenizer = AutoTokenizer.from_pretrained(output, padding_side=side)
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    settings = {"num_beams": beams, "max_new_tokens": 12, "no_repeat_ngram_size": 2}

    expected = load(AutoModelForSeq2SeqLM, source).generate(**inputs, **settings)
    tokens = load(ORTModelForSeq2SeqLM, output).generate(**inputs, **settings)

    assert len(expected.unique(dim=0)) > 1, "the tokens must depend on the input"
    assert torch.equal(tokens, expected)
