import hashlib
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForSeq2SeqLM
from transformers import (
    Speech2TextConfig,
    Speech2TextFeatureExtractor,
    Speech2TextForConditionalGeneration,
)

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.progress import STAGES, StageFinished, StageStarted
from onnxkiln_workers.contract.report import CheckFailed, Report
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.optimum import producer
from onnxkiln_workers.passes.options import Outcome
from onnxkiln_workers.passes.run import PASSES
from onnxkiln_workers.pipeline import run
from onnxkiln_workers.pipeline.runtime import graph_files
from tests.checkpoints import edit_json, optimized
from tests.mock_hub import Repo, serve_hub
from tests.zoo import ZOO, build_model, save_model
from tests.zoo.table import TOKENS, TWO_STACKS


@pytest.fixture
def bert(tmp_path):
    return save_model("bert", tmp_path / "bert")


def test_a_job_runs_every_stage_and_seals_a_portable_folder(bert, tmp_path):
    (bert / "LICENSE").write_text("Free to use.")
    edit_json(bert / "tokenizer_config.json", name_or_path=str(bert), vocab_file=f"{bert}/vocab")
    output, scratch, events = tmp_path / "deep/out", tmp_path / "scratch", []
    request = OptimizeRequest(model_id=str(bert), workloads=[{"name": "pair", "lengths": [9, 4]}])

    report = run.run_pipeline(request, output, scratch, events.append)

    marks = [(type(e), e.stage) for e in events if isinstance(e, StageStarted | StageFinished)]
    assert marks == [(kind, stage) for stage in STAGES for kind in (StageStarted, StageFinished)]
    assert Report.model_validate_json((output / "report.json").read_text()) == report
    assert tuple(report.stage_seconds) == STAGES
    assert [result.workload.name for result in report.benchmark.workloads] == ["pair"]
    assert {"torch", "transformers", "onnxruntime"} <= set(report.versions)

    files = {path.name: path.read_bytes() for path in output.iterdir()}
    assert {"model.onnx", "config.json", "tokenizer.json", "LICENSE", "README.md"} <= set(files)
    assert {entry.path: (entry.size_bytes, entry.sha256) for entry in report.files} == {
        name: (len(data), hashlib.sha256(data).hexdigest())
        for name, data in files.items()
        if name != "report.json"
    }
    assert report.usage.strip() in files["README.md"].decode()
    for name, data in files.items():
        assert str(tmp_path).encode() not in data and b"site-packages" not in data, name
    assert list(scratch.iterdir()) == []
    assert list(output.parent.iterdir()) == [output]


def softmaxes(model):
    """Each only once, though the passes are repeated."""
    done, model.graph.meta["spoiled"] = model.graph.meta.get("spoiled"), True
    return [] if done else [node for node in model.graph.all_nodes() if node.op_type == "Softmax"]


def multiply_scores(factor):
    def rewrite(model, options):
        for index, softmax in enumerate(softmaxes(model)):
            value = ir.node("Constant", [], {"value": ir.tensor(np.float32(factor))})
            product = ir.node("Mul", [softmax.inputs[0], value.outputs[0]])
            value.outputs[0].name, product.outputs[0].name = f"factor{index}", f"product{index}"
            softmax.prepend([value, product])
            softmax.replace_input_with(0, product.outputs[0])
        return Outcome()

    return rewrite


def drop_the_mask(model, options):
    for softmax in softmaxes(model):
        softmax.replace_input_with(0, softmax.inputs[0].producer().inputs[0])
    return Outcome()


def give_up(model, options):
    raise RuntimeError("no such operator")


@pytest.mark.parametrize(
    ("wrong", "reason"),
    [
        (multiply_scores(1.02), "last_hidden_state"),
        (drop_the_mask, "padd"),
        (multiply_scores(np.nan), "NaN"),
        (give_up, "no such operator"),
    ],
    ids=["scale", "mask", "nan", "raises"],
)
def test_a_wrong_pass_is_found_and_left_out(bert, tmp_path, monkeypatch, wrong, reason):
    monkeypatch.setitem(PASSES, "attention-fusion", wrong)
    output, report = optimized(bert, tmp_path)

    (dropped,) = report.dropped_passes
    assert dropped.name == "attention-fusion" and reason in dropped.reason
    assert report.parity.passed
    (graph,) = report.graphs
    assert {p.name for p in graph.passes} == set(PASSES) - {"attention-fusion"}
    assert [(b.fused, dropped.reason in b.reason) for b in graph.attention] == [(False, True)] * 2
    assert b"product0" not in (output / "model.onnx").read_bytes()
    assert "attention-fusion was left out" in (output / "README.md").read_text()


