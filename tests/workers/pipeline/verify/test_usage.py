import json
import shutil
import subprocess
import sys
from copy import deepcopy

import onnxruntime as ort
import pytest
import torch
from transformers import T5EncoderModel, TrOCRConfig, TrOCRForCausalLM, VisionEncoderDecoderModel

from onnxkiln_workers.exporters.bundle.folder import SNIPPET_CASE, Bundle
from onnxkiln_workers.exporters.generation.check import add_loader
from onnxkiln_workers.exporters.optimum.export import export_model
from onnxkiln_workers.exporters.optimum.snippet import usage_snippet
from onnxkiln_workers.exporters.optimum.torch_model import TorchModel
from onnxkiln_workers.pipeline.runtime import sessions
from tests.bundles import Bundled
from tests.workers.pipeline.faults import edited, on_output, wrong_scale
from tests.zoo import ZOO, build_model, build_preprocessor
from tests.zoo.table import TOKENS


def generation(parity):
    cases = [case for case in parity.cases if case.output == "tokens"]
    names = ["generate, greedy", "generate, 3 beams", "onnx_generation.py, greedy"]
    assert [case.name for case in cases] == names
    return cases


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_other_tokens_fail_greedy_and_beam_search(plain_export, tmp_path):
    source, folder = plain_export("gpt2")
    parity = Bundled(source, folder).verify_usage(edited(folder, tmp_path, wrong_scale(-3.0)))
    assert not any(case.passed for case in generation(parity))


def test_a_near_tie_that_changes_tokens_passes_and_says_so(plain_export, tmp_path):
    source, _ = plain_export("gpt2")
    model = deepcopy(source.model)
    # Every token has a twin with the same score, and rounding favours the other twin.
    weights = model.lm_head.weight.detach().clone()
    weights[1::2] = weights[::2]
    model.lm_head.weight = torch.nn.Parameter(weights)
    model.config.tie_word_embeddings = False
    export_model(model, source.task, tmp_path / "plain")
    add_loader(tmp_path / "plain")
    nudge = [0.0, 5e-6] * (len(weights) // 2)
    fault = on_output("logits", lambda op, logits, _: op("Add", logits, nudge))
    folder = edited(tmp_path / "plain", tmp_path / "nudged", fault)

    greedy, beams, loader = generation(
        Bundled(TorchModel(model, source.task), tmp_path / "plain").verify_usage(folder)
    )
    assert greedy.passed
    assert beams.passed
    assert loader.passed
    assert "near-tie" in greedy.detail
    assert "near-tie" in loader.detail


def test_a_packaged_generation_config_that_differs_is_caught(plain_export, tmp_path):
    source, folder = plain_export("gpt2")
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    suppressed = {"suppress_tokens": list(range(10, 320))}
    edit_json(tmp_path / "generation_config.json", lambda config: config.update(suppressed))
    assert not any(
        case.passed for case in generation(Bundled(source, folder).verify_usage(tmp_path))
    )


def test_a_packaged_tokenizer_that_differs_is_caught(plain_export, tmp_path):
    source, folder = plain_export("bert")
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "tokenizer.json", lambda file: file["model"].update(merges=[]))
    assert "token ids" in Bundled(source, folder).verify_usage(tmp_path).failure


def test_a_folder_that_optimum_cannot_load_fails(plain_export, tmp_path):
    source, folder = plain_export("bert")
    shutil.copy(folder / "model.onnx", tmp_path)
    assert "snippet" in Bundled(source, folder).verify_usage(tmp_path).failure


def test_the_snippets_outputs_are_compared(plain_export, tmp_path):
    source, folder = plain_export("bert")
    parity = Bundled(source, folder).verify_usage(edited(folder, tmp_path, wrong_scale(1.1)))
    assert "last_hidden_state" in parity.failure


class MeanPooling(torch.nn.Module):
    def forward(self, hidden, mask):
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def test_a_sentence_embedding_is_checked_and_shown(plain_export, tmp_path):
    plain, plain_folder = plain_export("bert")
    source = TorchModel(plain.model, plain.task, plain.tokenizer, sentence_head=MeanPooling())
    export_model(plain.model, plain.task, tmp_path, sentence_head=source.sentence_head)
    plain.tokenizer.save_pretrained(tmp_path)
    verifier = Bundled(source, tmp_path)
    for parity in (verifier.verify(tmp_path), verifier.verify_usage(tmp_path)):
        assert parity.passed
        assert "sentence_embedding" in {case.output for case in parity.cases}
    assert "sentence_embedding" in usage_snippet(source)
    assert "sentence_embedding: the graph lacks" in verifier.verify(plain_folder).failure


