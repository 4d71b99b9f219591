import pytest
import torch
from optimum.onnxruntime import ORTModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from onnxkiln_workers.contract.errors import ErrorCode
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.validation import InvalidInput, validate
from tests.checkpoints import optimized, refusal
from tests.zoo import save_model


@pytest.fixture(scope="module", params=["gpt2", pytest.param("llama", marks=pytest.mark.wide)])
def job(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("last")
    source = save_model(request.param, root / "source")
    return source, *optimized(source, root, logits="last")


def test_the_head_runs_for_one_token_and_the_report_says_so(job):
    *_, report = job
    changes = {each.name: each.changes for each in report.graphs[0].passes}
    assert changes["skip-unread-tokens"]
    assert report.dropped_passes == []
    assert any("last token" in note for note in report.notes)


@pytest.mark.parametrize("use_io_binding", [False, True])
def test_logits_and_tokens_are_pytorchs_for_a_left_padded_batch(job, use_io_binding):
    source, artifact, _ = job
    tokenizer = AutoTokenizer.from_pretrained(artifact, padding_side="left")
    inputs = tokenizer(["The kiln was lit at dawn.", "Clay."], padding=True, return_tensors="pt")
    inputs.pop("token_type_ids", None)
    positions = (inputs.attention_mask.cumsum(-1) - 1).clamp(min=0)
    original = AutoModelForCausalLM.from_pretrained(source)
    model = ORTModelForCausalLM.from_pretrained(artifact, use_io_binding=use_io_binding)

    expected = original(**inputs, position_ids=positions).logits[:, -1:]
    logits = model(**inputs, position_ids=positions).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    settings = {"max_new_tokens": 6, "num_beams": 2}
    assert torch.equal(
        model.generate(**inputs, **settings), original.generate(**inputs, **settings)
    )


def test_another_kind_of_model_is_refused(tmp_path):
    error = refusal(save_model("bert", tmp_path / "bert"), tmp_path, logits="last")
    assert error.code == ErrorCode.INVALID_VALUE
    assert "text-generation" in error.message


def test_a_request_that_names_another_task_is_refused_at_once():
    with pytest.raises(InvalidInput, match="text-generation"):
        validate(OptimizeRequest, {"model_id": "a/b", "task": "fill-mask", "logits": "last"})