def test_a_skipped_pass_does_not_run(bert, tmp_path, monkeypatch):
    monkeypatch.setitem(PASSES, "attention-fusion", give_up)
    _, report = optimized(bert, tmp_path, passes={"skip": ["attention-fusion"]})
    assert report.dropped_passes == []
    assert [block.fused for block in report.graphs[0].attention] == [False, False]


def test_an_export_that_disagrees_fails_with_a_report_and_no_output(bert, tmp_path, monkeypatch):
    export = producer.export_model

    def export_wrongly(*args, **kwargs):
        (path,) = export(*args, **kwargs)
        model = ir.load(path)
        multiply_scores(1.02)(model, None)
        ir.save(model, path)
        return [path]

    monkeypatch.setattr(producer, "export_model", export_wrongly)
    with pytest.raises(CheckFailed) as caught:
        optimized(bert, tmp_path, exporter="optimum")

    report = caught.value.report
    assert report.error.code == ErrorCode.PARITY_FAILED
    assert not report.parity.passed and report.files == []
    assert not (tmp_path / "artifact").exists()
    assert list((tmp_path / "scratch").iterdir()) == []


def test_a_workload_that_the_model_cannot_take_fails_before_the_export(bert, tmp_path, monkeypatch):
    monkeypatch.setattr(producer, "export_model", None)
    with pytest.raises(KilnError) as caught:
        optimized(bert, tmp_path, workloads=[{"name": "long", "lengths": [5000]}])
    assert caught.value.code == ErrorCode.INVALID_WORKLOAD


@pytest.mark.parametrize(
    ("name", "settings", "guessed_wrong"),
    [
        ("llama", {}, False),
        ("llama", {"head_dim": 32}, True),
        ("phi3", {}, True),
        ("flan-t5", {}, True),
    ],
)
def test_optimums_loader_generates_with_no_further_argument(
    name, settings, guessed_wrong, tmp_path
):
    output, report = optimized(save_model(name, tmp_path / name, **settings), tmp_path)
    loader = ORTModelForCausalLM if ZOO[name].family == "decoder" else ORTModelForSeq2SeqLM
    prompt = {
        "input_ids": torch.tensor([[9, 80, 31, 7]]),
        "attention_mask": torch.ones(1, 4).long(),
    }

    tokens = loader.from_pretrained(output).generate(**prompt, max_new_tokens=6)

    assert torch.equal(tokens, build_model(name, **settings).generate(**prompt, max_new_tokens=6))
    assert report.dropped_passes == []
    inputs = onnx.load(output / report.graphs[-1].file).graph.input
    cache = next(value for value in inputs if value.name.startswith("past_key_values"))
    assert cache.type.tensor_type.shape.dim[1].HasField("dim_param") == guessed_wrong


def test_weights_past_the_limit_go_where_optimum_finds_them(tmp_path, monkeypatch):
    monkeypatch.setattr(graph_files, "MAX_INLINE_BYTES", 10_000)
    monkeypatch.setenv("FORCE_ONNX_EXTERNAL_DATA", "1")  # Optimum's, for the traced graphs.
    output, report = optimized(save_model("bart", tmp_path / "bart"), tmp_path)
    moved = shutil.move(output, tmp_path / "elsewhere")

    assert report.dropped_passes == []
    assert {entry.path for entry in report.files if ".onnx" in entry.path} == {
        f"{graph}.onnx{data}"
        for graph in ("encoder_model", "decoder_model_merged")
        for data in ("", "_data")
    }
    ids = torch.tensor([[0, 80, 31, 2]])
    expected = build_model("bart").generate(ids, max_new_tokens=4)
    assert torch.equal(
        ORTModelForSeq2SeqLM.from_pretrained(moved).generate(ids, max_new_tokens=4), expected
    )


