"""Whole jobs on tiny models, and their artifacts in onnxruntime-genai itself."""

import json
from pathlib import Path

import onnx_ir as ir
import pytest
import torch
import transformers

from onnxkiln_workers.contract.report import CheckFailed
from onnxkiln_workers.passes.engine import shared_cache
from onnxkiln_workers.passes.quantize.rescoring import MIN_VOCABULARY
from onnxkiln_workers.pipeline.benchmark import measure
from onnxkiln_workers.pipeline.consumers.genai import engine
from onnxkiln_workers.pipeline.runtime import libraries
from onnxkiln_workers.targets import CPU
from tests.checkpoints import edit_json, optimized
from tests.zoo import build_preprocessor, save_model
from tests.zoo.models import draw_weights

pytestmark = pytest.mark.wide

TEXTS = ["The kiln was lit before dawn, and by noon", "Clay", "Would the glaze run?"]
COUNT = 12  # past the zoo's windows of 8
TEMPLATE = (
    "{% for m in messages %}<s>{{ m['role'] }}: {{ m['content'] }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
INT4 = {
    "precision": "int4",
    "samples": [f"{text} {number}" for number in range(8) for text in TEXTS],
    "accuracy": {"top_token_agreement": 0.0, "kl_divergence": 100.0, "text_agreement": 0.0},
}


def job(source, tmp_path, **request):
    folder, report = optimized(source, tmp_path, target="genai", **request)
    return folder, report, json.loads((folder / "genai_config.json").read_text())


def in_the_engine(report):
    return [case for case in report.parity.cases if case.name.endswith(f", in {engine.RUNTIME}")]


def assert_generates_as_pytorch(source, folder, tmp_path):
    """A padded batch against each row alone, and turns on one cache against the whole text."""
    variables = libraries.variables_with(*engine.fetch_engine(CPU, tmp_path).libraries)
    order, answer = json.dumps({"texts": TEXTS, "count": COUNT}), tmp_path / "tokens.json"
    script = Path(__file__).with_name("user.py")
    libraries.run_python(script, folder, order, answer, environment=variables)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    prompts = transformers.AutoTokenizer.from_pretrained(source)(TEXTS)["input_ids"]

    def greedy(ids):
        lengths = {"min_new_tokens": COUNT, "max_new_tokens": COUNT}
        mask = torch.ones(1, len(ids), dtype=torch.long)
        tokens = model.generate(
            torch.tensor([ids]), attention_mask=mask, do_sample=False, **lengths
        )
        return tokens[0, len(ids) :].tolist()

    history, turns = [], []
    for prompt in prompts:
        turns.append(greedy(history + prompt))
        history += prompt + turns[-1]
    assert json.loads(answer.read_text()) == {"batch": list(map(greedy, prompts)), "turns": turns}


def save_with_sinks(folder):
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 8}
    tokens = {"vocab_size": 320, "max_position_embeddings": 128, "eos_token_id": 2}
    experts = {"num_local_experts": 2, "num_experts_per_tok": 1}
    config = transformers.GptOssConfig(**shape, **heads, **tokens, **experts, rope_scaling=None)
    with torch.no_grad():
        draw_weights(model := transformers.AutoModelForCausalLM.from_config(config), 1.3)
    model.save_pretrained(folder)
    build_preprocessor("llama").save_pretrained(folder)
    return folder


def test_a_chat_model_gets_its_settings_its_template_and_the_builders_graph(tmp_path, monkeypatch):
    source = save_model("llama", tmp_path / "source")
    settings = {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "repetition_penalty": 1.3}
    edit_json(source / "generation_config.json", eos_token_id=[2, 1], min_p=0.1, **settings)
    edit_json(
        source / "tokenizer_config.json", chat_template=TEMPLATE, tokenizer_class="BloomTokenizer"
    )
    monkeypatch.setattr(measure, "MAX_SECONDS", 0.05)
    folder, report, config = job(source, tmp_path, benchmark=True)

    timed = report.benchmark.generation
    assert (timed.loader, timed.new_tokens) == ("onnxruntime-genai", 32)
    for side in (timed.baseline, timed.optimized):
        assert side.runs >= 3 and 0 < side.first_token_ms.value < side.total_ms.value
    assert config["search"].items() >= (settings | {"past_present_share_buffer": True}).items()
    assert (config["model"]["type"], config["model"]["eos_token_id"]) == ("llama", [2, 1])
    assert report.target.costs[-1].endswith("generation config's min_p.")
    assert [(each.runtime, each.passed) for each in report.target.checks] == [
        (engine.RUNTIME, True)
    ]
    assert {case.output for case in in_the_engine(report)} == {
        *("logits", "tokens", "token ids", "the run")
    }
    assert "og.Tokenizer" in report.usage and "apply_chat_template" in report.usage
    assert report.requires.min_onnxruntime == "1.31"
    assert not (folder / "onnx_generation.py").exists()
    operators = report.graphs[0].operators_after
    assert (operators["GroupQueryAttention"], operators["MatMul"]) == (2, 11)
    assert not {"Attention", "RotaryEmbedding", "Where", "Cos"} & operators.keys()
    assert_generates_as_pytorch(source, folder, tmp_path)


