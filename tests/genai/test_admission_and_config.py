"""What the target refuses, and the config that it writes. None of this needs the engine."""

import json

import pytest

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.report import Source
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.exporters.bundle.generation import PROMPTING, Prompting
from onnxkiln_workers.exporters.bundle.manifest import Graph, Input, Manifest
from onnxkiln_workers.passes.engine.rewrite import Form
from onnxkiln_workers.pipeline.consumers import genai
from onnxkiln_workers.pipeline.consumers.genai.config import configure
from onnxkiln_workers.targets import target_for
from tests.checkpoints import refusal
from tests.zoo import ZOO

IDS, MASK = (Input(name, name, "int64", ("b", "s")) for name in ("ids", "mask"))


def cache(kind, dims=("b", 8, "p", 128), layer=0):
    names = f"past_key_values.{layer}.{kind}", f"present.{layer}.{kind}"
    return Input(names[0], "cache", "float32", dims, names[1])


def decoder(*inputs):
    return Graph("model.onnx", "decoder", (IDS, *inputs), logits="logits")


KEY, VALUE = cache("key"), cache("value")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"task": "fill-mask"}, "the task is fill-mask"),
        ({"provider": "cuda"}, "CPU alone"),
        ({"precision": "fp16"}, "computes fp16 in fp32"),
        ({"outputs": ["attentions"]}, "Leave out attentions"),
        ({"min_onnxruntime": "1.30"}, "needs onnxruntime 1.31"),
    ],
)
def test_fields_that_cannot_work_are_refused(fields, cause):
    with pytest.raises(KilnError, match=cause):
        target_for(OptimizeRequest(model_id="a/b", target="genai", **fields))


def test_an_encoder_decoder_is_refused_before_its_weights_are_read(tmp_path):
    config = ZOO["t5"].config(architectures=["T5ForConditionalGeneration"])
    config.save_pretrained(tmp_path / "t5")
    (tmp_path / "t5" / "model.safetensors").touch()
    assert "decoder-only" in refusal(tmp_path / "t5", tmp_path, target="genai").message


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ((MASK, KEY, VALUE, Input("past_conv.1", "state", "float32", ("b", 4))), "recurrent"),
        ((MASK, KEY, VALUE, Input("use_cache_branch", "flag", "bool", (1,))), "no one graph"),
        ((MASK, KEY, VALUE, Input("types", "token types", "int64", ("b", "s"))), "input types"),
        ((MASK,), "and a cache"),
        ((KEY, VALUE), "an attention mask"),
        ((MASK, cache("key", ("b", "p", 128)), VALUE), "exporter traced"),
        ((MASK, KEY, cache("value", ("b", 8, "p", 64))), "differ in size"),
    ],
)
def test_a_graph_that_the_engine_cannot_drive_is_refused(inputs, cause, tmp_path):
    task = "text-generation"
    source = Source(model_id="a/b", commit=None, task=task, model_type="any", exporter="optimum")
    bundle = Bundle(tmp_path)
    bundle.write("manifest", Manifest("optimum", source, (decoder(*inputs),), (), {}, ""), Manifest)
    bundle.write(PROMPTING, Prompting(64, [1]), Prompting)
    with pytest.raises(KilnError, match=cause) as caught:
        genai.admit(bundle)
    assert caught.value.code == ErrorCode.INVALID_VALUE


@pytest.mark.parametrize(
    ("given", "context", "written", "cost"),
    [
        ({"eos_token_id": [7, 999, 9]}, 64, {"eos_token_id": [7, 9], "pad_token_id": 7}, None),
        ({"eos_token_id": None}, 64, {"eos_token_id": [5]}, "so 5 ends"),
        ({"top_k": 500, "max_length": 99}, 64, {"top_k": 100, "max_length": 64}, None),
        ({"max_length": 20, "max_new_tokens": 30}, 64, {"max_length": 64}, "max_new_tokens"),
        ({"do_sample": True, "num_beams": 3}, 64, {"num_beams": 1}, "num_beams"),
        ({}, 131_072, {"context_length": 131_072, "max_length": 8192}, "max_length is 8,192"),
    ],
)
def test_the_config_holds_what_the_engine_takes(given, context, written, cost, tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": 2} | given))
    graph = decoder(MASK, *(cache(kind, layer=n) for n in range(16) for kind in ("key", "value")))
    prompting = Prompting(context, [1], end_token=5)
    config = configure(tmp_path, graph, Form(None), prompting, "any", 100)
    assert (config.model | config.content["search"]).items() >= written.items()
    assert [cost in each for each in config.costs] == ([True] if cost else [])