@pytest.mark.wide
@pytest.mark.parametrize(("name", "kind"), [("bart", "Seq2SeqLM"), ("llama", "CausalLM")])
def test_external_weights_are_also_found_in_a_hub_repository(name, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(graph_files, "MAX_INLINE_BYTES", 10_000)
    output, _ = optimized(save_model(name, tmp_path / name), tmp_path)
    script = (
        f"import torch; from optimum.onnxruntime import ORTModelFor{kind} as Model; "
        "model = Model.from_pretrained('acme/big'); "
        "print(model.generate(torch.tensor([[0, 80, 31]]), max_new_tokens=4).tolist())"
    )
    with serve_hub() as hub:
        hub.repos["acme/big"] = Repo(output)
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "no_proxy": "127.0.0.1"}
        done = subprocess.run(
            [sys.executable, "-c", script], env=os.environ | env, capture_output=True, text=True
        )
    expected = build_model(name).generate(torch.tensor([[0, 80, 31]]), max_new_tokens=4)
    assert done.stdout.strip() == str(expected.tolist()), done.stderr
    assert {path.name for path in output.glob("*.onnx_data")} <= hub.downloaded()


def test_generation_settings_in_an_old_config_reach_the_generation_config(tmp_path):
    folder = save_model("gpt2", tmp_path / "gpt2")
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", no_repeat_ngram_size=2, temperature=0.5)
    output, _ = optimized(folder, tmp_path)
    settings = json.loads((output / "generation_config.json").read_text())
    assert (settings["no_repeat_ngram_size"], settings["temperature"]) == (2, 0.5)


@pytest.mark.parametrize(
    ("name", "saving", "note"),
    [
        ("distilbert", {"preprocessor": False}, "no tokenizer"),
        ("dinov2", {"preprocessor": False}, "no processor"),
        ("bert", {"task": "multiple-choice"}, "generated inputs"),
        ("gpt2", {"task": "text-classification", "pad_token_id": None}, "pad token"),
    ],
)
def test_an_unusual_model_goes_through_and_the_report_says_how(name, saving, note, tmp_path):
    _, report = optimized(save_model(name, tmp_path / name, **saving), tmp_path)
    assert report.parity.passed and report.dropped_passes == []
    assert note in " ".join(report.notes)


def test_a_model_with_no_attention_succeeds_with_no_blocks(tmp_path):
    output, report = optimized(save_model("resnet", tmp_path / "resnet"), tmp_path)
    assert report.graphs[0].attention == []
    assert "0 of 0" in (output / "README.md").read_text()
    assert (output / "preprocessor_config.json").exists()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt2", {"n_positions": 20}),
        ("bert", {"max_position_embeddings": 12}),
        pytest.param("bart", {"max_position_embeddings": 20}, marks=pytest.mark.wide),
    ],
)
def test_a_model_with_few_positions_is_traced_and_shown_within_them(name, settings, tmp_path):
    _, report = optimized(save_model(name, tmp_path / name, **settings), tmp_path)
    assert report.dropped_passes == []
    assert "left out" not in " ".join(report.notes)


def test_a_tokenizer_that_outgrows_the_model_is_not_blamed_on_the_export(tmp_path):
    _, report = optimized(save_model("bert", tmp_path / "bert", vocab_size=100), tmp_path)
    assert "ids in the model's vocabulary" in " ".join(report.notes)


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "temperature": 0.0, "return_dict_in_generate": True},
        {"penalty_alpha": 0.6, "top_k": 4},
        {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1.0, "num_return_sequences": 2},
    ],
)
def test_generate_is_checked_whatever_search_the_model_asks_for(settings, tmp_path):
    folder = save_model("gpt2", tmp_path / "gpt2")
    edit_json(folder / "generation_config.json", drop=["_from_model_config"], **settings)
    _, report = optimized(folder, tmp_path, passes={"only": ["clean-up"]})
    assert {"generate, greedy", "generate, 3 beams"} <= {case.name for case in report.parity.cases}


def test_a_feature_map_declares_no_traced_size(tmp_path):
    output, _ = optimized(save_model("resnet", tmp_path / "m", task="feature-extraction"), tmp_path)
    declared = ir.load(output / "model.onnx").graph.outputs[0].shape
    assert [isinstance(size, int) for size in declared] == [False, True, False, False]


@pytest.mark.wide
def test_a_mask_longer_than_the_encoders_output_costs_no_pass(tmp_path):
    sizes = TOKENS | TWO_STACKS | {"encoder_layers": 1, "decoder_layers": 1}
    config = Speech2TextConfig(**sizes, conv_channels=16, max_target_positions=64, init_std=0.2)
    torch.manual_seed(0)
    Speech2TextForConditionalGeneration(config).save_pretrained(tmp_path / "speech")
    Speech2TextFeatureExtractor().save_pretrained(tmp_path / "speech")
    _, report = optimized(tmp_path / "speech", tmp_path)
    assert report.dropped_passes == []
    assert [block.fused for graph in report.graphs for block in graph.attention] == [True] * 5