def test_an_encoder_saved_without_its_decoder_needs_no_decoder_input(tmp_path):
    source = TorchModel(T5EncoderModel(ZOO["t5"].config()).eval(), "feature-extraction")
    export_model(source.model, source.task, tmp_path)
    assert Bundled(source, tmp_path).verify_usage(tmp_path).failure is None


def test_the_snippet_runs_in_a_folder_of_any_name(plain_export, tmp_path):
    source, folder = plain_export("bert")
    odd = shutil.copytree(folder, tmp_path / 'é "); 1 \\ (')
    assert Bundled(source, folder).verify_usage(odd).passed


@pytest.mark.wide
def test_the_snippet_runs_as_pasted_in_the_artifacts_folder(plain_export):
    source, folder = plain_export("distilbert")
    command = [sys.executable, "-c", usage_snippet(source)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    assert done.stdout.strip() in source.config.id2label.values()


def test_the_snippet_keeps_to_the_containers_cores(plain_export, monkeypatch):
    source, folder = plain_export("bart")
    run, threads = ort.InferenceSession.run, set()

    def spy(session, *args, **kwargs):
        threads.add(session.get_session_options().intra_op_num_threads)
        return run(session, *args, **kwargs)

    monkeypatch.setattr(sessions, "cpu_limit", lambda: 1)
    monkeypatch.setattr(ort.InferenceSession, "run", spy)
    assert Bundled(source, folder).verify_usage(folder).passed
    assert threads == {1}
    default = ort.InferenceSession(folder / "encoder_model.onnx").get_session_options()
    assert default.intra_op_num_threads == 0


@pytest.mark.parametrize("decoder", ["gpt2", pytest.param("trocr", marks=pytest.mark.wide)])
def test_a_captioning_model_generates_pytorchs_tokens(decoder, tmp_path):
    torch.manual_seed(0)  # Some random decoders say the same whatever their attention does.
    if decoder == "gpt2":
        writer = build_model("gpt2", add_cross_attention=True, is_decoder=True)
    else:
        sizes = {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 32}
        writer = TrOCRForCausalLM(TrOCRConfig(**TOKENS, **sizes, d_model=64, init_std=0.3))
    model = VisionEncoderDecoderModel(
        encoder=build_model("vit", task="feature-extraction"), decoder=writer
    ).eval()
    model.generation_config.decoder_start_token_id = 0
    source = TorchModel(model, "image-to-text", *map(build_preprocessor, ("gpt2", "vit")))
    plain = tmp_path / "plain"
    export_model(model, source.task, plain)
    add_loader(plain)
    for preprocessor in (source.tokenizer, source.processor):
        preprocessor.save_pretrained(plain)

    verifier = Bundled(source, plain)
    assert all(case.passed for case in generation(verifier.verify_usage(plain)))
    fault = wrong_scale(-3.0, "else_branch")
    wrong = edited(plain, tmp_path / "wrong", fault, "decoder_model_merged.onnx")
    assert not verifier.verify_usage(wrong).passed


@pytest.mark.parametrize(
    "name", ["wav2vec2", *(pytest.param(n, marks=pytest.mark.wide) for n in ("hubert", "whisper"))]
)
def test_an_audio_classifier_is_shown_and_compared_through_optimums_class(plain_export, name):
    source, folder = plain_export(name, "audio-classification")
    parity = Bundled(source, folder).verify_usage(folder)
    assert parity.failure is None
    assert "logits" in {case.output for case in parity.cases}
    assert "ORTModelForAudioClassification" in usage_snippet(source)


def test_a_full_disk_is_not_blamed_on_pytorch(plain_export, monkeypatch):
    def write(bundle, name, *rest):
        if name == SNIPPET_CASE:
            raise OSError(28, "No space left on device")
        real(bundle, name, *rest)

    real = Bundle.write
    monkeypatch.setattr(Bundle, "write", write)
    with pytest.raises(OSError, match="No space"):
        Bundled(*plain_export("bert"))