@pytest.mark.parametrize(
    ("name", "request_", "kind", "masks"),
    [
        ("gpt2", {"logits": "last"}, "decoder", ["causal"] * 2),
        ("gemma2", {}, "gemma2", ["causal, in a window of 8", "causal"]),
        ("qwen3", {"exporter": "traced"}, "qwen3", ["causal"] * 2),
        ("sinks", {}, "decoder", ["causal, in a window of 8, with sinks", "causal, with sinks"]),
    ],
)
def test_a_family_shares_its_buffer(name, request_, kind, masks, tmp_path):
    source = tmp_path / "source"
    save_with_sinks(source) if name == "sinks" else save_model(name, source)
    if name == "gemma2":  # for its soft cap
        edit_json(source / "config.json", attn_implementation="eager")
    folder, report, config = job(source, tmp_path, **request_)
    assert (config["model"]["type"], config["search"]["past_present_share_buffer"]) == (kind, True)
    assert [block.mask for block in report.graphs[0].attention] == masks
    assert_generates_as_pytorch(source, folder, tmp_path)


def test_alibi_keeps_a_growing_cache_and_an_unlike_tokenizer_is_not_used(tmp_path):
    source = save_model("mpt", tmp_path / "source")
    edit_json(source / "tokenizer_config.json", chat_template="{{ strftime_now('%Y') | center }}")
    folder, report, config = job(source, tmp_path)
    assert config["search"]["past_present_share_buffer"] is False
    _, cache, tokenizer = report.target.costs
    assert "copied at every step" in cache and "engine's own tokenizer" in tokenizer
    assert "AutoTokenizer" in report.usage and "transformers" in report.target.install
    assert_generates_as_pytorch(source, folder, tmp_path)


def test_quantized_projections_are_packed_and_the_head_scores_one_token(tmp_path):
    source = save_model("qwen2", tmp_path / "source", vocab_size=MIN_VOCABULARY)
    folder, report, _ = job(source, tmp_path, **INT4)
    operators = report.graphs[0].operators_after
    assert {each.precision for each in report.layers} == {"int4"}
    assert (operators["MatMulNBits"], operators["GroupQueryAttention"]) == (2 * 4 + 1, 2)
    assert max(case.bound for case in in_the_engine(report)) == 1e-4
    last = ir.load(folder / "model.onnx").graph.outputs[0].producer()
    assert (last.op_type, operators["TopK"]) == ("ScatterElements", 1)  # No token is picked later.


@pytest.mark.parametrize(("request_", "has_engine"), [(INT4, True), ({}, False)])
def test_a_window_one_key_too_long_fails_the_job(request_, has_engine, tmp_path, monkeypatch):
    def offline(*_):
        raise libraries.NotInstalled("no index")

    right = shared_cache.window_of
    monkeypatch.setattr(shared_cache, "window_of", lambda *given: right(*given) + 1)
    if not has_engine:
        monkeypatch.setattr(engine, "installed", offline)
    with pytest.raises(CheckFailed) as caught:
        job(save_model("mistral", tmp_path / "source"), tmp_path, exporter="optimum", **request_)

    report = caught.value.report
    assert [each.done for each in report.target.checks] == ([True] if has_engine else [False, True])
    ours = [case for case in report.parity.cases if "onnxruntime-genai" in case.name]
    assert [case.name.split(",")[0] for case in ours if case.passed] == ["one token"]
    assert not (tmp_path / "artifact").exists()
